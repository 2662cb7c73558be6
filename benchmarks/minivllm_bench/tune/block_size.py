"""`tune block-size`: simulates each block size, then measures the best few."""

from collections.abc import Sequence

from minivllm.config.engine_config import MAX_BLOCK_SIZE
from minivllm.engine.length_history import waste_at_finish
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.tune.confirm import confirm
from minivllm_bench.tune.tuner import Tuner

MAX_WORK = 250_000
TIE_MARGIN = 0.02  # Predictions this near the best count as a tie.
MAX_MEASURED_SIZES = 3
RECORDED_METRICS = (
    *("output_throughput", "request_throughput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms"),
    *("prefix_cache_hit_rate", "preemptions", "kv_use", "peak_kv_usage", "kv_timeline"),
)


def tune_block_size(tuner: Tuner, sizes: Sequence[int]) -> Record:
    sample = tuner.sample(MAX_WORK)
    jobs = tuner.jobs(sample)
    wastes = {size: waste_at_finish(tuner.dataset.lengths, size) for size in sizes}
    candidates: dict[int, Record] = {}
    with progress("Simulating", unit="block sizes") as report:
        for size in sizes:
            metrics = tuner.predict({"block_size": size}, jobs)
            candidates[size] = {
                "block_size": size,
                "kv_blocks": tuner.num_kv_blocks(size),
                "waste_at_finish": wastes[size],
                **{name: metrics[name] for name in RECORDED_METRICS},
            }
            report(len(candidates), len(sizes))
    if sample.requests.prefix_ids and len(jobs) < tuner.dataset.lengths.total():
        tuner.notes.append("A sample understates prefix hits. `tune cache` replays more requests.")
    runnable = [size for size in sizes if size <= MAX_BLOCK_SIZE]
    if len(runnable) < len(sizes):
        tuner.notes.append(f"Sizes above {MAX_BLOCK_SIZE}, the engine's limit, are only simulated.")

    scores = {size: tuner.score(candidates[size]) for size in runnable or sizes}
    best, reason = _choose_by_prediction(scores, wastes)
    measured = None
    if tuner.options.measure and runnable:
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        shortlist = list(dict.fromkeys([best, tuner.block_size, *ranked]))[:MAX_MEASURED_SIZES]
        measured = confirm(tuner, sample, [{"block_size": size} for size in shortlist])
        best, reason = _choose_by_measurement(measured["finalists"], wastes)
    recommended = {"block_size": best, "reason": reason}
    if tuner.config.num_kv_blocks:  # The count is rescaled, so that the pool keeps its bytes.
        recommended["num_kv_blocks"] = tuner.num_kv_blocks(best)
    return new_record(
        "tune.block-size",
        recommended=recommended,
        candidates=list(candidates.values()),
        simulated_requests=len(jobs),
        measured=measured,
        **tuner.describe(),
    )


def _choose_by_prediction(scores: dict[int, float], wastes: dict[int, float]) -> tuple[int, str]:
    tied = [size for size in scores if scores[size] >= (1 - TIE_MARGIN) * max(scores.values())]
    if len(tied) == 1:
        return tied[0], "It is predicted to be the fastest."
    tie = f"{_listed(tied)}, predicted within {TIE_MARGIN:.0%} of the fastest"
    return _least_waste(tied, wastes), f"Of sizes {tie}, it wastes the least KV memory."


def _choose_by_measurement(rows: list[Record], wastes: dict[int, float]) -> tuple[int, str]:
    """The first row is the predicted choice. The present size need not be a candidate."""
    sizes = [row["options"]["block_size"] for row in rows]
    slower = [row["options"]["block_size"] for row in rows if row["behind"]]
    tied = [size for size in sizes if size in wastes and size not in slower]
    if not tied:
        return sizes[0], "It is the best candidate, but your present size measured faster."
    if len(tied) > 1:
        tie = f"{_listed(tied)}, which measured within noise of each other"
        return _least_waste(tied, wastes), f"Of sizes {tie}, it wastes the least KV memory."
    if slower:
        return tied[0], f"Blocks of {_listed(slower)} measured slower."
    return tied[0], "It is predicted to be the fastest, and measured no slower."


def _least_waste(sizes: list[int], wastes: dict[int, float]) -> int:
    """Of equals, the smaller wins: it also leaves fewer slots empty while a request runs."""
    return min(sizes, key=lambda size: (wastes[size], size))


def _listed(sizes: list[int]) -> str:
    *others, last = map(str, sorted(sizes))
    return f"{', '.join(others)} and {last}" if others else last
