"""tune block-size"""

from collections.abc import Sequence
from typing import Any

from minivllm.config.engine_config import MAX_BLOCK_SIZE
from minivllm.engine.length_history import waste_at_finish
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.tune.confirm import confirm
from minivllm_bench.tune.study import Study

EFFORT = 250_000
CLOSE = 0.02  # Predictions this near each other are not told apart.
MOST_FINALISTS = 3
_KEPT = (
    *("output_throughput", "request_throughput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms"),
    *("prefix_cache_hit_rate", "preemptions", "kv_use", "peak_kv_usage", "kv_timeline"),
)

Candidate = dict[str, Any]


def tune_block_size(study: Study, sizes: Sequence[int]) -> Record:
    sample = study.sample(EFFORT)
    jobs, candidates = study.jobs(sample), []
    with progress("Simulating") as report:
        for size in sizes:
            predicted = study.predict({"block_size": size}, jobs)
            candidates.append(
                {
                    "block_size": size,
                    "kv_blocks": study.kv_bytes // study.block_bytes(size),
                    "waste_at_finish": waste_at_finish(study.population.lengths, size),
                    **{name: predicted[name] for name in _KEPT},
                }
            )
            report(len(candidates), len(sizes))
    if sample.requests.prefix_ids and len(jobs) < study.population.lengths.total():
        study.notes.append("A sample finds fewer hits than the whole; `tune cache` replays it all.")

    runnable = [one for one in candidates if one["block_size"] <= MAX_BLOCK_SIZE]
    if len(runnable) < len(candidates):
        study.notes.append(
            f"The engine's blocks hold at most {MAX_BLOCK_SIZE}; others are only simulated."
        )
    ranked = sorted(runnable or candidates, key=study.merit, reverse=True)
    close = [one for one in ranked if study.merit(one) >= (1 - CLOSE) * study.merit(ranked[0])]
    choice, measured = min(close, key=_waste), None
    reason = (
        f"Of {_listed(close)}, predicted within {CLOSE:.0%} of the fastest, it wastes least."
        if len(close) > 1
        else "It is predicted to be the fastest."
    )
    if study.method.measure and runnable:
        default = study.block_size
        order = [choice["block_size"], default, *(one["block_size"] for one in ranked)]
        finalists = list(dict.fromkeys(order))[:MOST_FINALISTS]
        measured = confirm(study, sample, [{"block_size": size} for size in finalists])
        choice, reason = _by_measurement(ranked, close, measured)
    recommended = {"block_size": choice["block_size"], "reason": reason}
    if study.config.num_kv_blocks:  # The same count of other blocks would be another pool.
        recommended["num_kv_blocks"] = choice["kv_blocks"]
    return new_record(
        "tune.block-size",
        recommended=recommended,
        candidates=candidates,
        simulated_requests=len(jobs),
        measured=measured,
        **study.describe(),
    )


def _by_measurement(
    ranked: list[Candidate], close: list[Candidate], measured: Record
) -> tuple[Candidate, str]:
    behind = {row["options"]["block_size"]: row["behind"] for row in measured["finalists"]}
    level = [one for one in ranked if behind.get(one["block_size"]) is False]
    if not level:
        return min(
            close, key=_waste
        ), "It is the best candidate, but your present size measured faster."
    if len(level) == 1:
        slower = [str(size) for size, is_behind in behind.items() if is_behind]
        if not slower:
            return level[0], "It is predicted to be the fastest, and measured no slower."
        return level[0], f"{' and '.join(slower)} measured slower."
    choice = min(level, key=_waste)
    return choice, f"{_listed(level)} measured within noise of each other, and it wastes least."


def _waste(candidate: Candidate) -> tuple[float, int]:
    """Among equals, a smaller block also leaves less empty while a request runs."""
    return candidate["waste_at_finish"], candidate["block_size"]


def _listed(candidates: Sequence[Candidate]) -> str:
    *most, last = sorted(one["block_size"] for one in candidates)
    return f"{', '.join(map(str, most))} and {last}"
