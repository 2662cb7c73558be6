"""Evidence that a peer did not run at its best, so that a ratio against it would flatter us."""

import math
from collections.abc import Sequence

from minivllm.profiling import roofline
from minivllm_bench.driver.jobs import Timing
from minivllm_bench.driver.loop import busy_seconds
from minivllm_bench.harness.session import Repeat

MIN_SHARE_OF_CORES = 0.75
MIN_SHARE_OF_LIMIT = 0.1
_SPANS = {"first_tokens": "until every request had its first token", "run": "over the run"}


def shares_of_limit(repeat: Repeat, ours: Repeat, limits: roofline.Limits) -> dict[str, float]:
    """A peer does not report its steps, so the least time is that of ours on the same requests.

    Prompts get a figure of their own, since long outputs would hide a slow first token.
    """
    if repeat["metrics"]["failed"] or ours["metrics"]["failed"]:
        return {}
    steps = ours["steps"]
    floors = [roofline.floor_seconds(flops, size, limits)[0] for _, flops, size, _ in steps]
    last_prefill = max((i for i, step in enumerate(steps) if step[0] == "prefill"), default=0)
    timings = [Timing(**request) for request in repeat["requests"]]
    last_first_token = max(timing.token_times[0] for timing in timings)
    return {
        "first_tokens": sum(floors[: last_prefill + 1]) / busy_seconds(timings, last_first_token),
        "run": sum(floors) / busy_seconds(timings, math.inf),
    }


def share_warnings(shares: dict[str, float], ours: dict[str, float]) -> list[str]:
    """No engine nears the roofline on a tiny model, so the share must also be far below ours."""
    low = [
        f"{share:.1%} of the roofline {_SPANS[span]}"
        for span, share in shares.items()
        if share < min(MIN_SHARE_OF_LIMIT, ours[span] / 2)
    ]
    advice = "Check its build and settings before quoting a ratio."
    return [f"it reached only {', and '.join(low)}. {advice}"] if low else []


def core_warnings(repeats: Sequence[Repeat], threads: int) -> list[str]:
    """Judges the busiest process, since another that spins while it waits looks like work."""
    used = max(repeat["metrics"].get("busiest_process_cores") or 0 for repeat in repeats)
    if not 0 < used < MIN_SHARE_OF_CORES * threads:
        return []
    return [
        f"it computed on {used:.1f} of the {threads} core(s) that it was given. "
        "Check its thread settings, and that the machine is idle."
    ]
