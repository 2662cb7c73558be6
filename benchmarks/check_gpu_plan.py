"""What check_gpu.py runs, the time that each part gets, and the figures that it reads."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

PROBE_SECONDS = 40  # To import torch from a cold disk, and count the GPUs.
TEST_SECONDS = 220

PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
MINIVLLM = (sys.executable, "-m", "minivllm_cli")
TEST_PACKAGES = ("pytest", "xdist")
SERVER_PACKAGES = ("aiohttp", "fastapi", "llguidance", "prometheus_client", "uvicorn")


class Part(NamedTuple):
    name: str
    seconds: float
    command: Sequence[str]
    packages: Sequence[str] = ()
    programs: Sequence[str] = ()
    gpus: int = 0
    record: Path | None = None


class Figure(NamedTuple):
    name: str
    parts: Sequence[str]  # `read` gets their records.
    read: Callable[..., float]
    minimum: float
    template: str


def stages(model: str, folder: Path) -> list[list[Part]]:
    """The parts of a stage run at once. A part that is timed has the card to itself."""
    dummy = ("--model", model, "--load-format", "dummy")
    one_stream = ("bench", "latency", *dummy, "--num-iters", "3", "--num-iters-warmup", "1")
    mixed = ("--input-len", "32:512", "--output-len", "16:256", "--num-prompts", "128")
    rival = ("--repeats", "1", "--baseline", "transformers")

    def timed(name: str, seconds: int, *words: str) -> list[Part]:
        record = folder / f"gpu-{name}.json"
        command = (*MINIVLLM, *words, "--output-json", str(record))
        return [Part(name, seconds, command, record=record)]

    tests = [
        _suite("triton", "tests/kernels", "-k", "triton", "--numprocesses", "8"),
        _suite("graphs", "tests/engine/test_graphs.py", "-k", "gpu or cuda_graphs"),
        _suite("snapshots", "tests/memory/test_recording.py", "-k", "cuda"),
        *map(_own, ("families", "windows", "experts", "quantised", "images")),
        *map(_own, ("rope", "shared_kv", "sinks", "recurrent", "latent")),
        *map(_own, ("engine", "compile", "profile", "verify", "tune", "one_rank")),
        _own("serve", packages=SERVER_PACKAGES),
        _own("kv_store", packages=["redis"], programs=["redis-server"]),
        _own("two_ranks", gpus=2),
        _own("warm_cache", packages=["triton"], gpus=1),
        Part("doctor", TEST_SECONDS, (*MINIVLLM, "doctor", *dummy)),
        Part(
            "build",
            TEST_SECONDS,
            (*MINIVLLM, "build", "--model", model, "--target", "sm_80,sm_90,sm_100,gfx942"),
            packages=["triton"],
        ),
    ]
    return [
        tests,
        timed("one-stream", 60, *one_stream),
        timed("int4", 65, *one_stream, "--quantization", "int4"),
        timed("kernels", 45, "bench", "kernels", *dummy),
        timed("mixed", 140, "bench", *dummy, *mixed, *rival),
    ]


def _own(name: str, packages: Sequence[str] = (), **needs: Any) -> Part:
    command = (*PYTEST, "benchmarks/check_gpu_tests.py", "-k", f"test_{name}")
    return Part(name.replace("_", "-"), TEST_SECONDS, command, (*TEST_PACKAGES, *packages), **needs)


def _suite(name: str, *words: str) -> Part:
    command = (*PYTEST, "-p", "check_gpu_plugin", *words)
    return Part(name, TEST_SECONDS, command, (*TEST_PACKAGES, "hypothesis"), gpus=1)


def _prompt_attention(record: dict[str, Any]) -> float:
    rows = record["kernels"]
    return min(row["speedup"] for row in rows if row["operation"] == "prefill attention")


FIGURES = [
    Figure(
        "Decode, share of bandwidth",
        ["one-stream"],
        lambda record: record["limits"]["decode"]["share"],
        0.85,
        "{:.1%}",
    ),
    Figure("Prompt attention, against torch", ["kernels"], _prompt_attention, 1, "{:.2f}x"),
    Figure(
        "int4 decode, against 16-bit",
        ["one-stream", "int4"],
        lambda wide, narrow: wide["mean_tpot_ms"] / narrow["mean_tpot_ms"],
        2,
        "{:.2f}x",
    ),
    Figure(
        "Mixed requests, against transformers",
        ["mixed"],
        lambda record: record["baselines"][0]["speedup"]["output_throughput"]["value"],
        5,
        "{:.2f}x",
    ),
]
