"""Says which latency objective cannot be met, and why."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minivllm.records.record import Record
from minivllm_bench.driver.jobs import Job

Objectives = Mapping[str, float]  # Limits in milliseconds, by latency.
Simulate = Callable[[Sequence[Job], Objectives], Mapping[str, Any]]  # It returns the metrics.

MAX_JOBS = 500
MAX_IDLE_SPEEDUP = 1.5  # No scheduler option makes a request that is alone this much faster.
_CAUSES = {
    "ttft": "the prefill alone of a prompt of {input_len:,} tokens takes {ms} ms",
    "tpot": "a decode step alone, after a prompt of {input_len:,} tokens, takes {ms} ms",
    "e2el": "a request of {input_len:,} tokens in and {output_len:,} out takes {ms} ms alone",
}


def attainment_of(metrics: Mapping[str, Any]) -> float:
    """The share of requests that met every objective."""
    return metrics["request_goodput"] / metrics["request_throughput"]


def is_enough(share: float, attainment: float) -> bool:
    return share >= attainment - 1e-9


def is_out_of_reach(
    simulate: Simulate, jobs: Sequence[Job], objectives: Objectives, attainment: float
) -> bool:
    """Whether requests miss by so much, even alone, that a search would be in vain."""
    loose = {name: MAX_IDLE_SPEEDUP * ms for name, ms in objectives.items()}
    return not is_enough(attainment_of(simulate(_one_at_a_time(simulate, jobs), loose)), attainment)


def unmet_when_idle(
    simulate: Simulate, jobs: Sequence[Job], objectives: Objectives, attainment: float
) -> list[Record]:
    """The objectives that too few requests meet even alone. No rate or replica count mends these.

    Each entry has the `objectives`, the `attainment` that they reach, and a `reason`.
    """
    alone = _one_at_a_time(simulate, jobs)
    unmet = []
    for missed, share in _missed(simulate, alone, objectives, attainment):
        cause = "different requests miss each"
        if len(missed) == 1:
            cause = _slow_request(simulate, alone, next(iter(missed)), attainment)
        why = f"{cause}, so even on an idle engine"
        unmet.append(_entry(missed, share, attainment, why))
    return unmet


def unmet_under_load(
    simulate: Simulate, jobs: Sequence[Job], objectives: Objectives, attainment: float
) -> list[Record]:
    """The same for jobs at their own times. Ask it once `unmet_when_idle` has found nothing."""
    why = "requests wait for each other, so at this load"
    missed = _missed(simulate, jobs, objectives, attainment)
    return [_entry(limits, share, attainment, why) for limits, share in missed]


def _one_at_a_time(simulate: Simulate, jobs: Sequence[Job]) -> list[Job]:
    """Each job arrives once the one before is sure to have ended."""
    jobs = jobs[:: math.ceil(len(jobs) / MAX_JOBS)]
    lengths = [pair for job in jobs for pair in job.lengths()]
    # No request takes as long as those with the most prompt, tokens and output do together.
    slowest = max(lengths), max(lengths, key=sum), max(lengths, key=lambda pair: pair[1])
    gap = sum(simulate([Job([0] * n, output_len)], {})["duration"] for n, output_len in slowest)
    spaced = []
    arrival = 0.0
    for job in jobs:
        spaced.append(job._replace(arrival=arrival))
        arrival += gap + sum(gap + turn.think_time for turn in job.later_turns)
    return spaced


def _missed(
    simulate: Simulate, jobs: Sequence[Job], objectives: Objectives, attainment: float
) -> list[tuple[Objectives, float]]:
    """Each objective that is missed by itself, or else all, if they are missed only together."""
    together = attainment_of(simulate(jobs, objectives))
    if is_enough(together, attainment):
        return []
    each = [{name: ms} for name, ms in objectives.items()] if len(objectives) > 1 else []
    shares = [(one, attainment_of(simulate(jobs, one))) for one in each]
    missed = [(one, share) for one, share in shares if not is_enough(share, attainment)]
    return [*missed] or [(objectives, together)]


def _slow_request(simulate: Simulate, jobs: Sequence[Job], latency: str, attainment: float) -> str:
    """Describes the longest request of those that would have to meet the objective."""
    lengths = [pair for job in jobs for pair in job.lengths()]
    if latency == "tpot":  # One token has no time between tokens.
        lengths = [pair for pair in lengths if pair[1] > 1]
    lengths.sort(key=sum if latency == "e2el" else None)
    input_len, output_len = lengths[math.ceil(attainment * len(lengths)) - 1]
    ms = simulate([Job([0] * input_len, output_len)], {})[f"mean_{latency}_ms"]
    shown = f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"
    return _CAUSES[latency].format(input_len=input_len, output_len=output_len, ms=shown)


def _entry(missed: Objectives, share: float, attainment: float, why: str) -> Record:
    names = " with ".join(f"{latency}:{ms:g}" for latency, ms in missed.items())
    percent = math.floor(100 * share + 1e-6)  # A near miss must not round up to the target.
    reason = (
        f"{names} cannot be met: {why} {percent}% of requests meet it, "
        f"and {100 * attainment:g}% must."
    )
    return {"objectives": list(missed), "attainment": share, "reason": reason}
