"""`bench serve`: a workload, repeated against a server."""

import asyncio
import logging
import secrets
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.server.options import require_server
from minivllm.utils.progress import progress
from minivllm_bench.harness import results
from minivllm_bench.harness.session import Repeat, Task
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.stats import noise
from minivllm_bench.stats.metrics import summarise
from minivllm_bench.suites.serving.client import Endpoint, load
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.suites.serving.rate_search import WIDEST, highest_rate
from minivllm_bench.suites.serving.target import discover, endpoint_for
from minivllm_bench.suites.throughput import Benchmark
from minivllm_bench.workloads.options import DEFAULT_PROMPTS
from minivllm_bench.workloads.workload import Source, Workload, random_arrivals

logger = logging.getLogger("minivllm.bench")

TIMED = (
    "From each request's scheduled arrival to the chunk with its last token, at the client: "
    "the network, the server's queue, tokenising and detokenising. Not the warm-up."
)
BUSY_CLIENT = 0.7  # Of one core.
LATE_CLIENT_MS = 25
FEW_FOR_A_SEARCH = 100


def run_serving(
    benchmark: Benchmark, client: ClientOptions, model: str | None, search: bool
) -> Record:
    """`model` is set if the user named one."""
    config = benchmark.config
    source = Source(benchmark.workload, config.model, config.seed)
    with ExitStack() as running:
        own: dict[str, Any] = {}
        if not client.base_url:
            require_server()
            worker = running.enter_context(
                WorkerProcess("minivllm", "minivllm_bench.suites.serving.own_server:OwnServer")
            )
            own = worker.call("start", options=config.changes()) | {"pid": worker.pid}
        url = client.base_url or own["url"]
        served = discover(url, client, model)
        on_gpu = own and own["options"]["device"] != "cpu"
        workload = source.workload(DEFAULT_PROMPTS["gpu" if on_gpu else "cpu"], served.max_len)
        workload.check_fits(served.max_len)
        decode = source.decode if workload.requests.prompts else None
        endpoint = endpoint_for(url, client, served, decode)
        runner = _Runner(endpoint, served.vocab_size, benchmark, own.get("pid"))
        logger.info("Sending %s to %s.", Task(workload, []).describe(), endpoint.url)
        for _ in range(benchmark.warmups):
            runner.warm_up(workload)
        found = None
        if search:
            workload, found = runner.search(workload, client.attainment)
        count = benchmark.repeats
        repeats = [runner.run(workload, f"Run {done + 1} of {count}") for done in range(count)]
        if own:
            worker.call("close")

    options, middle = workload.options, results.typical(repeats)
    return new_record(
        "bench.serve",
        label=benchmark.label,
        model_id=served.name,
        base_url=client.base_url,
        setting=own.get("setting") or served.owner or "a server",
        client={name: value for name, value in asdict(client).items() if name != "api_key"},
        num_prompts=len(workload.requests),
        request_rate=options.request_rate or "inf",
        burstiness=options.burstiness,
        max_concurrency=options.max_concurrency,
        seed=workload.seed,
        **middle["metrics"],
        objectives_ms=dict(benchmark.objectives),
        rate_search=found,
        limits=None,
        warnings=results.failures(repeats)
        + noise.warnings_for(repeats)
        + _warnings(workload, repeats, search),
        timed=TIMED,
        token_count_source="; ".join(sorted(runner.count_sources)),
        options=own.get("options", {}),
        versions=versions(),
        hardware=own.get("hardware", {}),
        workload=workload.describe(),
        repeats=[
            results.stored(repeat) | {"token_seed": repeat["token_seed"]} for repeat in repeats
        ],
    )


@dataclass
class _Runner:
    endpoint: Endpoint
    vocab_size: int
    benchmark: Benchmark
    server_pid: int | None

    def __post_init__(self) -> None:
        self.count_sources: set[str] = set()

    def warm_up(self, workload: Workload) -> None:
        repeat = self.run(workload, "Warm-up", warming=True)
        if not repeat["metrics"]["completed"]:
            raise InputError(f"Every request failed. The first: {repeat['requests'][0]['error']}")

    def run(self, workload: Workload, label: str, warming: bool = False) -> Repeat:
        # We cannot empty a server's cache, so no run's random tokens may be any earlier run's.
        token_seed = secrets.randbits(48)
        task = Task(workload, replace(workload, seed=token_seed).jobs(self.vocab_size))
        jobs, concurrency = (
            task.warmup_jobs if warming else task.jobs,
            workload.options.max_concurrency,
        )
        with ExitStack() as watching:
            machine = (
                watching.enter_context(noise.watch(self.server_pid)) if self.server_pid else {}
            )
            run = asyncio.run(
                load(self.endpoint, jobs, concurrency, watching.enter_context(progress(label)))
            )
        self.count_sources |= run.count_sources
        health = {
            "client_cpu_share": run.cpu_share,
            "p99_client_loop_lag_ms": 1000 * float(np.percentile(run.loop_lags or [0], 99)),
        }
        return {
            "metrics": summarise(run.timings, run.duration, self.benchmark.objectives) | health,
            "machine": machine,
            "requests": [asdict(timing) for timing in run.timings],
            "token_seed": token_seed,
        }

    def search(self, workload: Workload, wanted: float) -> tuple[Workload, Record]:
        """Also returns the workload at the rate that was found, or else at the lowest tried."""
        trials: list[Record] = []

        def at(rate: float) -> Workload:
            options = replace(workload.options, request_rate=rate)
            arrivals = random_arrivals(options, workload.seed, len(workload.requests))
            return replace(
                workload, options=options, requests=replace(workload.requests, arrivals=arrivals)
            )

        def passes(rate: float) -> bool:
            metrics = self.run(at(rate), f"Trying {rate:.3g} requests a second")["metrics"]
            good = round(metrics["request_goodput"] * metrics["duration"]) / len(workload.requests)
            shown = {
                key: metrics[key]
                for key in (
                    "failed",
                    "request_throughput",
                    "p90_ttft_ms",
                    "p90_tpot_ms",
                    "p90_e2el_ms",
                )
            }
            trials.append(
                {"request_rate": rate, "attainment": good, "passed": good >= wanted, **shown}
            )
            logger.info("At %.3g requests a second, %.0f%% met the objectives.", rate, 100 * good)
            return good >= wanted

        throughput = self.run(workload, "All at once")["metrics"]["request_throughput"]
        rate = highest_rate(passes, throughput) if throughput else None
        found = {
            "max_request_rate": rate,
            "request_throughput": throughput,
            "attainment": wanted,
            "trials": trials,
        }
        return at(rate or throughput / WIDEST or 1), found


def _warnings(workload: Workload, repeats: list[Repeat], searched: bool) -> list[str]:
    def worst(name: str) -> float:
        return max(repeat["metrics"][name] or 0 for repeat in repeats)

    found = []
    cpu, late = worst("client_cpu_share"), worst("p99_client_loop_lag_ms")
    if (cpu > BUSY_CLIENT and worst("duration") > noise.SHORTEST_SECONDS) or late > LATE_CLIENT_MS:
        found.append(
            f"The client may be the bottleneck: it used {cpu:.0%} of a core, and ran up to "
            f"{late:.0f} ms late. Give it a machine of its own, or split the load."
        )
    if workload.requests.prompts:
        found.append("Each run sends the same prompts, so the server may answer from its cache.")
    if searched and len(workload.requests) < FEW_FOR_A_SEARCH:
        found.append(
            f"With under {FEW_FOR_A_SEARCH} requests, the rate is rough. Raise --num-prompts."
        )
    return found
