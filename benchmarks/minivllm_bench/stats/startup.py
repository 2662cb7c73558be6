"""A record of `bench startup` as one side of a comparison."""

from minivllm.records.schemas.startup import StartupRecord
from minivllm_bench.stats.samples import Samples


def startup_samples(record: StartupRecord, name: str) -> Samples:
    pairs = list(zip(record["cold"]["repeats"], record["warm"]["repeats"], strict=False))
    return Samples(
        name,
        runs=[
            {"cold_start_ms": 1000 * cold["seconds"], "warm_start_ms": 1000 * warm["seconds"]}
            for cold, warm in pairs
        ],
        workload={"mode": "startup", "requests": 1},
        model={"model": record["model_id"]},
        label=record["label"],
        setting=record["setting"],
        hardware=record.get("hardware", {}),
        options={key: value for key, value in record["options"].items() if key != "model"},
        versions=record["versions"],
        git=record.get("git"),
        breakdowns=[
            {"cold_start_ms": _in_ms(cold["phases"]), "warm_start_ms": _in_ms(warm["phases"])}
            for cold, warm in pairs
        ],
    )


def _in_ms(phases: dict[str, float]) -> dict[str, float]:
    return {phase: 1000 * seconds for phase, seconds in phases.items()}
