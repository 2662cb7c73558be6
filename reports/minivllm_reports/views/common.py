"""Facts and tables that several kinds of record share."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from minivllm.records.schemas.common import EngineInfo, GitState, MachineLimits, RankStats
from minivllm.utils.units import format_size
from minivllm_reports.document import Detail, Row, Table
from minivllm_reports.quantities import in_billions, in_ms, percent, size

SHARE_OF_ROOFLINE = "the shortest time that the hardware's peak rates allow, over the time taken"
_NOISE = re.compile(r"(^|: )(Noisy:|Drift:|Other processes used|The hypervisor gave)")
_SHOWN_OPTIONS = (
    "block_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "seed",
)


def titled(title: str, label: str | None) -> str:
    return f"{title}: {label}" if label else title


def list_differences(by_aspect: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """A sentence for each aspect in which A and B differ."""
    sentences = {}
    for aspect, differences in by_aspect.items():
        if differences:
            listed = "; ".join(f"{key} {a} → {b}" for key, (a, b) in differences.items())
            sentences[aspect] = f"Different {aspect}: {listed}."
    return sentences


def at_commit(model: str, commit: str | None) -> str:
    return f"{model} at {commit[:7]}" if commit else model


def code_name(git: GitState | None) -> str | None:
    """Such as `main at 1a2b3c4`, with `-dirty` as `git describe` writes it."""
    if not git:
        return None
    commit = git["commit"][:7] + ("-dirty" if git["dirty"] else "")
    return f"{git['branch']} at {commit}" if git["branch"] else commit


def code_facts(record: Mapping[str, Any]) -> dict[str, str]:
    name = code_name(record.get("git"))
    return {"Code": name} if name else {}


def fold_noise(warnings: Iterable[str]) -> list[str]:
    """One warning of noise tells the reader to take care. The later ones become detail."""
    folded: list[str] = []
    has_warned = False
    for warning in warnings:
        is_noise = bool(_NOISE.search(warning))
        folded.append(Detail(warning) if is_noise and has_warned else warning)
        has_warned |= is_noise
    return folded


def engine_facts(engine: EngineInfo) -> dict[str, str]:
    options = engine["options"]
    weights = options.get("quantization") or options["dtype"]
    if options.get("load_format") == "dummy":
        weights = f"dummy {weights}"
    model = at_commit(engine["model_id"], options.get("revision"))
    facts = {
        "Model": f"{model} ({weights} weights, {options['kv_cache_dtype']} KV)",
        "Engine": engine["setting"],
        **code_facts(engine),
    }
    if "max_num_seqs" in options:  # `bench kernels` has no scheduler, and so lacks these.
        shown = [f"{name} {value}" for name, value in options.items() if name in _SHOWN_OPTIONS]
        facts["Options"] = Detail(", ".join(shown))
    if machine := engine.get("hardware"):
        memory = format_size(machine["memory_bytes"])
        host = f"{machine['cpu']}, {machine['usable_cores']} cores, {memory}"
        facts["Machine"] = Detail(f"{machine['gpu']}; {host}" if machine["gpu"] else host)
    return facts


def peak_facts(peaks: MachineLimits) -> dict[str, str]:
    bandwidth = in_billions(peaks["bytes_per_second"]).text
    rate = in_billions(peaks["flops_per_second"]).text
    fact = f"{bandwidth} GB/s and {rate} GFLOP/s, measured by {peaks['method']}"
    idle = peaks.get("idle_unit")  # An idle unit is something to mend, so it is no detail.
    return {"Peak rates": f"{fact}. {idle}" if idle else Detail(fact)}


def rank_tables(ranks: list[RankStats]) -> list[Table]:
    caption = "Bubbles are the time in which a rank was idle while the engine had requests."
    kernels = dict.fromkeys(kernel for rank in ranks for kernel in rank["kernel_seconds"])
    kernel_rows = []
    for kernel in kernels:
        row: Row = {"kernel": kernel}
        for rank in ranks:
            row[f"rank {rank['rank']}"] = in_ms(rank["kernel_seconds"].get(kernel, 0))
        kernel_rows.append(row)
    return [
        Table.of("Ranks", [_rank_row(rank) for rank in ranks], caption),
        Table.of("Kernels by rank (ms)", kernel_rows).as_detail(),
    ]


def _rank_row(rank: RankStats) -> Row:
    first_layer, last_layer = rank["layers"]
    row: Row = {
        "rank": str(rank["rank"]),
        "where": f"{rank['address']} {rank['device']}",
        "layers": f"{first_layer}–{last_layer}",
        "weights": size(rank["weight_bytes"]),
        "peak memory": size(rank["peak_gpu_memory_bytes"] or rank["peak_memory_bytes"]),
    }
    times = {
        "computing": rank["compute_seconds"],
        "collectives": rank["collective_seconds"],
        "bubbles": rank["bubble_seconds"],
    }
    total = sum(seconds or 0 for seconds in times.values()) or 1
    for activity, seconds in times.items():
        row[activity] = percent(None if seconds is None else seconds / total)
    return row
