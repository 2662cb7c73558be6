"""Checks `minivllm plan` against a real server, and times it on a trace, for docs/planning.md."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm_bench.plan.search import Choice, Goal, Search
from minivllm_bench.plan.variant import Settings, Variant
from minivllm_bench.tune import built_in
from minivllm_bench.tune.dataset import load_dataset
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.workloads.options import WorkloadOptions

SHAPES = Path(__file__).parent / "shapes"
SERVED, PLANNED = str(SHAPES / "gemma3-small"), str(SHAPES / "llama-1b")
LENGTHS = ("--input-len", "128:384", "--output-len", "4:12")
LOADS = (1.5, 1.4, 1.3, 1.2, 1.1)  # Times what one replica does with one request at a time.
SLACK = 4  # The objective for TTFT, in latencies of a request alone.


def minivllm(folder: Path, *words: object) -> tuple[dict[str, Any], float, int]:
    """The command's record, its seconds, and its peak memory in bytes."""
    path = folder / "record.json"
    path.unlink(missing_ok=True)
    command = [sys.executable, "-m", "minivllm_cli", *map(str, words), "--output-json", str(path)]
    start = time.perf_counter()
    _, _, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if not path.exists():
        sys.exit(f"minivllm {words[0]} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(path.read_text()), time.perf_counter() - start, peak


def check_server(folder: Path, model: str, seconds: float) -> None:
    costs, config = folder / "costs.json", folder / "engine.yaml"
    engine = ["--model", model, "--load-format", "dummy", "--threads", 1, "--device", "cpu"]
    # A trickle gives the latency of a request alone, so that the load suits this machine.
    trickle = ["--request-rate", 0.001, "--num-prompts", 50, "--goodput", "e2el:1e9"]
    fit = ["--attainment", 50, "--refit", "--save-cost-model", costs]
    idle, _, _ = minivllm(folder, "plan", *engine, *LENGTHS, *trickle, *fit)
    alone = idle["recommended"]["latency_ms"]["e2el"] / 1000
    goodput = f"ttft:{1000 * SLACK * alone:.0f}"
    files = ["--cost-model", costs, "--write-config", config]
    for factor in LOADS:
        rate = round(factor / alone, 2)
        count = max(8, round(rate * seconds))
        load = [*LENGTHS, "--request-rate", rate, "--num-prompts", count, "--goodput", goodput]
        plan, _, _ = minivllm(folder, "plan", *engine, *load, *files)
        best = plan["recommended"]
        if best["replicas"] <= 2:
            break
    print(f"{count} requests at {rate} a second, {goodput}: plan says {best['replicas']} replicas.")
    print(*plan["warnings"], sep="\n")
    print("| Replicas | Predicted attainment | Measured | Predicted p90 TTFT | Measured |")
    print("|---|---|---|---|---|")
    for replicas in (1, 2):
        same = [
            "--budgets",
            best["max_num_batched_tokens"],
            "--seqs",
            best["max_num_seqs"],
            "--max-replicas",
            replicas,
        ]
        bounded, _, _ = minivllm(
            folder, "plan", "--config", config, "--cost-model", costs, *load, *same
        )
        predicted = next(each for each in bounded["candidates"] if each["replicas"] == replicas)
        served = ["--config", config, "--data-parallel-size", replicas]
        measured, _, _ = minivllm(folder, "bench", "serve", *served, *load, "--repeats", 1)
        attainment = measured["request_goodput"] / measured["request_throughput"]
        print(
            f"| {replicas} | {predicted['attainment']:.1%} | {attainment:.1%} | "
            f"{predicted['latency_ms']['ttft']:,.0f} ms | {measured['p90_ttft_ms']:,.0f} ms |"
        )


def check_trace(folder: Path, trace: Path, goodput: list[str], in_full: bool) -> None:
    workload = ["--trace", trace, "--trace-times", "--clip-lengths", "--goodput", *goodput]
    plan, seconds, peak = minivllm(folder, "plan", "--model", PLANNED, "--no-measure", *workload)
    best = plan["recommended"]
    print(
        f"{trace.name}: {best['replicas']} replicas meet {best['attainment']:.1%}, from "
        f"{plan['sample']['requests']:,} requests, in {seconds:.0f} s and {peak / 1e6:,.0f} MB."
    )
    if in_full:
        compare_with_full(plan, trace)


def compare_with_full(plan: dict[str, Any], trace: Path) -> None:
    """Simulates every request on every replica, at the recommended count and at one beside it."""
    best, config = plan["recommended"], EngineConfig(model=PLANNED)
    options = WorkloadOptions(trace=str(trace), trace_times=True, clip_lengths=True)
    dataset = load_dataset(config, options, None, built_in.chat)
    variant = Variant(config, dataset, TuneOptions(measure=False, sample="all"))
    search = Search(
        variant, Goal(plan["objectives_ms"], plan["attainment"], 10_000, {}), lambda: None
    )
    settings = Settings(
        best["max_num_batched_tokens"], best["max_num_seqs"], best["kv_cache_memory"]
    )
    choice = Choice(best["replicas"], settings)
    step = -1 if search.passes(choice) else 1
    for replicas in (choice.replicas, choice.replicas + step * max(1, choice.replicas // 30)):
        result = search.result(choice._replace(replicas=max(1, replicas)))
        print(f"In full, {replicas} replicas meet {result['attainment']:.1%}.", flush=True)


def main(
    azure: Annotated[Path | None, typer.Option(help="The Azure trace of conversations.")] = None,
    model: Annotated[str, typer.Option(help="The model to serve, on dummy weights.")] = SERVED,
    seconds: Annotated[float, typer.Option(help="Of load on each server; 0 serves none.")] = 45,
    in_full: Annotated[bool, typer.Option(help="Also simulate the whole trace.")] = False,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if seconds:
            check_server(Path(folder), model, seconds)
        if azure:
            check_trace(Path(folder), azure, ["ttft:60000", "tpot:250"], in_full)


if __name__ == "__main__":
    typer.run(main)
