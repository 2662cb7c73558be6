"""Finds the fewest replicas of one variant that meet the objectives, and their options."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minivllm.records.record import Record
from minivllm_bench.driver.jobs import Job, Timing
from minivllm_bench.plan.sample import MAX_SIMULATED_REPLICAS, take_sample
from minivllm_bench.plan.variant import Settings, Variant
from minivllm_bench.suites.rate_search import bisect_rate
from minivllm_bench.tune.objectives import (
    Objectives,
    is_enough,
    is_out_of_reach,
    unmet_under_load,
    unmet_when_idle,
)

NUM_PASSES = 2
MIN_GAIN = 0.01  # An option changes only for this much more attainment.
REPLICA_PRECISION = 0.01
HEADROOM_PRECISION = 1.02
MAX_LOAD = 16.0  # Headroom is sought up to this many times the load.
NEAR_MISS = 0.1  # A candidate that misses by more is not worth simulating again with the cache.
# A pool is made smaller only while its peak stays under these. A sample misses the highest peaks.
MAX_KV_USAGE = 0.9
MAX_SAMPLED_KV_USAGE = 0.6
SPARE_FACTORS = (1.1, 1.25, 1.5)  # These are tried too, to show what more replicas would buy.


@dataclass(frozen=True)
class Goal:
    objectives: Objectives
    attainment: float
    max_replicas: int
    # The values to try for each of `Settings`. With none, multiples of the present value are tried.
    axes: Mapping[str, Sequence[int]]


class Choice(NamedTuple):
    replicas: int
    settings: Settings


class Search:
    """Simulates every candidate on one sample, and remembers each result."""

    def __init__(self, variant: Variant, goal: Goal, on_simulation: Callable[[], None]) -> None:
        self.variant = variant
        self._goal = goal
        self._on_simulation = on_simulation
        load = variant.estimate_load(goal.objectives)
        self._guess = min(load.replicas, goal.max_replicas)
        workload, size = variant.dataset.workload, variant.options.sample_size
        load = load._replace(replicas=self._guess)
        self.sample = take_sample(workload, size, variant.block_size, load)
        self._jobs = variant.jobs(self.sample.workload)
        self._results: dict[tuple[Choice, float], Record] = {}

    @property
    def tried(self) -> list[Choice]:
        return sorted(choice for choice, load in self._results if load == 1)

    def run(self) -> Choice:
        """If nothing meets the objectives, the best choice at the most replicas that it tried."""
        choice = self._descend()
        if not self.passes(choice):
            return choice
        self._try_neighbours(choice)
        # Attainment does not always rise with replicas, so a bisection can skip a passing count.
        passing = [choice, *filter(self.passes, self.tried)]
        return min(passing, key=lambda each: (each.replicas, each.settings != choice.settings))

    def _descend(self) -> Choice:
        settings = self.variant.present
        if sizes := self._goal.axes["kv_bytes"]:
            settings = settings._replace(kv_bytes=max(sizes))
        if self._is_hopeless(first := Choice(self._guess, settings)):
            most = first._replace(replicas=min(4 * self._guess, self._goal.max_replicas))
            if not self.passes(most):
                return most
        replicas = self._fewest_replicas(settings, self._guess)
        for _ in range(NUM_PASSES):
            # Options are compared where they have something to mend: at too few replicas.
            has_passed = self.passes(Choice(replicas, settings))
            fewer = replicas - math.ceil(0.03 * replicas) if has_passed else replicas
            if not fewer:
                break
            better = self._best_settings(Choice(fewer, settings))
            if better.settings == settings or not self.passes(better):
                return Choice(replicas, settings) if has_passed else better
            settings = better.settings
            replicas = self._fewest_replicas(settings, fewer)
        return Choice(replicas, settings)

    def _is_hopeless(self, choice: Choice) -> bool:
        goal = self._goal
        alone = partial(self._simulate_alone, choice.settings)
        return not self.passes(choice) and is_out_of_reach(
            alone, self._jobs, goal.objectives, goal.attainment
        )

    def _simulate_alone(
        self, settings: Settings, jobs: Sequence[Job], objectives: Objectives
    ) -> Record:
        """A request that is alone is fastest with its prompt in as few steps as can be."""
        budgets = self._goal.axes["max_num_batched_tokens"]
        budget = max([settings.max_num_batched_tokens, *budgets])
        roomy = settings._replace(kv_bytes=1 << 50, max_num_batched_tokens=budget)
        timings, _ = self.variant.simulate(roomy, 1, jobs, self.sample.block_size)
        return _as_metrics(timings, objectives)

    def headroom(self, choice: Choice) -> float:
        """The share of extra load that it takes, with arrivals sped up, before it misses."""
        low, high = 1.0, max(HEADROOM_PRECISION, 1 + 1 / choice.replicas)
        while self.passes(choice, high):
            if high == MAX_LOAD:
                return high - 1
            low, high = high, min(high**2, MAX_LOAD)
        return bisect_rate(lambda x: self.passes(choice, x), low, high, HEADROOM_PRECISION) - 1

    def smallest_pool(self, choice: Choice, headroom: float) -> Choice:
        """The least KV memory that loses neither attainment nor headroom."""
        config, present = self.variant.config, choice.settings.kv_bytes
        # A sample has fewer prefixes than the workload, so it would understate the cache.
        has_hits = self.result(choice)["prefix_cache_hit_rate"]
        is_sampled = len(self.sample.workload.requests) < len(self.variant.dataset.counts)
        is_kept = config.kv_cache_memory or config.num_kv_blocks or (has_hits and is_sampled)
        sizes = self._goal.axes["kv_bytes"] or ([] if is_kept else [present // 2, present // 4])
        max_usage = MAX_SAMPLED_KV_USAGE if is_sampled else MAX_KV_USAGE
        floor = self.result(choice)["attainment"]
        for size in sorted(sizes, reverse=True):
            smaller = choice._replace(settings=choice.settings._replace(kv_bytes=size))
            if not (
                self.variant.holds_longest(smaller.settings)
                and is_enough(self.result(smaller)["attainment"], floor)
                and (size == present or self.result(smaller)["peak_kv_usage"] < max_usage)
                and self.passes(smaller, 1 + headroom)
            ):
                break
            choice = smaller
        return choice

    def _try_neighbours(self, choice: Choice) -> None:
        counts = {math.ceil(choice.replicas * factor) for factor in SPARE_FACTORS}
        counts |= {math.floor(choice.replicas * 0.9), self.variant.served.data_parallel_size}
        for replicas in counts:
            if choice.replicas / 2 <= replicas <= self._goal.max_replicas:
                self.result(choice._replace(replicas=replicas))

    def explain(self, choice: Choice) -> list[Record]:
        """Why a choice at the most replicas misses."""
        goal = self._goal
        if not self.variant.holds_longest(choice.settings):
            fitting = 1 - self.result(choice)["refused"]
            if not is_enough(fitting, goal.attainment):
                reason = (
                    f"{1 - fitting:.0%} of requests overflow the KV pool. Raise --kv-cache-memory."
                )
                return [{"objectives": [*goal.objectives], "attainment": fitting, "reason": reason}]

        alone = partial(self._simulate_alone, choice.settings)
        if unmet := unmet_when_idle(alone, self._jobs, goal.objectives, goal.attainment):
            return unmet
        timings, figures = self._simulate(choice, 1.0, skip_cache=False)

        def loaded(jobs: Sequence[Job], objectives: Objectives) -> Record:
            return _as_metrics(timings, objectives)

        unmet = unmet_under_load(loaded, self._jobs, goal.objectives, goal.attainment)
        remedy = (
            f" That is with {choice.replicas:,} replica(s), the most that --max-replicas allows."
        )
        if figures["unused_replicas"]:
            remedy = (
                " More replicas would stay idle, since the router sends requests to those that "
                "have their prefix cached."
            )
        return [entry | {"reason": entry["reason"] + remedy} for entry in unmet]

    def passes(self, choice: Choice, load: float = 1.0) -> bool:
        return is_enough(self.result(choice, load)["attainment"], self._goal.attainment)

    def result(self, choice: Choice, load: float = 1.0) -> Record:
        if (choice, load) not in self._results:
            skip_cache = self.variant.can_skip_cache
            result = self._summarise(*self._simulate(choice, load, skip_cache))
            is_near = self._goal.attainment - result["attainment"] < NEAR_MISS
            if skip_cache and result["preemptions"] and is_near:
                result = self._summarise(*self._simulate(choice, load, skip_cache=False))
            self._results[choice, load] = result
            self._on_simulation()
        return self._results[choice, load]

    def _fewest_replicas(self, settings: Settings, start: int) -> int:
        """Steps away from `start` ever faster, and then bisects. It stops at the bound."""
        limit = self._goal.max_replicas
        failing, passing = 0, limit + 1
        replicas, factor = start, 1.2
        while passing - failing > max(1, REPLICA_PRECISION * failing) or passing > limit > failing:
            if self.passes(Choice(replicas, settings)):
                passing = replicas
            else:
                failing = replicas
            if passing > limit:
                replicas = min(limit, math.ceil(failing * factor))
            elif not failing:
                replicas = max(1, math.floor(passing / factor))
            else:
                replicas = (failing + passing) // 2
            factor = min(factor**2, limit + 1)
        return min(passing, limit)

    def _best_settings(self, best: Choice) -> Choice:
        """Varies one option at a time."""
        for name in ("max_num_batched_tokens", "max_num_seqs"):
            to_beat = self.result(best)["attainment"] + MIN_GAIN
            for value in self._goal.axes[name] or self._nearby_values(best, name):
                choice = best._replace(settings=best.settings._replace(**{name: value}))
                attainment = self.result(choice)["attainment"]
                if attainment > to_beat or (self.passes(choice) and not self.passes(best)):
                    best, to_beat = choice, attainment
        return best

    def _nearby_values(self, choice: Choice, name: str) -> Iterator[int]:
        """It goes twice as far from the present value only where the first step was a gain."""
        present = getattr(choice.settings, name)
        walks = [(present // 2, present // 4), (present * 2, present * 4)]
        if name == "max_num_seqs":  # A limit above the largest batch changes nothing.
            peak = self.result(choice)["peak_batch"]
            below = 2 ** (peak - 1).bit_length() // 2
            walks = [(below, below // 2), *(walks[1:] if peak == present else ())]
        for walk in walks:
            for value in (n for n in walk if 0 < n <= 2**16):
                yield value
                tried = choice._replace(settings=choice.settings._replace(**{name: value}))
                gain = self.result(tried)["attainment"] - self.result(choice)["attainment"]
                if gain < MIN_GAIN:
                    break

    def _simulate(
        self, choice: Choice, load: float, skip_cache: bool
    ) -> tuple[list[Timing], Record]:
        simulated, speed = self.sample.scale(choice.replicas)

        def run(speed: float) -> tuple[list[Timing], Record]:
            jobs = [job._replace(arrival=job.arrival / (speed * load)) for job in self._jobs]
            if limit := self.sample.workload.options.max_concurrency:
                limit = math.ceil(limit * speed * self.sample.traffic_share - 1e-9)
            block_size = self.sample.block_size
            return self.variant.simulate(
                choice.settings, simulated, jobs, block_size, limit, skip_cache
            )

        timings, figures = run(speed)
        # Slower arrivals stand for more replicas, but only if the router would use those.
        if simulated == MAX_SIMULATED_REPLICAS and speed < 1 and figures["unused_replicas"]:
            at_full_speed = run(1.0)
            if at_full_speed[1]["unused_replicas"]:
                return at_full_speed
        return timings, figures

    def _summarise(self, timings: list[Timing], figures: Record) -> Record:
        goal = self._goal
        latencies = _latencies_ms(timings)
        num_requests = len(self.sample.workload.requests)  # A refused turn loses those after it.
        num_served = len(latencies["ttft"])
        num_cached = sum(timing.cached_tokens for timing in timings)
        return figures | {
            "attainment": _num_within(latencies, goal.objectives) / num_requests,
            "attainment_by_objective": {
                name: _num_within(latencies, {name: ms}) / num_requests
                for name, ms in goal.objectives.items()
            },
            "latency_ms": {
                name: float(np.quantile(values, goal.attainment, method="inverted_cdf"))
                for name, values in latencies.items()
                if num_served
            },
            "refused": 1 - num_served / num_requests,
            "prefix_cache_hit_rate": num_cached / sum(timing.input_len for timing in timings),
        }


def _latencies_ms(timings: Sequence[Timing]) -> dict[str, Any]:
    """As `bench` defines them, from the first and last tokens. One token has a TPOT of 0."""
    rows = [
        (timing.arrival, timing.token_times[0], timing.token_times[-1], timing.asked_len)
        for timing in timings
        if not timing.error
    ]
    arrival, first, last, num_tokens = np.array(rows).reshape(-1, 4).T
    return {
        "ttft": 1000 * (first - arrival),
        "tpot": 1000 * (last - first) / np.maximum(num_tokens - 1, 1),
        "e2el": 1000 * (last - arrival),
    }


def _num_within(latencies: Mapping[str, Any], objectives: Objectives) -> int:
    return int(np.all([latencies[name] <= ms for name, ms in objectives.items()], axis=0).sum())


def _as_metrics(timings: Sequence[Timing], objectives: Objectives) -> Record:
    """Those of `bench`'s metrics that explain a miss."""
    latencies = _latencies_ms(timings)
    duration = max(time for timing in timings for time in timing.token_times)
    return {
        "duration": duration,
        "request_throughput": len(timings) / duration,
        "request_goodput": _num_within(latencies, objectives) / duration,
        **{f"mean_{name}_ms": float(values.mean()) for name, values in latencies.items()},
    }
