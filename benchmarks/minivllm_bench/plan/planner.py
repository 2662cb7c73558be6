"""Searches each variant, and records the cheapest deployment that meets the objectives."""

import itertools
from collections.abc import Sequence

import numpy as np

from minivllm.errors import InputError
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.plan.search import MAX_LOAD, Choice, Goal, Search
from minivllm_bench.plan.variant import Variant
from minivllm_bench.tune.dataset import Dataset

USUAL_SIMULATIONS = 36  # For one variant. It only paces the progress bar.
MIN_SPAN = 5  # In latencies of a request. Shorter traffic ends before a queue can show.


def arrival_span(dataset: Dataset) -> float:
    """Seconds from the first arrival to the last."""
    arrivals = dataset.workload.requests.arrivals
    if arrivals is None or not np.ptp(arrivals):
        raise InputError(
            "All the requests arrive at once, so there is no load to plan for. "
            "Give several requests, with --request-rate or with --trace-times."
        )
    return float(np.ptp(arrivals))


def plan(variants: Sequence[Variant], goal: Goal, prices: Sequence[float | None]) -> Record:
    """`prices` has that of one device for an hour, for each variant."""
    counter = itertools.count(1)
    with progress("Simulating", unit="candidates") as report:

        def count_one() -> None:
            done = next(counter)
            report(done, max(done + 1, USUAL_SIMULATIONS * len(variants)))

        searches = [Search(variant, goal, count_one) for variant in variants]
        price_of = dict(zip(searches, prices, strict=True))
        choices = {search: search.run() for search in searches}

        def rank(search: Search) -> tuple[float, float]:
            choice = choices[search]
            cost = choice.replicas * search.variant.num_devices * (price_of[search] or 1)
            return cost if search.passes(choice) else np.inf, -search.result(choice)["attainment"]

        best = min(searches, key=rank)
        choice, recommended, unmet = choices[best], None, []
        if best.passes(choice):
            headroom = best.headroom(choice)
            choice = best.smallest_pool(choice, headroom)
            recommended = _candidate(best, choice, price_of[best]) | {
                "headroom": headroom,
                "headroom_is_lower_bound": headroom == MAX_LOAD - 1,
                "options": best.variant.engine_options(choice.settings),
            }
        else:
            unmet = best.explain(choice)

    described = best.variant.describe()
    warnings = [line for variant in variants for line in variant.warnings]
    return new_record(
        "plan",
        recommended=recommended,
        unmet=unmet,
        objectives_ms=dict(goal.objectives),
        attainment=goal.attainment,
        max_replicas=goal.max_replicas,
        candidates=[
            _candidate(search, tried, price_of[search])
            for search in searches
            for tried in search.tried
        ],
        sample=_describe_sample(best, choice),
        span_seconds=arrival_span(best.variant.dataset),
        cost_models={variant.name: variant.describe()["cost_model"] for variant in variants},
        **{key: described[key] for key in ("model_id", "revision", "workload", "notes")},
        warnings=[*dict.fromkeys(warnings), *(_warnings(best, choice) if recommended else ())],
    )


def _candidate(search: Search, choice: Choice, price: float | None) -> Record:
    variant, settings = search.variant, choice.settings
    requests = variant.dataset.workload.requests
    devices = choice.replicas * variant.num_devices
    hours = arrival_span(variant.dataset) / 3600
    num_output = int(requests.output_lens.sum())
    num_tokens = num_output + int(requests.input_lens.sum())
    return {
        "replicas": choice.replicas,
        "devices": devices,
        "cost_model": variant.name,
        "max_num_batched_tokens": settings.max_num_batched_tokens,
        "max_num_seqs": settings.max_num_seqs,
        "kv_cache_memory": settings.kv_bytes // variant.num_devices,
        **search.result(choice),
        "cost_per_hour": price and price * devices,
        "cost_per_million_tokens": price and price * devices * hours * 1e6 / num_tokens,
        "cost_per_million_output_tokens": price and price * devices * hours * 1e6 / num_output,
    }


def _describe_sample(search: Search, choice: Choice) -> Record:
    sample = search.sample
    is_coarse = sample.block_size != search.variant.block_size
    return {
        "requests": len(sample.workload.requests),
        "replicas": sample.scale(choice.replicas)[0],
        "traffic_share": sample.traffic_share,
        "time_share": sample.time_share,
        "windows": sample.num_windows,
        "block_size": sample.block_size if is_coarse else None,
    }


def _warnings(search: Search, choice: Choice) -> list[str]:
    result = search.result(choice)
    warnings = []
    if result["refused"]:
        warnings.append(
            f"{result['refused']:.1%} of requests do not fit the KV pool, and count as misses. "
            "Raise --kv-cache-memory."
        )
    elif result["preemptions"] or result["peak_kv_usage"] > 0.99:
        warnings.append("The KV pool fills up. Try larger ones with --kv-sizes, if they would fit.")
    span = arrival_span(search.variant.dataset)
    if 1000 * span < MIN_SPAN * result["latency_ms"]["e2el"]:
        warnings.append(
            f"The traffic lasts only {span:.3g} s, too short for a queue to build. "
            "The same rate for longer may need more replicas: give more requests."
        )
    return warnings
