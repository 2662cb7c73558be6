"""minivllm tune block-size, tune scheduler and tune cache"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.engine_config import MAX_BLOCK_SIZE, POLICY
from minivllm.config.yaml_file import check_updatable, update_config
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm.utils.options import SIZE, Kind, check, integer, number, number_or_word
from minivllm_bench.tune.method import Method
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import ARRIVAL_OPTIONS, Goodput, WorkloadFlags, input_files
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, HtmlFile, OutputJson, all_but
from minivllm_cli.output import Output

if TYPE_CHECKING:
    from minivllm_bench.tune.population import Origin

LARGEST_SIMULATED_BLOCK, MOST_VALUES = 65536, 64
_FOR_CACHE = {"model", "dtype", "kv_cache_dtype", "max_model_len", "kv_cache_memory", "seed"}

MethodFlags = Annotated[dict[str, Any], Flags(Method, "Method")]
Histogram = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Lines of a length or range and a count, or a length history.",
        rich_help_panel="Workload",
    ),
]
WriteConfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Put the recommendation in this YAML file, for --config."),
]


@dataclass(frozen=True)
class _Job:
    """Everything is checked and read before the slow work starts."""

    config: EngineConfig
    method: Method
    origin: Origin
    output: Output
    write_config: Path | None

    def finish(self, record: Record) -> None:
        known = {field.name for field in fields(EngineConfig)}
        chosen = {name: value for name, value in record["recommended"].items() if name in known}
        # An option that keeps its value stays unset, to follow the device's default.
        present = record.get("present", {})
        chosen = {name: value for name, value in chosen.items() if value != present.get(name)}
        try:
            if self.write_config:
                update_config(self.write_config, chosen)
                what = ", ".join(f"{name}: {value}" for name, value in chosen.items())
                record["notes"].append(f"Wrote {what or 'no change'} to {self.write_config}.")
        finally:
            self.output.deliver(record)


def _start(
    workload: dict[str, Any],
    engine: dict[str, Any],
    method_flags: dict[str, Any],
    *,
    config: Path | None,
    histogram: Path | None,
    output_json: Path | None,
    html: Path | None,
    write_config: Path | None,
    needs_prefixes: bool = False,
) -> _Job:
    from minivllm_bench.tune import built_in
    from minivllm_bench.tune.population import open_origin

    method, options = Method(**method_flags), EngineConfig.load(config, **engine)
    loaded, saved = (
        Path(one) if one else None for one in (method.cost_model, method.save_cost_model)
    )
    # The config may be read and then written, but only by --write-config.
    rewritten = write_config and config and write_config.resolve() == config.resolve()
    sources = [*input_files(workload, None if rewritten else config), histogram, loaded]
    output = Output(output_json, sources, html, [write_config, saved])
    if write_config:
        check_updatable(write_config)
    default = built_in.conversations if needs_prefixes else built_in.chat
    origin = open_origin(
        WorkloadOptions(**workload), histogram, options.model, options.seed, default
    )
    if options != options.on_one_device():
        logging.getLogger("minivllm").warning("This tunes one device, with no KV store.")
    return _Job(options.on_one_device(), method, origin, output, write_config)


def _values(flag: str, text: str, kind: Kind) -> list[Any]:
    words = text.replace(",", " ").split() if kind is not SIZE else text.split(",")
    if not 0 < len(words) <= MOST_VALUES:
        raise InputError(f"{flag} takes from 1 to {MOST_VALUES} values, with commas between them.")
    return list(dict.fromkeys(check(flag, number_or_word(word), kind) for word in words))


def block_size(
    workload: WorkloadFlags,
    method: MethodFlags,
    engine: EngineFlags,
    candidates: Annotated[
        str, typer.Option(metavar="N,..", help="Block sizes to compare.")
    ] = "8,16,24,32,48,64,128,256",
    histogram: Histogram = None,
    write_config: WriteConfig = None,
    html: HtmlFile = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Choose the KV block size for a workload."""
    from minivllm_bench.tune.block_size import tune_block_size
    from minivllm_bench.tune.study import Study

    sizes = sorted(_values("--candidates", candidates, integer(1, LARGEST_SIMULATED_BLOCK)))
    job = _start(
        workload,
        engine,
        method,
        config=config,
        histogram=histogram,
        output_json=output_json,
        html=html,
        write_config=write_config,
    )
    if sizes[0] > MAX_BLOCK_SIZE and (write_config or job.method.measure):
        raise InputError(
            f"The engine's blocks hold at most {MAX_BLOCK_SIZE} tokens. "
            "Larger ones can only be simulated, with --no-measure and no --write-config."
        )
    job.finish(tune_block_size(Study(job.config, job.origin, job.method, sizes), sizes))


def scheduler(
    workload: WorkloadFlags,
    method: MethodFlags,
    engine: EngineFlags,
    seqs: Annotated[
        str, typer.Option(metavar="N,..", help="Values of max_num_seqs to try.")
    ] = "4,8,16,32,64,128,256",
    budgets: Annotated[
        str | None,
        typer.Option(metavar="N,..", help="Token budgets to try; 1/16 to 4 times yours if unset."),
    ] = None,
    policies: Annotated[
        str, typer.Option(metavar="NAME,..", help="Scheduling policies to try.")
    ] = "fcfs,sjf,ljf,throughput",
    goodput: Goodput = None,
    attainment: Annotated[
        float,
        typer.Option(metavar="X", help="The percentage of requests that must meet --goodput."),
    ] = 90,
    histogram: Histogram = None,
    write_config: WriteConfig = None,
    html: HtmlFile = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Choose max_num_seqs, the token budget and the policy, for throughput or for goodput."""
    from minivllm_bench.tune.scheduler import tune_scheduler
    from minivllm_bench.tune.study import Study

    share = check("--attainment", attainment, number(1, 100, above=True)) / 100
    objectives = parse_objectives(goodput or [])
    axes: dict[str, Sequence[Any]] = {
        "max_num_batched_tokens": _values("--budgets", budgets, integer(1, 1 << 20))
        if budgets
        else (),
        "max_num_seqs": _values("--seqs", seqs, integer(1, 1 << 16)),
        "scheduling_policy": _values("--policies", policies, POLICY),
    }
    job = _start(
        workload,
        engine,
        method,
        config=config,
        histogram=histogram,
        output_json=output_json,
        html=html,
        write_config=write_config,
    )
    study = Study(job.config, job.origin, job.method, objectives=objectives)
    if not budgets:
        scaled = {study.token_budget * 2**power // 16 for power in range(7)}
        axes["max_num_batched_tokens"] = sorted(one for one in scaled if 0 < one <= 1 << 20)
    job.finish(tune_scheduler(study, axes, share))


def cache(
    workload: Annotated[dict[str, Any], Flags(WorkloadOptions, "Workload", ARRIVAL_OPTIONS)],
    method: Annotated[
        dict[str, Any], Flags(Method, "Method", all_but(Method, {"sample", "measure"}))
    ],
    engine: Annotated[
        dict[str, Any], Flags(EngineConfig, "Engine", all_but(EngineConfig, _FOR_CACHE))
    ],
    sizes: Annotated[
        str | None, typer.Option(metavar="SIZE,..", help="Cache sizes, such as 1GiB,4GiB.")
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=LARGEST_SIMULATED_BLOCK,
            metavar="N",
            help="The trace's own, or the engine's, if unset.",
        ),
    ] = None,
    write_config: WriteConfig = None,
    html: HtmlFile = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Show the prefix cache's hit rate against its size, for each eviction policy."""
    from minivllm_bench.tune.cache import tune_cache

    if method.get("measure"):
        raise InputError("tune cache only simulates: a hit rate does not depend on the machine.")
    pools = _values("--sizes", sizes, SIZE) if sizes else []
    job = _start(
        workload,
        engine,
        method,
        config=config,
        histogram=None,
        output_json=output_json,
        html=html,
        write_config=write_config,
        needs_prefixes=True,
    )
    job.finish(tune_cache(job.config, job.origin, block_size, pools, job.method.sample_size))
