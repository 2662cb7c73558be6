"""Runs the finalists on the real engine, in turns, beside what was predicted for them."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm_bench.driver.loop import Job
from minivllm_bench.harness import results, session
from minivllm_bench.stats import noise
from minivllm_bench.stats.intervals import paired_ratio
from minivllm_bench.tune.study import Options, Study
from minivllm_bench.workloads.options import MAX_LENGTH
from minivllm_bench.workloads.workload import Workload
from minivllm_kernels.shapes import ceil_div

logger = logging.getLogger("minivllm.tune")

REPEATS = 4
SMALL_BATCH, SHORTEST_OUTPUT = 16, 16
NEGLIGIBLE = 0.01
SHOWN = ("output_throughput", "request_goodput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms")


def confirm(study: Study, sample: Workload, finalists: Sequence[Options]) -> dict[str, Any]:
    """Each finalist is `behind` if the samples show it slower than the fastest."""
    seconds = study.method.measure_seconds / (len(finalists) * (REPEATS + 1))
    workload = _short(study, sample, finalists[0], seconds)
    task = session.Task(workload, workload.jobs(study.checkpoint.spec.vocab_size), study.objectives)
    logger.info("Running %s on %d engine(s) in turns.", task.describe(), len(finalists))
    with ExitStack() as running:
        engines = [
            running.enter_context(session.start_engine(_config(study, task, one), _name(one)))
            for one in finalists
        ]
        for engine in engines:
            session.warm_up(engine, task)
        measured = session.take_turns(engines, task, REPEATS)

    if failed := [line for repeats in measured for line in results.failures(repeats)]:
        raise InputError(failed[0])
    found = next(filter(None, map(noise.warnings_for, measured)), [])
    study.warnings += [line.replace("Add repeats", "Raise --measure-seconds") for line in found]
    merits = [[study.merit(repeat["metrics"]) for repeat in repeats] for repeats in measured]
    fastest = max(merits, key=lambda own: float(np.log(own).sum()))
    rows = []
    for options, repeats, own in zip(finalists, measured, merits, strict=True):
        ratio = paired_ratio(fastest, own)
        predicted, typical = study.predict(options, task.jobs), results.typical(repeats)["metrics"]
        rows.append(
            {
                "options": dict(options),
                "predicted": {name: predicted[name] for name in SHOWN},
                "measured": {name: typical[name] for name in SHOWN},
                "error": predicted["output_throughput"] / typical["output_throughput"] - 1,
                "against_fastest": ratio._asdict(),
                "behind": (ratio.high or 1) < 1 and ratio.value < 1 - NEGLIGIBLE,
            }
        )
    setting = engines[0].info["setting"]
    return {"requests": len(task.jobs), "repeats": REPEATS, "setting": setting, "finalists": rows}


def _short(study: Study, sample: Workload, options: Options, seconds: float) -> Workload:
    """The first requests, cut to about this long. A batch with short outputs beats one request."""
    jobs = study.jobs(sample)

    def most(limit: int, seconds: float, cut: Callable[[int], list[Job]]) -> int:
        def duration(size: int) -> float:
            return study.predict(options, cut(size))["duration"]

        reach = 2
        while reach < limit and duration(reach) < seconds:
            reach *= 2
        return max(1, bisect_right(range(1, min(reach, limit) + 1), seconds, key=duration))

    def shortened(count: int, length: int) -> list[Job]:
        return [job._replace(output_len=min(job.output_len, length)) for job in jobs[:count]]

    count, longest = most(len(jobs), seconds, lambda size: jobs[:size]), MAX_LENGTH
    if count < min(len(jobs), SMALL_BATCH):
        count = max(
            count, most(min(len(jobs), SMALL_BATCH), seconds / 2, lambda n: shortened(n, 1))
        )
        full = max(job.output_len for job in jobs[:count])
        longest = max(SHORTEST_OUTPUT, most(full, seconds, partial(shortened, count)))
        if longest < full:
            study.notes.append(
                f"Real runs cut outputs to {longest:,} tokens; see --measure-seconds."
            )
    taken = sample.requests.take(np.arange(count))
    return replace(sample, requests=replace(taken, output_lens=taken.output_lens.clip(max=longest)))


def _config(study: Study, task: session.Task, options: Options) -> EngineConfig:
    """All are loaded at once, so none gets more blocks than these requests could fill."""
    size = options.get("block_size", study.block_size)
    needed = sum(ceil_div(len(job.prompt) + job.output_len, size) for job in task.jobs)
    blocks = min(needed, study.kv_bytes // study.block_bytes(size))
    return EngineConfig.load(study.config, num_kv_blocks=blocks, **options)


def _name(options: Options) -> str:
    return " ".join(f"{name}={value}" for name, value in options.items())
