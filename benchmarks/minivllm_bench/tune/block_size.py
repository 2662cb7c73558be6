"""`tune block-size`: simulates each block size, and measures one that may beat the present."""

from collections.abc import Sequence

from minivllm.config.engine_config import MAX_BLOCK_SIZE
from minivllm.engine.length_history import waste_at_finish
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.driver.jobs import Job
from minivllm_bench.tune.gains import Rule
from minivllm_bench.tune.tuner import Tuner
from minivllm_bench.tune.verdict import decide

MAX_WORK = 60_000
RECORDED_METRICS = (
    *("output_throughput", "request_throughput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms"),
    *("prefix_cache_hit_rate", "preemptions", "kv_use", "peak_kv_usage", "kv_timeline"),
    "by_turn",
)


def tune_block_size(tuner: Tuner, sizes: Sequence[int]) -> Record:
    sample = tuner.sample(MAX_WORK)
    jobs = tuner.jobs(sample)
    simulated = sorted({*sizes, tuner.block_size})
    rows: dict[int, Record] = {}
    with progress("Simulating", unit="block sizes") as report:
        for size in simulated:
            rows[size] = _simulate(tuner, size, jobs)
            report(len(rows), len(simulated))
    if sample.requests.prefix_ids and len(sample.requests) < tuner.dataset.lengths.total():
        tuner.notes.append("A sample understates prefix hits. `tune cache` replays more requests.")
    if max(sizes) > MAX_BLOCK_SIZE:
        tuner.notes.append(f"Sizes above {MAX_BLOCK_SIZE}, the engine's limit, are only simulated.")

    present = rows[tuner.block_size]
    rule = Rule(tuner.judged_by, tuner.options.regret_limit)
    gains = [
        rule.predicted(
            {"block_size": size},
            speed=tuner.score(rows[size]) / tuner.score(present),
            room=_room(tuner, len(jobs), rows[size], present),
        )
        for size in sizes
        if size != tuner.block_size and size <= MAX_BLOCK_SIZE
    ]
    verdict = decide(tuner, jobs, rule, {"block_size": tuner.block_size}, gains)
    best = verdict.change.options["block_size"] if verdict.change else tuner.block_size
    recommended = {"block_size": best, "reason": verdict.reason}
    if tuner.config.num_kv_blocks:  # The count is rescaled, so that the pool keeps its bytes.
        recommended["num_kv_blocks"] = tuner.num_kv_blocks(best)
    return new_record(
        "tune.block-size",
        recommended=recommended,
        present=present,
        by_turn=rows[best]["by_turn"],
        candidates=[rows[size] for size in sizes],
        simulated_requests=len(sample.requests),
        **verdict.entries,
        **tuner.describe(),
    )


def _simulate(tuner: Tuner, size: int, jobs: Sequence[Job]) -> Record:
    metrics = tuner.predict({"block_size": size}, jobs)
    lengths = [sum(pair) for job in jobs for pair in job.lengths()]
    return {
        "block_size": size,
        "kv_blocks": tuner.num_kv_blocks(size),
        "waste_at_finish": waste_at_finish(tuner.dataset.lengths, size),
        "requests_that_fit": tuner.requests_that_fit(size, lengths),
        **{name: metrics[name] for name in RECORDED_METRICS},
    }


def _room(tuner: Tuner, num_jobs: int, row: Record, present: Record) -> float:
    """Less waste is a gain only if the pool fills, and only for requests that could run."""
    num_fitting = present["requests_that_fit"]
    if not present["preemptions"] and present["peak_kv_usage"] + 1 / num_fitting <= 1:
        return 1.0
    max_concurrency = tuner.dataset.workload.options.max_concurrency or num_jobs
    limit = min(num_jobs, max_concurrency, tuner.config.max_num_seqs)
    return min(row["requests_that_fit"], limit) / min(num_fitting, limit)
