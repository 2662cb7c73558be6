"""Finds the highest request rate at which enough requests meet their latency objectives."""

from collections.abc import Callable
from dataclasses import replace

from minivllm_bench.workloads.workload import Workload, random_arrivals

PRECISION = 1.1  # The search ends when a failing rate is within this factor of a passing one.
MIN_LOAD = 1 / 16  # The lowest rate that is tried, as a share of the throughput.


def at_rate(workload: Workload, rate: float | None) -> Workload:
    """The same requests or sessions at this rate, which may be inf. None keeps their times."""
    if rate is None:
        return workload
    options = replace(workload.options, request_rate=rate, trace_times=False, trace_speed=1.0)
    arrivals = random_arrivals(options, workload.seed, workload.requests)
    requests = replace(workload.requests, arrivals=arrivals)
    return replace(workload, options=options, requests=requests)


def highest_rate(passes: Callable[[float], bool], throughput: float) -> float | None:
    """Rates above the throughput are not tried: a short run can pass while its queue grows."""
    rate = throughput
    while not passes(rate):
        rate /= 2
        if rate < throughput * MIN_LOAD:
            return None
    return bisect_rate(passes, rate, min(2 * rate, throughput), PRECISION)


def bisect_rate(passes: Callable[[float], bool], low: float, high: float, ratio: float) -> float:
    """Narrows a passing and a failing rate to this ratio, and returns the passing one."""
    while high / low > ratio:
        middle = (low * high) ** 0.5
        if passes(middle):
            low = middle
        else:
            high = middle
    return low
