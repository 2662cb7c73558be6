"""Turns the repeats of a run into the content of a record."""

from collections.abc import Sequence
from typing import Any

from minivllm.profiling import roofline
from minivllm.records.environment import hardware
from minivllm.records.record import Record
from minivllm_bench.harness.session import Repeat, Task
from minivllm_bench.stats import noise
from minivllm_bench.stats.intervals import paired_ratio

TIMED = (
    "From each request's scheduled arrival to its last token id: scheduling, the model and greedy "
    "sampling. Not loading, warm-up, tokenising or detokenising."
)


def typical(repeats: Sequence[Repeat]) -> Repeat:
    """The repeat of median duration, so that the headline figures all belong to one real run.

    Of two in the middle it is the slower, and a repeat with more failures goes before all.
    """
    most_failed = max(repeat["metrics"]["failed"] for repeat in repeats)
    candidates = [repeat for repeat in repeats if repeat["metrics"]["failed"] == most_failed]
    return sorted(candidates, key=lambda repeat: repeat["metrics"]["duration"])[
        len(candidates) // 2
    ]


def describe_run(
    engine: dict[str, Any],
    task: Task,
    repeats: Sequence[Repeat],
    limits: dict[str, Any] | None,
    label: str | None,
) -> Record:
    """`engine` is what our engine said when it started."""
    options, workload = engine["options"], task.workload
    steps = [step for repeat in repeats for step in repeat.get("steps", ())]
    return {
        "label": label,
        "model_id": options["model"],
        "backend": options["backend"],
        "setting": engine["setting"],
        "num_prompts": len(task.jobs),
        "request_rate": workload.options.request_rate or "inf",
        "burstiness": workload.options.burstiness,
        "max_concurrency": workload.options.max_concurrency,
        "seed": workload.seed,
        **typical(repeats)["metrics"],
        "weight_bytes": engine["weight_bytes"],
        "objectives_ms": dict(task.objectives),
        "ranks": (ranks := typical(repeats).get("ranks", [])),
        # The probes know one device, so ranks together get no share of a limit.
        "limits": limits and limits | roofline.shares([] if ranks else steps, limits),
        "warnings": failures(repeats) + noise.warnings_for(repeats),
        "timed": TIMED,
        "token_count_source": "token ids from the engine",
        "options": options,
        "versions": engine["versions"],
        "hardware": hardware(None if options["device"] == "cpu" else engine["kernels"]),
        "workload": workload.describe(),
        "repeats": [stored(repeat) for repeat in repeats],
    }


def describe_peer(
    name: str, info: dict[str, Any], repeats: Sequence[Repeat], ours: Sequence[Repeat]
) -> Record:
    pairs = list(zip(ours[0]["requests"], repeats[0]["requests"], strict=True))
    peer = {
        "name": name,
        **info,
        **typical(repeats)["metrics"],
        # Rounding flips a few near-ties. A wrong conversion or a wrong prompt flips nearly all.
        "first_token_agreement": sum(a["first_token"] == b["first_token"] for a, b in pairs)
        / len(pairs),
        "warnings": failures(repeats) + noise.warnings_for(repeats),
        "speedup": {},
        "repeats": [stored(repeat) for repeat in repeats],
    }
    for metric in ("output_throughput", "mean_ttft_ms", "mean_tpot_ms"):
        sides = [[repeat["metrics"][metric] for repeat in side] for side in (repeats, ours)]
        if all(map(all, sides)) and not peer["failed"]:
            ratio = paired_ratio(*(sides[::-1] if metric.endswith("_ms") else sides))
            peer["speedup"][metric] = ratio._asdict()
    return peer


def failures(repeats: Sequence[Repeat]) -> list[str]:
    errors = [one["error"] for repeat in repeats for one in repeat["requests"] if one["error"]]
    return [f"{len(errors):,} request(s) failed. The first: {errors[0]}"] if errors else []


def stored(repeat: Repeat) -> Repeat:
    """Without the steps, which `limits` sums up, and with token times to the microsecond."""
    requests = [
        request | {"token_times": [round(when, 6) for when in request["token_times"]]}
        for request in repeat["requests"]
    ]
    return {"metrics": repeat["metrics"], "machine": repeat["machine"], "requests": requests}
