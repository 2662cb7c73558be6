"""From raw timings to metrics, under vLLM's names and with its meanings."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from minivllm_bench.driver.loop import Timing

Metrics = dict[str, float | None]
PERCENTILES = (90, 95, 99)


def latencies_ms(timing: Timing) -> dict[str, float | None]:
    """One request's latencies. They count from its scheduled arrival, unless named apart."""
    first, last, count = timing.token_times[0], timing.token_times[-1], len(timing.token_times)
    seconds = {
        "ttft": first - timing.arrival,
        "tpot": (last - first) / (count - 1) if count > 1 else None,
        "e2el": last - timing.arrival,
        "service": last - timing.admitted,
        "queue": None if timing.scheduled is None else timing.scheduled - timing.arrival,
        "client_lag": timing.submitted - timing.admitted,
    }
    return {name: None if value is None else 1000 * value for name, value in seconds.items()}


def summarise(
    timings: Sequence[Timing], duration: float, objectives: Mapping[str, float] | None = None
) -> Metrics:
    """A failed request counts as failed, and toward nothing else."""
    done = [timing for timing in timings if timing.error is None]
    inputs = sum(timing.input_len for timing in done)
    outputs = sum(len(timing.token_times) for timing in done)
    each = [latencies_ms(timing) for timing in done]
    good = sum(
        all((request[name] or 0) <= limit for name, limit in (objectives or {}).items())
        for request in each
    )
    metrics: Metrics = {
        "completed": len(done),
        "failed": len(timings) - len(done),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "asked_output_tokens": sum(timing.asked_len for timing in timings),
        "request_throughput": len(done) / duration,
        "request_goodput": good / duration if objectives else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "prefix_cache_hit_rate": sum(timing.cached_tokens for timing in done) / max(inputs, 1),
    }
    for name in ("ttft", "tpot", "e2el", "service", "queue", "client_lag"):
        metrics |= _spread(name, [value for one in each if (value := one[name]) is not None])
    gaps = [1000 * (b - a) for timing in done for a, b in pairwise(timing.token_times)]
    return metrics | _spread("itl", gaps)


def _spread(name: str, values: Sequence[float]) -> Metrics:
    keys = [
        f"{kind}_{name}_ms" for kind in ("mean", "std", "median", *(f"p{p}" for p in PERCENTILES))
    ]
    if not values:
        return dict.fromkeys(keys)
    figures = [np.mean(values), np.std(values), *np.percentile(values, (50, *PERCENTILES))]
    return dict(zip(keys, map(float, figures), strict=True))
