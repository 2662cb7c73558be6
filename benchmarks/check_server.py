"""Measures the server against its targets, on loopback. docs/performance.md has the results.

python benchmarks/check_server.py load | overhead | guidellm PROGRAM | lm-eval PROGRAM
"""

import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from minivllm import EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm_bench.harness import session
from minivllm_bench.stats.intervals import paired_ratio
from minivllm_bench.suites.serving.benchmark import run_serving
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.suites.throughput import Benchmark
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import Source

REQUESTS, CLIENTS, PROMPTS = 2000, 200, 100
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
MALFORMED = [b'{"prompt": ', b"[" * 5000, b'{"prompt": [-1]}', b'{"prompt": "a", "n": 0}']
GUIDELLM_METRICS = {  # Our name: theirs, the factor to our unit, and the server's histogram.
    "mean_ttft_ms": ("time_to_first_token_ms", 1, "time_to_first_token_seconds"),
    "mean_tpot_ms": ("inter_token_latency_ms", 1, "inter_token_latency_seconds"),
    "mean_e2el_ms": ("request_latency", 1000, "e2e_request_latency_seconds"),
    "output_throughput": ("output_tokens_per_second", 1, None),
}

Client = Callable[[], dict[str, Any]]


@contextmanager
def server(*flags: str) -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", "minivllm_cli", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"http://[\d.:]+", line) for line in process.stderr or ())
            yield next(filter(None, found))[0], process.pid
        finally:
            process.terminate()


async def hostile_load(url: str, pid: int) -> None:
    """The cpu back end is bit-identical, so each answer must equal that to its prompt when calm."""
    draw, outcomes, memory = random.Random(0), Counter[str](), []
    prompts = [[draw.randrange(1000) for _ in range(draw.randint(4, 40))] for _ in range(PROMPTS)]
    plan = iter(range(REQUESTS))

    def body(index: int, **changes: Any) -> dict[str, Any]:
        return {
            "prompt": prompts[index % PROMPTS],
            "seed": index % PROMPTS,
            "max_tokens": 8,
            "ignore_eos": True,
        } | changes

    async def answer(index: int, stream: bool) -> str:
        async with http.post("/v1/completions", json=body(index, stream=stream)) as response:
            lines = (await response.text()).split("\n\n")
        events = [line.removeprefix("data: ") for line in lines if line not in ("", "data: [DONE]")]
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    async def leave(index: int) -> None:
        async with http.post(
            "/v1/completions", json=body(index, max_tokens=4000, stream=index % 2 == 0)
        ) as response:
            await response.content.readline()
            response.close()

    async def client() -> None:
        for index in plan:
            if index % 5 == 0:  # A stream leaves after its first token; the others after a wait.
                await asyncio.wait(
                    [task := asyncio.create_task(leave(index))],
                    timeout=draw.random() if index % 2 else None,
                )
                task.cancel()
                outcomes["disconnected"] += 1
            elif index % 20 == 1:
                async with http.post("/v1/completions", data=draw.choice(MALFORMED)) as response:
                    outcomes[f"malformed, answered {response.status}"] += 1
            else:
                outcomes[
                    "right"
                    if await answer(index, draw.random() < 0.5) == expected[index % PROMPTS]
                    else "WRONG"
                ] += 1
            if outcomes.total() % (REQUESTS // 4) == 0:
                memory.append(psutil.Process(pid).memory_info().rss >> 20)
                print(f"{outcomes.total()} of {REQUESTS}: {memory[-1]} MiB resident", flush=True)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        expected = [await answer(index, False) for index in range(PROMPTS)]
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        print(dict(outcomes), f"in {time.perf_counter() - start:.0f} s")
        await asyncio.sleep(1)
        async with http.get("/metrics") as response:
            gauges = re.findall(
                r"^minivllm:(num_requests\w+|kv_cache_usage_perc)\S+ (\S+)",
                await response.text(),
                re.M,
            )
    print(dict(gauges))
    flat = memory[-1] < 1.02 * memory[1]
    sound = outcomes.keys() == {"right", "disconnected", "malformed, answered 400"}
    sys.exit(0 if sound and flat and not any(float(value) for _, value in gauges) else 1)


def load() -> None:
    with server() as (url, pid):
        asyncio.run(hostile_load(url, pid))


def through_http(url: str, workload: WorkloadOptions) -> dict[str, Any]:
    return run_serving(
        Benchmark(EngineConfig(), workload, 1, warmups=0), ClientOptions(base_url=url), None, False
    )


def in_turns(first: Client, second: Client, rounds: int) -> list[list[dict[str, Any]]]:
    runs: list[list[dict[str, Any]]] = [[], []]
    for turn in range(rounds):
        print(f"Round {turn + 1} of {rounds}", flush=True)
        for side in (0, 1)[:: -1 if turn % 2 else 1]:
            runs[side].append((first, second)[side]())
    return runs


def overhead() -> None:
    config, workload = EngineConfig(), WorkloadOptions()
    with server() as (url, _), session.start_engine(config) as engine:
        task = session.prepare(Source(workload, config.model, 0), [engine], {})
        sides = in_turns(
            lambda: session.measure(engine, task, "offline")["metrics"],
            lambda: through_http(url, workload),
            rounds=11,
        )
    # The first round warms up.
    offline, http = ([run["output_throughput"] for run in side[1:]] for side in sides)
    print(
        f"offline {statistics.median(offline):.0f} tok/s, HTTP {statistics.median(http):.0f}:",
        paired_ratio(offline, http),
    )


def beside_the_servers_means(url: str, client: Client) -> dict[str, Any]:
    """A client's figures, and under "server" each histogram's mean over the same requests."""

    def scrape() -> dict[str, float]:
        with urllib.request.urlopen(f"{url}/metrics") as response:
            rows = re.findall(
                r"^minivllm:(\w+_(?:sum|count))\S* (\S+)", response.read().decode(), re.M
            )
        return {name: float(value) for name, value in rows}

    before, figures, after = scrape(), client(), scrape()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    histograms = [name.removesuffix("_sum") for name in grown if name.endswith("_sum")]
    return figures | {
        "server": {one: grown[f"{one}_sum"] / grown[f"{one}_count"] for one in histograms}
    }


def guidellm(program: str) -> None:
    """The machine's speed drifts, so each latency is also set against the server's own."""
    folder, count, rate, rounds = str(Checkpoint(EngineConfig.model).folder), 20, 1.0, 6
    workload = WorkloadOptions(
        input_len=(128, 128),
        output_len=(32, 32),
        num_prompts=count,
        request_rate=rate,
        burstiness=1e6,
    )
    # One thread leaves the client a core.
    flags = "--served-model-name", folder, "--threads", "1", "--no-enable-prefix-caching"
    with tempfile.TemporaryDirectory() as scratch, server(*flags) as (url, _):
        options = {
            "backend": f"kind=openai_http,target={url},request_format=/v1/completions",
            "profile": f"kind=constant,rate={rate}",
            "constraint": f"kind=max_requests,count={count}",
            "data": "kind=synthetic_text,prompt_tokens=128,output_tokens=32",
            "output": f"kind=json,path={scratch}/report.json",
        }
        command = [program, "run", *(f"--{name}={value}" for name, value in options.items())]

        def through_guidellm() -> dict[str, float]:
            subprocess.run(
                command,
                env=os.environ | OFFLINE,
                cwd=scratch,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            metrics = json.loads(Path(scratch, "report.json").read_text())["benchmarks"][0]
            return {
                own: unit * metrics["metrics"][name]["successful"]["mean"]
                for own, (name, unit, _) in GUIDELLM_METRICS.items()
            }

        clients = through_guidellm, partial(through_http, url, workload)
        sides = in_turns(
            *(partial(beside_the_servers_means, url, one) for one in clients), rounds=rounds
        )
    for name, (_, _, histogram) in GUIDELLM_METRICS.items():
        raw = ([run[name] for run in side] for side in sides)
        print(f"{name}, ours over GuideLLM's:", paired_ratio(*raw))
        if histogram:
            relative = ([run[name] / run["server"][histogram] for run in side] for side in sides)
            print("  each over the server's own mean:", paired_ratio(*relative))


def lm_eval(program: str) -> None:
    folder, draw = str(Checkpoint(EngineConfig.model).folder), random.Random(0)
    sums = [(draw.randrange(10), draw.randrange(10)) for _ in range(40)]
    rows = [
        {
            "text": f"Question: What is {a} plus {b}?\nAnswer:",
            "choices": [str(a + b + step) for step in (0, 1, 2)],
            "sum": f" {a + b}",
        }
        for a, b in sums
    ]
    tasks = {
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
    with (
        tempfile.TemporaryDirectory() as scratch,
        server("--kv-cache-dtype", "float32", "--served-model-name", folder) as (url, _),
    ):
        Path(scratch, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": f"{scratch}/rows.jsonl"}},
        }
        for name, task in tasks.items():
            common = {"task": name, "test_split": "test", "doc_to_text": "text"}
            Path(scratch, f"{name}.yaml").write_text(json.dumps(common | data | task))
        for model, arguments in (
            ("hf", f"pretrained={folder},dtype=float32"),
            ("local-completions", f"model={folder},base_url={url}/v1/completions"),
        ):
            flags = [
                "--model",
                model,
                "--model_args",
                arguments,
                "--device",
                "cpu",
                "--batch_size",
                "8",
            ]
            flags += [
                "--include_path",
                scratch,
                "--tasks",
                ",".join(tasks),
                "--output_path",
                f"{scratch}/{model}",
                "--log_samples",
            ]
            subprocess.run([program, *flags], env=os.environ | OFFLINE, check=True)
        texts = [
            [
                json.loads(line)["filtered_resps"]
                for line in next(Path(scratch, model).rglob("samples_write*")).open()
            ]
            for model in ("hf", "local-completions")
        ]
    equal = sum(a == b for a, b in zip(*texts, strict=True))
    print(f"{equal} of {len(rows)} generated texts are equal.")


if __name__ == "__main__":
    checks: dict[str, Any] = {
        "load": load,
        "overhead": overhead,
        "guidellm": guidellm,
        "lm-eval": lm_eval,
    }
    checks[sys.argv[1]](*sys.argv[2:])
