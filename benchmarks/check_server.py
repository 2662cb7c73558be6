"""Checks and measures a server on loopback, with the default model, for docs/performance.md."""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import typer

from minivllm import EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.record import Record
from minivllm_bench.harness import session
from minivllm_bench.stats.intervals import paired_ratio
from minivllm_bench.suites.serving.benchmark import run_serving
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.suites.throughput import Benchmark
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
COMPLETIONS = "/v1/completions"
# For each of our metrics: GuideLLM's name, the factor to our unit, and the server's histogram.
GUIDELLM_METRICS = {
    "mean_ttft_ms": ("time_to_first_token_ms", 1, "time_to_first_token_seconds"),
    "mean_tpot_ms": ("inter_token_latency_ms", 1, "inter_token_latency_seconds"),
    "mean_e2el_ms": ("request_latency", 1000, "e2e_request_latency_seconds"),
    "output_throughput": ("output_tokens_per_second", 1, None),
}
LM_EVAL_TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_target": "sum",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "sum",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}

Client = Callable[[], Record]
app = typer.Typer(help=__doc__, add_completion=False)


@contextmanager
def server(*flags: str) -> Iterator[tuple[str, int]]:
    """Yields the URL and the process id of a new server."""
    command = [sys.executable, "-m", "minivllm_cli", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            urls = (url for line in process.stderr for url in re.findall(r"http://[\d.:]+", line))
            url = next(urls)
            # The server logs each request, and would stall on a full pipe.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield url, process.pid
        finally:
            process.terminate()


def scrape_metrics(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        rows = re.findall(r"(?m)^minivllm:(\w+)\S* (\S+)", response.read().decode())
    return {name: float(value) for name, value in rows}


def bench_serve(url: str, workload: WorkloadOptions) -> Record:
    benchmark = Benchmark(EngineConfig(), workload, repeats=1, warmups=0)
    return run_serving(benchmark, ClientOptions(base_url=url), None, False)


def take_turns(first: Client, second: Client, rounds: int) -> list[list[Record]]:
    """Each client's results. The order reverses each round, so a drift favours neither."""
    results = {first: [], second: []}
    for index in range(rounds):
        print(f"Round {index + 1} of {rounds}", flush=True)
        for client in (second, first) if index % 2 else (first, second):
            results[client].append(client())
    return list(results.values())


@app.command()
def overhead(rounds: int = 10, num_prompts: int | None = None) -> None:
    """Throughput over HTTP, against that of the engine alone."""
    config = EngineConfig()
    workload = WorkloadOptions(num_prompts=num_prompts)
    with server() as (url, _), session.start_engine(config) as engine:
        task = session.prepare(
            WorkloadSource(workload, config.model, seed=0), [engine.info], objectives={}
        )
        sides = take_turns(
            lambda: session.measure(engine, task, "offline")["metrics"],
            lambda: bench_serve(url, workload),
            rounds=1 + rounds,  # The first round only warms up.
        )
    offline, http = ([run["output_throughput"] for run in runs[1:]] for runs in sides)
    print(f"Offline {statistics.median(offline):.0f} tok/s, HTTP {statistics.median(http):.0f}")
    print("HTTP over offline:", paired_ratio(offline, http))


def with_server_means(url: str, client: Client) -> Record:
    """A client's results, with the mean of each of the server's histograms over its requests."""
    before = scrape_metrics(url)
    results = client()
    growth = {name: value - before.get(name, 0) for name, value in scrape_metrics(url).items()}
    histograms = [name for _, _, name in GUIDELLM_METRICS.values() if name]
    return results | {name: growth[f"{name}_sum"] / growth[f"{name}_count"] for name in histograms}


def run_guidellm(program: str, url: str, num_prompts: int) -> Record:
    options = {
        "backend": f"kind=openai_http,target={url},request_format={COMPLETIONS}",
        "profile": "kind=constant,rate=1.0",
        "constraint": f"kind=max_requests,count={num_prompts}",
        "data": "kind=synthetic_text,prompt_tokens=128,output_tokens=32",
    }
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        options["output"] = f"kind=json,path={report}"
        command = [program, "run", *(f"--{name}={value}" for name, value in options.items())]
        subprocess.check_output(command, env=os.environ | OFFLINE, cwd=scratch)
        metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    return {
        name: factor * metrics[guidellm_name]["successful"]["mean"]
        for name, (guidellm_name, factor, _) in GUIDELLM_METRICS.items()
    }


@app.command()
def guidellm(program: str, rounds: int = 6, num_prompts: int = 20) -> None:
    """The figures of `bench serve` against GuideLLM's, for the same steady load."""
    folder = str(Checkpoint(EngineConfig.model).folder)
    arrivals = {"num_prompts": num_prompts, "request_rate": 1.0, "burstiness": 1e6}
    workload = WorkloadOptions(input_len=128, output_len=32, **arrivals)
    flags = "--threads", "1", "--no-enable-prefix-caching"  # One thread leaves the client a core.
    with server("--served-model-name", folder, *flags) as (url, _):
        sides = take_turns(
            partial(with_server_means, url, partial(run_guidellm, program, url, num_prompts)),
            partial(with_server_means, url, partial(bench_serve, url, workload)),
            rounds,
        )
    for name, (_, _, histogram) in GUIDELLM_METRICS.items():
        values = ([run[name] for run in runs] for runs in sides)
        print(f"{name}, ours over GuideLLM's:", paired_ratio(*values))
        if histogram:  # The machine's speed drifts, and dividing by the server's mean cancels that.
            relative = ([run[name] / run[histogram] for run in runs] for runs in sides)
            print("  each over the server's mean:", paired_ratio(*relative))


def write_lm_eval_tasks(folder: Path) -> None:
    rng = random.Random(0)
    with (folder / "rows.jsonl").open("w") as file:
        for a, b in [(rng.randrange(10), rng.randrange(10)) for _ in range(40)]:
            choices = [str(a + b + offset) for offset in (0, 1, 2)]
            text = f"Question: What is {a} plus {b}?\nAnswer:"
            print(json.dumps({"text": text, "choices": choices, "sum": f" {a + b}"}), file=file)
    dataset = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}}
    for name, task in LM_EVAL_TASKS.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "text"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | dataset | task))


def run_lm_eval(program: str, model: str, model_args: str) -> list[object]:
    """lm-eval prints its scores. This returns the texts that were generated."""
    with tempfile.TemporaryDirectory() as scratch:
        write_lm_eval_tasks(Path(scratch))
        command = [program, "--model", model, "--model_args", model_args, "--device", "cpu"]
        command += ["--tasks", ",".join(LM_EVAL_TASKS), "--include_path", scratch]
        command += ["--batch_size", "8", "--log_samples", "--output_path", f"{scratch}/results"]
        subprocess.run(command, env=os.environ | OFFLINE, check=True)
        samples = next(Path(scratch).rglob("samples_write*")).read_text().splitlines()
    return [json.loads(sample)["filtered_resps"] for sample in samples]


@app.command()
def lm_eval(program: str) -> None:
    """lm-eval's results through the server, against those through transformers."""
    folder = str(Checkpoint(EngineConfig.model).folder)
    expected = run_lm_eval(program, "hf", f"pretrained={folder},dtype=float32")
    with server("--kv-cache-dtype", "float32", "--served-model-name", folder) as (url, _):
        model_args = f"model={folder},base_url={url}{COMPLETIONS}"
        actual = run_lm_eval(program, "local-completions", model_args)
    matches = [left == right for left, right in zip(expected, actual, strict=True)]
    print(f"{matches.count(True)} of {len(matches)} generated texts are equal.")


if __name__ == "__main__":
    app()
