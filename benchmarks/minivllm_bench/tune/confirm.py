"""Runs a tuner's best candidates on the real engine, and compares them with their predictions."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from statistics import geometric_mean

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm_bench.driver.jobs import Job
from minivllm_bench.harness import results, session
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.stats import noise
from minivllm_bench.stats.intervals import paired_ratio
from minivllm_bench.tune.tuner import Overrides, Tuner
from minivllm_bench.workloads.options import MAX_LENGTH
from minivllm_bench.workloads.workload import Workload
from minivllm_kernels.shapes import ceil_div

logger = logging.getLogger("minivllm.tune")

NUM_REPEATS = 4
MIN_BATCH = 16
MIN_OUTPUT_LEN = 16
MIN_SLOWDOWN = 0.01  # A smaller one does not count, however certain it is.
METRICS = ("output_throughput", "request_goodput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms")


def confirm(tuner: Tuner, sample: Workload, candidates: Sequence[Overrides]) -> Record:
    """A candidate's row is marked `behind` if it is significantly slower than the fastest."""
    num_runs = len(candidates) * (NUM_REPEATS + 1)  # Each also has a warm-up.
    workload = _shorten(tuner, sample, candidates[0], tuner.options.measure_seconds / num_runs)
    jobs = workload.jobs(tuner.spec.vocab_size)
    prepared = session.PreparedWorkload(workload, jobs, tuner.objectives)
    logger.info("Running %s on %d candidate(s).", prepared.describe(), len(candidates))
    with ExitStack() as stack:
        engines = [stack.enter_context(_start(tuner, overrides, jobs)) for overrides in candidates]
        for engine in engines:
            session.warm_up(engine, prepared)
        runs = session.measure_interleaved(engines, prepared, NUM_REPEATS)

    if failures := [line for repeats in runs for line in results.failure_warnings(repeats)]:
        raise InputError(failures[0])
    warnings = next(filter(None, map(noise.warnings_for, runs)), [])  # One candidate's are enough.
    tuner.warnings += [line.replace("Add repeats", "Raise --measure-seconds") for line in warnings]
    all_scores = [[tuner.score(repeat["metrics"]) for repeat in repeats] for repeats in runs]
    best_scores = max(all_scores, key=geometric_mean)
    rows = []
    for overrides, repeats, scores in zip(candidates, runs, all_scores, strict=True):
        ratio = paired_ratio(best_scores, scores)
        predicted = tuner.predict(overrides, jobs)
        measured = results.median_repeat(repeats)["metrics"]
        rows.append(
            {
                "options": dict(overrides),
                "predicted": {name: predicted[name] for name in METRICS},
                "measured": {name: measured[name] for name in METRICS},
                "error": predicted["output_throughput"] / measured["output_throughput"] - 1,
                "against_fastest": ratio._asdict(),
                "behind": (ratio.high or 1) < 1 and ratio.value < 1 - MIN_SLOWDOWN,
            }
        )
    setting = engines[0].info["setting"]
    return {"requests": len(jobs), "repeats": NUM_REPEATS, "setting": setting, "finalists": rows}


def _shorten(tuner: Tuner, sample: Workload, overrides: Overrides, seconds: float) -> Workload:
    """The first requests of the sample, as many as are predicted to take about this long."""
    jobs = tuner.jobs(sample)

    def duration(num_jobs: int, max_output: int = MAX_LENGTH) -> float:
        cut = [job._replace(output_len=min(job.output_len, max_output)) for job in jobs[:num_jobs]]
        return tuner.predict(overrides, cut)["duration"]

    count = _largest_within(seconds, duration, limit=len(jobs))
    max_output = MAX_LENGTH
    batch = min(len(jobs), MIN_BATCH)
    # A batch with short outputs is more like the workload than a few whole requests are.
    # Its prompts get half of the time.
    if count < batch:
        count = max(count, _largest_within(seconds / 2, lambda n: duration(n, 1), limit=batch))
        longest = max(job.output_len for job in jobs[:count])
        max_output = _largest_within(seconds, lambda n: duration(count, n), limit=longest)
        max_output = max(max_output, MIN_OUTPUT_LEN)
        if max_output < longest:
            note = f"The real runs cut outputs to {max_output:,} tokens to fit --measure-seconds."
            tuner.notes.append(note)
    requests = sample.requests.take(np.arange(count))
    output_lens = requests.output_lens.clip(max=max_output)
    return replace(sample, requests=replace(requests, output_lens=output_lens))


def _largest_within(seconds: float, duration: Callable[[int], float], limit: int) -> int:
    """The largest n from 1 to `limit` whose duration is within `seconds`, or else 1."""
    upper = 2
    while upper < limit and duration(upper) < seconds:  # Large simulations are slow, so start low.
        upper *= 2
    return max(1, bisect_right(range(1, min(upper, limit) + 1), seconds, key=duration))


def _start(
    tuner: Tuner, overrides: Overrides, jobs: list[Job]
) -> AbstractContextManager[WorkerProcess]:
    """All candidates are loaded at once, so none gets more blocks than the jobs could fill."""
    block_size = overrides.get("block_size", tuner.block_size)
    num_needed = sum(ceil_div(len(job.prompt) + job.output_len, block_size) for job in jobs)
    num_kv_blocks = min(num_needed, tuner.num_kv_blocks(block_size))
    config = EngineConfig.load(tuner.config, num_kv_blocks=num_kv_blocks, **overrides)
    label = " ".join(f"{name}={value}" for name, value in overrides.items())
    return session.start_engine(config, label)
