"""`minivllm tune cache`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.engine_config import read_config_file
from minivllm.config.yaml_file import update_config
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm.utils.options import SIZE
from minivllm_bench.tune.cache_options import CacheLimits
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.workloads.options import parse_objectives
from minivllm_cli.bench import Goodput
from minivllm_cli.flags import Flags
from minivllm_cli.tune import (
    MAX_SIMULATED_BLOCK_SIZE,
    TuneCommand,
    TuneFiles,
    WorkloadFlags,
    list_flag,
    parse_list,
)

_TUNE_FLAGS = Flags(
    TuneOptions,
    "Simulation",
    omit=("measure_seconds",),
    defaults={"measure": "off"},
    helps={
        "measure": "Fit a cost model for TTFT, if none is cached. That loads the weights.",
        "check": "Exit 1 if your cache's mean TTFT is above the best's by more than --max-regret.",
    },
)


class CacheCommand(TuneCommand):
    def _write_config(self, record: Record, path: Path) -> None:
        chosen, present = record["recommended"], record["present"]
        stored = read_config_file(path)[0] if path.is_file() else {}
        changes: dict[str, Any] = {"eviction_policy": chosen["eviction_policy"]}
        pool = chosen["kv_cache_memory"]
        # A default pool that is kept stays unset, to follow the device.
        if present["pool_is_set"] or pool != present["kv_cache_memory"]:
            if stored.get("num_kv_blocks"):  # A file may size its pool in only one way.
                changes["num_kv_blocks"] = self._num_blocks(record, stored, pool)
            else:
                changes["kv_cache_memory"] = _exact_size(pool)
        if chosen["swap_space"] or stored.get("swap_space"):
            changes["swap_space"] = _exact_size(round(chosen["swap_space"] * 2**30))
        update_config(path, changes)
        summary = ", ".join(f"{name}: {value}" for name, value in changes.items())
        record["notes"].append(f"Wrote {summary} to {path}.")

    @staticmethod
    def _num_blocks(record: Record, stored: dict[str, Any], pool: int) -> int:
        from minivllm.engine.length_history import resolve_block_size

        size = record["sizes"][0]
        tokens = pool * size["tokens"] // size["bytes"]
        return max(1, int(tokens) // resolve_block_size(EngineConfig(**stored)))


def _exact_size(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size % 2**power == 0:
            return f"{size >> power}{unit}"
    return f"{size}B"


def cache(
    workload: WorkloadFlags,
    limits: Annotated[dict[str, Any], Flags(CacheLimits, "Limits")],
    tuning: Annotated[dict[str, Any], _TUNE_FLAGS],
    files: Annotated[dict[str, Any], Flags(TuneFiles, "Files", omit=("histogram",))],
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", omit=("block_size",))],
    sizes: Annotated[str | None, list_flag("Cache sizes to try: 1GiB,4GiB.", "SIZE,..")] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_SIMULATED_BLOCK_SIZE,
            metavar="N",
            help="Tokens in a KV block; the trace's, or else the engine's, if unset.",
        ),
    ] = None,
    goodput: Goodput = None,
) -> None:
    """Choose the prefix cache's size, swap and eviction policy, from hit rates and TTFT."""
    from minivllm_bench.tune.cache import tune_cache

    cache_bytes = parse_list("--sizes", sizes, SIZE) if sizes else []
    cache_limits = CacheLimits(**limits)
    objectives = parse_objectives(goodput or [])
    if objectives.keys() - {"ttft"}:
        raise InputError("`tune cache` predicts only TTFT. Give --goodput ttft:MS alone.")
    tuning = {"measure": bool(tuning.get("refit") or tuning.get("save_cost_model"))} | tuning
    command = CacheCommand(workload, tuning, files, engine, needs_prefixes=True)
    record = tune_cache(
        command.config,
        command.dataset,
        block_size,
        cache_bytes,
        command.options,
        cache_limits,
        objectives.get("ttft"),
    )
    command.finish(record)
