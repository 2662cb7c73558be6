"""The name, unit and direction of each metric in a record."""

_NAMES_AND_UNITS = {
    "output_throughput": ("output throughput", "tok/s"),
    "total_token_throughput": ("total throughput", "tok/s"),
    "request_throughput": ("request throughput", "req/s"),
    "request_goodput": ("goodput", "req/s"),
    "avg_latency": ("batch latency", "s"),
    "duration": ("run time", "s"),
    "cold_start_ms": ("cold start", "ms"),
    "warm_start_ms": ("warm start", "ms"),
    "peak_memory_bytes": ("peak memory", ""),
    "peak_gpu_memory_bytes": ("peak GPU memory", ""),
}


def metric_name(key: str) -> str:
    """Such as `TPOT` for `mean_tpot_ms`, and `p99 TTFT` for `p99_ttft_ms`."""
    if key in _NAMES_AND_UNITS or not key.endswith("_ms"):
        return _NAMES_AND_UNITS.get(key, (key, ""))[0]
    statistic, _, latency = key.removesuffix("_ms").partition("_")
    latency = "end-to-end time" if latency == "e2el" else latency.upper()
    return latency if statistic == "mean" else f"{statistic} {latency}"


def metric_unit(key: str) -> str:
    """It is empty for a count, and for bytes, whose unit depends on their number."""
    return "ms" if key.endswith("_ms") else _NAMES_AND_UNITS.get(key, ("", ""))[1]


def worse_sign(key: str) -> int:
    """What a change is multiplied by to give a regression."""
    return -1 if key.endswith(("throughput", "goodput", "cache_hit_tokens")) else 1


def regression_interval(key: str, low: float, high: float) -> tuple[float, float]:
    """The smallest and the largest regression that the interval of a change allows."""
    return (low, high) if worse_sign(key) > 0 else (-high, -low)
