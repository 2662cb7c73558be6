"""From raw timings to metrics, under vLLM's names and with its meanings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from minivllm_bench.driver.jobs import Timing

Metrics = dict[str, float | None]


def _latencies_ms(timing: Timing) -> dict[str, float]:
    """The latencies that are defined for one request. docs/benchmarking.md defines them."""
    times = timing.token_times
    seconds = {
        "ttft": times[0] - timing.arrival,
        "e2el": times[-1] - timing.arrival,
        "service": times[-1] - timing.admitted,
        "client_lag": timing.submitted - timing.admitted,
    }
    if len(times) > 1:
        seconds["tpot"] = (times[-1] - times[0]) / (len(times) - 1)
    if timing.scheduled is not None:
        seconds["queue"] = timing.scheduled - timing.arrival
    return {name: 1000 * value for name, value in seconds.items()}


def summarise(
    timings: Sequence[Timing], duration: float, objectives: Mapping[str, float] | None = None
) -> Metrics:
    """A failed request counts as failed, and toward nothing else."""
    completed = [timing for timing in timings if timing.error is None]
    num_input_tokens = sum(timing.input_len for timing in completed)
    num_output_tokens = sum(len(timing.token_times) for timing in completed)
    num_cached_tokens = sum(timing.cached_tokens for timing in completed)
    latencies = [_latencies_ms(timing) for timing in completed]
    num_within_objectives = sum(
        all(request.get(name, 0) <= limit for name, limit in (objectives or {}).items())
        for request in latencies
    )
    metrics: Metrics = {
        "completed": len(completed),
        "failed": len(timings) - len(completed),
        "duration": duration,
        "total_input_tokens": num_input_tokens,
        "total_output_tokens": num_output_tokens,
        "asked_output_tokens": sum(timing.asked_len for timing in timings),
        "request_throughput": len(completed) / duration,
        "request_goodput": num_within_objectives / duration if objectives else None,
        "output_throughput": num_output_tokens / duration,
        "total_token_throughput": (num_input_tokens + num_output_tokens) / duration,
        "prefix_cache_hit_rate": num_cached_tokens / max(num_input_tokens, 1),
    }
    for name in ("ttft", "tpot", "e2el", "service", "queue", "client_lag"):
        metrics |= _statistics(name, [request[name] for request in latencies if name in request])
    gaps = [1000 * (b - a) for timing in completed for a, b in pairwise(timing.token_times)]
    if any(timing.turn for timing in timings):
        seconds = session_seconds(timings)
        metrics |= _statistics("session", [1000 * one for one in seconds if one is not None])
    return metrics | _statistics("itl", gaps)


def session_seconds(timings: Sequence[Timing]) -> list[float | None]:
    """From each session's arrival to its last token, think times included. None if it failed."""
    arrivals = {timing.session: timing.arrival for timing in timings if not timing.turn}
    last_turns = {timing.session: timing for timing in timings}
    return [
        None if last.error else last.token_times[-1] - arrivals[session]
        for session, last in last_turns.items()
    ]


def by_turn(timings: Sequence[Timing]) -> list[dict[str, Any]]:
    """The figures of the completed first turns, of the second turns, and so on."""
    turns = defaultdict(list)
    for timing in timings:
        if timing.error is None:
            turns[timing.turn].append(timing)
    rows = []
    for turn, requests in sorted(turns.items()):
        num_input_tokens = sum(timing.input_len for timing in requests)
        num_cached_tokens = sum(timing.cached_tokens for timing in requests)
        rows.append(
            {
                "turn": turn + 1,
                "completed": len(requests),
                "total_input_tokens": num_input_tokens,
                "total_output_tokens": sum(len(timing.token_times) for timing in requests),
                "cached_tokens": num_cached_tokens,
                "prefix_cache_hit_rate": num_cached_tokens / max(num_input_tokens, 1),
                **_statistics("ttft", [_latencies_ms(timing)["ttft"] for timing in requests]),
            }
        )
    return rows


def _statistics(latency: str, values: Sequence[float]) -> Metrics:
    names = ("mean", "std", "median", "p90", "p95", "p99")
    keys = [f"{name}_{latency}_ms" for name in names]
    if not values:
        return dict.fromkeys(keys)
    figures = [np.mean(values), np.std(values), *np.percentile(values, (50, 90, 95, 99))]
    return dict(zip(keys, map(float, figures), strict=True))
