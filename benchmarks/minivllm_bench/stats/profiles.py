"""A `profile` record as one side of a comparison."""

from statistics import mean
from typing import Any

from minivllm.errors import InputError
from minivllm.records.schemas.diagnostics import ProfileRecord, StageTimes
from minivllm_bench.stats.causes import part_key
from minivllm_bench.stats.samples import Samples

_SAMPLING = ("sample", "log_softmax")


def profile_samples(record: ProfileRecord, name: str) -> Samples:
    """A profile is one run, timed while the engine had work."""
    requests = record["requests"]
    busy_seconds = record["wall_seconds"] - record["idle_seconds"]
    if not record["stages"] or busy_seconds <= 0:
        raise InputError(f"{name} has no step in it. Profile some work.")
    ttfts = []
    tpots = []
    for request in requests:
        if (first_token := request["first_token"]) is not None:
            ttfts.append(1000 * (first_token - request["added"]))
            if request["ended"] is not None and request["output_len"] > 1:
                tpots.append(1000 * (request["ended"] - first_token) / (request["output_len"] - 1))
    output_tokens = sum(request["output_len"] for request in requests)
    run = {
        "duration": busy_seconds,
        "output_throughput": output_tokens / busy_seconds,
        "mean_ttft_ms": mean(ttfts) if ttfts else None,
        "mean_tpot_ms": mean(tpots) if tpots else None,
    }
    facts: dict[str, Any] = {
        "mode": "profile",
        "requests": len(requests),
        "input_tokens": sum(request["input_len"] for request in requests),
        "output_tokens": output_tokens,
    }
    if "workload" in record:
        facts["fingerprint"] = record["workload"]["fingerprint"]
    parts: dict[str, float] = {}
    for stage, times in record["stages"].items():
        parts |= _parts(stage, times)
    return Samples(
        name,
        [run],
        facts,
        model={"model": record["model_id"]},
        setting=record["setting"],
        git=record.get("git"),
        hardware=record.get("hardware", {}),
        options={key: value for key, value in record["options"].items() if key != "model"},
        versions=record.get("versions", {}),
        limits=record["limits"],
        warnings=record["warnings"],
        breakdowns=[{"duration": parts}],
    )


def _parts(stage: str, times: StageTimes) -> dict[str, float]:
    kernels = {
        part_key(stage, "forward", row["operation"]): row["seconds"]
        for row in times["kernels"]
        if row["operation"] not in _SAMPLING
    }
    phases = {part_key(stage, phase): seconds for phase, seconds in times["phases"].items()}
    forward = times["phases"].get("forward", 0) - sum(kernels.values())
    return phases | {part_key(stage, "forward"): forward} | kernels
