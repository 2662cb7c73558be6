"""Turns the repeats of a run into the content of a record."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from minivllm.profiling import roofline
from minivllm.records.environment import hardware
from minivllm.records.record import Record
from minivllm_bench.driver.jobs import Timing
from minivllm_bench.harness import fairness
from minivllm_bench.harness.session import PreparedWorkload, Repeat
from minivllm_bench.stats import noise
from minivllm_bench.stats.intervals import paired_ratio
from minivllm_bench.stats.metrics import by_turn, session_seconds

# A resumed sweep stores its stored repeats again, and they no longer have their steps.
_STORED_KEYS = ("metrics", "machine", "start", "stage_seconds")
TIMED = (
    "From each request's scheduled arrival to its last token id: scheduling, the model and greedy "
    "sampling. Not loading, warm-up, tokenising or detokenising."
)


def median_repeat(repeats: Sequence[Repeat]) -> Repeat:
    """The repeat of median duration, so that the headline figures all belong to one real run.

    Only the repeats with the most failures are candidates, so that no failure is hidden.
    Of two in the middle, the slower is taken.
    """
    max_failed = max(repeat["metrics"]["failed"] for repeat in repeats)
    candidates = [repeat for repeat in repeats if repeat["metrics"]["failed"] == max_failed]
    candidates.sort(key=lambda repeat: repeat["metrics"]["duration"])
    return candidates[len(candidates) // 2]


def describe_sessions(repeat: Repeat) -> Record:
    """Nothing, unless the run had later turns."""
    if not _has_later_turns(repeat):
        return {}
    timings = [Timing(**request) for request in repeat["requests"]]
    return {"by_turn": by_turn(timings), "session_seconds": session_seconds(timings)}


def _has_later_turns(repeat: Repeat) -> bool:
    return any(request.get("turn") for request in repeat["requests"])


def _first_tokens(repeat: Repeat) -> list[int | None]:
    """Of first turns only: later ones follow each engine's own answers, in its own order."""
    return [request["first_token"] for request in repeat["requests"] if not request.get("turn")]


def describe_run(
    engine: dict[str, Any],
    task: PreparedWorkload,
    repeats: Sequence[Repeat],
    limits: dict[str, Any] | None,
    label: str | None,
) -> Record:
    """`engine` is what our engine reported when it started."""
    options = engine["options"]
    workload = task.workload
    median = median_repeat(repeats)
    ranks = median.get("ranks", [])
    if limits and not ranks:  # The limits are those of one device, which several ranks can pass.
        steps = [step for repeat in repeats for step in repeat.get("steps", ())]
        limits = limits | roofline.achieved_by_phase(steps, limits)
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
        **median["metrics"],
        **describe_sessions(median),
        "weight_bytes": engine["weight_bytes"],
        "objectives_ms": dict(task.objectives),
        "ranks": ranks,
        "limits": limits,
        "warnings": failure_warnings(repeats) + noise.warnings_for(repeats),
        "timed": TIMED,
        "token_count_source": "token ids from the engine",
        "options": options,
        "versions": engine["versions"],
        "hardware": hardware(None if options["device"] == "cpu" else engine["kernels"]),
        "workload": workload.describe(),
        "repeats": [for_record(repeat) for repeat in repeats],
    }


def describe_peer(
    name: str,
    info: dict[str, Any],
    repeats: Sequence[Repeat],
    ours: Sequence[Repeat],
    options: dict[str, Any],
    limits: roofline.Limits,
) -> Record:
    """`options` are those that our engine ran with."""
    median = median_repeat(repeats)
    metrics = median["metrics"]
    our_median = median_repeat(ours)
    shares = fairness.shares_of_limit(median, our_median, limits)
    warnings = failure_warnings(repeats) + noise.warnings_for(repeats)
    if options["device"] == "cpu":
        warnings += fairness.core_warnings(repeats, options["threads"])
    our_shares = fairness.shares_of_limit(our_median, our_median, limits)
    warnings += fairness.share_warnings(shares, our_shares)
    token_pairs = zip(_first_tokens(ours[0]), _first_tokens(repeats[0]), strict=True)
    agreements = [a == b for a, b in token_pairs]
    return {
        "name": name,
        **info,
        **metrics,
        **describe_sessions(median),
        # Rounding flips a few near-ties. A wrong conversion or a wrong prompt flips nearly all.
        "first_token_agreement": sum(agreements) / len(agreements),
        "share_of_limit": shares,
        "warnings": warnings,
        "speedup": {} if metrics["failed"] else _speedups(ours, repeats),
        "repeats": [for_record(repeat) for repeat in repeats],
    }


def _speedups(our_repeats: Sequence[Repeat], peer_repeats: Sequence[Repeat]) -> Record:
    """How many times faster our engine is, by each metric that every repeat has."""
    speedups = {}
    for metric in ("output_throughput", "mean_ttft_ms", "mean_tpot_ms"):
        our_values = [repeat["metrics"][metric] for repeat in our_repeats]
        peer_values = [repeat["metrics"][metric] for repeat in peer_repeats]
        if not all(our_values + peer_values):
            continue
        if metric.endswith("_ms"):
            speedups[metric] = paired_ratio(our_values, peer_values)._asdict()
        else:
            speedups[metric] = paired_ratio(peer_values, our_values)._asdict()
    return speedups


def failure_warnings(repeats: Sequence[Repeat]) -> list[str]:
    """A warning about the failed requests, if there are any."""
    requests = [request for repeat in repeats for request in repeat["requests"]]
    errors = [request["error"] for request in requests if request["error"]]
    warnings = [f"{len(errors):,} request(s) failed. The first: {errors[0]}"] if errors else []
    if errors and any(map(_has_later_turns, repeats)):
        warnings.append("A failed turn ends its session, so the turns after it were not sent.")
    return warnings


def for_record(repeat: Repeat) -> Repeat:
    """A repeat as a record keeps it: without its steps, and with token times to the microsecond."""
    requests = [
        request | {"token_times": [round(time, 6) for time in request["token_times"]]}
        for request in repeat["requests"]
    ]
    stored: Repeat = {key: repeat[key] for key in _STORED_KEYS if key in repeat}
    stage_seconds: dict[str, float] = defaultdict(float)
    for stage, _, _, seconds in repeat.get("steps", ()):
        stage_seconds[stage] += seconds
    if stage_seconds:
        stored["stage_seconds"] = dict(stage_seconds)
    return stored | {"requests": requests}
