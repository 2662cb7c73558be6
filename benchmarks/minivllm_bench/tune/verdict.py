"""Keeps the present setting, unless the evidence shows a gain that matters."""

from collections.abc import Sequence
from typing import NamedTuple

from minivllm.records.record import Record
from minivllm_bench.driver.jobs import Job
from minivllm_bench.tune.confirm import NO_RUNS, confirm
from minivllm_bench.tune.gains import Gain, Rule
from minivllm_bench.tune.tuner import Overrides, Tuner

_WORST_FIRST = ("failed", "undecided", "passed")


class Verdict(NamedTuple):
    change: Gain | None  # None keeps the present setting.
    reason: str
    entries: Record  # For the record.


def decide(
    tuner: Tuner, jobs: Sequence[Job], rule: Rule, present: Overrides, gains: Sequence[Gain]
) -> Verdict:
    """`gains` has the prediction for each candidate but the present one."""
    measured = None
    evidence = gains
    if tuner.options.measure:
        measured, evidence = NO_RUNS, _finalists(tuner, rule, gains)
        if evidence or tuner.options.measure_seconds:
            measured, evidence = confirm(tuner, jobs, rule, present, evidence)
        finalists = [gain.options for gain in evidence]
        gains = [*evidence, *(gain for gain in gains if gain.options not in finalists)]
    change = rule.best(evidence)
    # A candidate that was left out of the real runs can raise a doubt, but cannot fail a check.
    outcomes = {rule.outcome(gain) for gain in evidence} | {"passed"}
    if any(rule.outcome(gain) != "passed" for gain in gains):
        outcomes.add("undecided")
    rival = change or max(gains, key=lambda gain: gain.speed.value, default=None)
    entries = {
        "judged_by": rule.judged_by,
        "max_regret": rule.max_regret,
        "gain": rule.describe(rival) if rival else None,
        "outcome": min(outcomes, key=_WORST_FIRST.index) if tuner.options.check else None,
        "measured": measured,
    }
    reason = _why_change(rule, change) if change else _why_keep(rule, rival)
    return Verdict(change, reason, entries)


def _finalists(tuner: Tuner, rule: Rule, gains: Sequence[Gain]) -> list[Gain]:
    """An engine's starts are most of the cost, so only the best runs unless time was granted."""
    best = rule.best(gains)
    ranked = sorted(gains, key=lambda gain: (gain is best, gain.speed.value), reverse=True)
    close = list(filter(rule.is_close, ranked))
    return (close[:2] or ranked[:1]) if tuner.options.measure_seconds else close[:1]


def _why_change(rule: Rule, gain: Gain) -> str:
    room = f"{gain.room - 1:.1%} more requests fit the KV pool, which limits this workload"
    if not rule.is_faster(gain):
        return f"At about the same speed or better, {room}."
    return f"It gives {rule.in_words(gain)}{f', and {room}' if rule.is_roomier(gain) else ''}."


def _why_keep(rule: Rule, rival: Gain | None) -> str:
    reason = "Nothing else is measurably better."
    if rival is None or not rule.matters(rival.speed.value):
        return reason
    name = ", ".join(f"{option}={value}" for option, value in rival.options.items())
    doubt = "Raise --measure-seconds to settle that."
    if not rival.is_measured:
        doubt = f"A prediction may be {rule.error:.0%} off, so only real runs can show that."
    return f"{reason} With {name} there may be {rule.in_words(rival)}. {doubt}"
