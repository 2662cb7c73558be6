"""Runs a workload against a server: a warm-up, any search for a rate, and the timed repeats."""

import asyncio
import logging
import secrets
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.server.options import require_server
from minivllm.utils import machine_load
from minivllm.utils.progress import progress, silent
from minivllm_bench.driver.jobs import Job, timings_to_json
from minivllm_bench.harness import results
from minivllm_bench.harness.session import PreparedWorkload, Repeat, start_engine
from minivllm_bench.stats import noise
from minivllm_bench.stats.metrics import summarise
from minivllm_bench.suites.rate_search import MIN_LOAD, at_rate, highest_rate
from minivllm_bench.suites.serving.client import ClientRun
from minivllm_bench.suites.serving.connections import raise_open_file_limit
from minivllm_bench.suites.serving.endpoint import Endpoint, common_words, find_served_model
from minivllm_bench.suites.serving.options import SECRET_OPTIONS, ClientOptions
from minivllm_bench.suites.throughput import Benchmark
from minivllm_bench.workloads.options import DEFAULT_PROMPTS, WorkloadOptions
from minivllm_bench.workloads.workload import Workload, WorkloadSource

logger = logging.getLogger("minivllm.bench")

OWN_SERVER = "minivllm_bench.suites.serving.own_server:OwnServer"
TIMED = (
    "From each request's scheduled arrival to the chunk with its last token, at the client: "
    "the network, the server's queue, tokenising and detokenising. Not the warm-up."
)
MAX_CLIENT_CPU_SHARE = 0.7
MAX_CLIENT_LAG_MS = 25
MIN_SEARCH_REQUESTS = 100
EMBEDDING_INPUT_LEN = (16, 128)
TRIAL_METRICS = ("failed", "request_throughput", "p90_ttft_ms", "p90_tpot_ms", "p90_e2el_ms")


def run_serving(
    benchmark: Benchmark, client: ClientOptions, checkpoint: str | None, search_rate: bool
) -> Record:
    """`checkpoint` is the user's --model, if they gave one."""
    raise_open_file_limit()
    options = _for_embeddings(benchmark.workload) if client.embeds else benchmark.workload
    source = WorkloadSource(options, benchmark.config, benchmark.config.seed)
    with ExitStack() as stack:
        server = None
        if not client.base_url:
            require_server()
            paths = [module for module in client.lora_modules or () if "=" in module]
            starting = start_engine(benchmark.config, handler=OWN_SERVER, lora_modules=paths)
            server = stack.enter_context(starting)
        server_info = server.info if server else {}
        url = client.base_url or server_info["url"]
        config = replace(benchmark.config, model=checkpoint) if checkpoint else None
        model = find_served_model(url, client, config)
        on_gpu = server and server_info["options"]["device"] != "cpu"
        max_len = model.max_len + client.embeds  # An embedding takes no position.
        workload = source.workload(DEFAULT_PROMPTS["gpu" if on_gpu else "cpu"], max_len)
        workload.check_fits(max_len)
        content = partial(_chat_content, source, workload, workload.requests.first_rows.tolist())
        endpoint = Endpoint(url, client, model, content)
        if workload.requests.turns is not None and not endpoint.is_chat:
            endpoint = _with_token_ids(endpoint)
        generator = LoadGenerator(endpoint, benchmark, server.pid if server else None)

        load = PreparedWorkload(workload, []).describe()
        logger.info("Sending %s to %s at %s.", load, model.name, endpoint.url)
        for _ in range(benchmark.warmups):
            generator.warm_up(workload)
        rate_search = None
        if search_rate:
            workload, rate_search = generator.search_rate(workload)
        count = benchmark.repeats
        repeats = [generator.run(workload, f"Run {i + 1} of {count}") for i in range(count)]

    warnings = _warnings(workload, repeats, search_rate)
    if generator.num_stand_ins:
        warnings.append(
            "The server gave no token ids for return_token_ids, so other tokens stood in for its "
            "answers in each history. Counts are exact, but the last answer is never a cache hit."
        )
    if workload.requests.turns is not None and endpoint.is_chat:
        warnings.append(
            "On the chat route the server encodes each history again, so counts and hit rates "
            "differ from those offline. --endpoint completions keeps them the same."
        )
    median = results.median_repeat(repeats)
    sent_our_ids = any(workload.requests.texts or ()) and not endpoint.is_chat
    if sent_our_ids and not (server or checkpoint or model.name == benchmark.config.model):
        warnings.append(
            f"The prompts were sent as the token ids of {benchmark.config.model}. "
            f"Give --tokenizer for those of {model.name}."
        )
    return new_record(
        "bench.serve",
        label=benchmark.label,
        model_id=model.name,
        base_url=client.base_url,
        lora_modules=client.adapters,
        setting=server_info.get("setting") or model.owner or "a server",
        client={
            name: value for name, value in asdict(client).items() if name not in SECRET_OPTIONS
        },
        num_prompts=workload.requests.num_sessions,
        request_rate=workload.options.request_rate or "inf",
        burstiness=workload.options.burstiness,
        max_concurrency=workload.options.max_concurrency,
        seed=workload.seed,
        **median["metrics"],
        **results.describe_sessions(median),
        objectives_ms=dict(benchmark.objectives),
        rate_search=rate_search,
        **({"embeddings": True} if client.embeds else {}),
        limits=None,
        warnings=warnings,
        timed=TIMED,
        token_count_source="; ".join(sorted(generator.token_count_sources)),
        options=server_info.get("options", {}),
        versions=versions(),
        hardware=server_info.get("hardware", {}),
        workload=workload.describe(),
        repeats=[results.for_record(run) | {"token_seed": run["token_seed"]} for run in repeats],
    )


def _for_embeddings(options: WorkloadOptions) -> WorkloadOptions:
    """Each request has one output. The usual length of a prompt is past many encoders' limits."""
    if options.turns or options.output_len not in (None, (1, 1)):
        raise InputError("An embedding has no turns and no output. Drop --turns and --output-len.")
    has_lengths = options.input_len or options.prompts or options.trace
    input_len = options.input_len if has_lengths else EMBEDDING_INPUT_LEN
    return replace(options, input_len=input_len, output_len=(1, 1))


def _with_token_ids(endpoint: Endpoint) -> Endpoint:
    """Asks for the ids of answers, unless the server refuses one request that does so."""
    trial = ClientRun(replace(endpoint, asks_for_token_ids=True))
    asyncio.run(trial.send_all([Job([1], 1)], None, silent))
    return endpoint if trial.timings[0].error else trial.endpoint


def _chat_content(
    source: WorkloadSource,
    workload: Workload,
    first_rows: list[int],
    ids: list[int],
    session: int,
    turn: int,
) -> str | list[Any]:
    """The file's own text or messages where they can be sent, since the server templates them."""
    requests = workload.requests
    if not requests.prompts:
        return common_words(ids)
    row = first_rows[session] + turn
    text = requests.texts[row] if requests.texts else None
    if text and len(ids) == len(requests.prompts[row]):
        return text
    if isinstance(text, list):
        raise InputError(
            f"{requests.name}: messages cannot be scaled or clipped on the chat route. "
            "Use --endpoint completions, or drop --scale-lengths and --clip-lengths."
        )
    return source.decode(ids)


@dataclass
class LoadGenerator:
    endpoint: Endpoint
    benchmark: Benchmark
    server_pid: int | None  # Known only for a server that we started.
    token_count_sources: set[str] = field(default_factory=set)
    num_stand_ins: int = 0

    def warm_up(self, workload: Workload) -> None:
        repeat = self.run(workload, "Warm-up", is_warmup=True)
        if not repeat["metrics"]["completed"]:
            raise InputError(f"Every request failed. The first: {repeat['requests'][0]['error']}")

    def run(self, workload: Workload, label: str, is_warmup: bool = False) -> Repeat:
        # A server's prefix cache cannot be emptied from here, so each run draws new tokens.
        token_seed = secrets.randbits(48)
        jobs = replace(workload, seed=token_seed).jobs(self.endpoint.model.vocab_size)
        if is_warmup:
            jobs = PreparedWorkload(workload, jobs).warmup_jobs
        run = ClientRun(self.endpoint)
        with ExitStack() as stack:
            counters = (
                stack.enter_context(machine_load.watch(self.server_pid)) if self.server_pid else {}
            )
            report = stack.enter_context(progress(label, unit="requests"))
            asyncio.run(run.send_all(jobs, workload.options.max_concurrency, report))
        self.token_count_sources |= run.token_count_sources
        self.num_stand_ins += run.num_stand_ins
        metrics = summarise(run.timings, run.duration, self.benchmark.objectives)
        metrics["client_cpu_share"] = run.cpu_share
        metrics["client_queued"] = run.num_queued
        metrics["client_resent"] = run.num_resent
        metrics["p99_client_loop_lag_ms"] = 1000 * float(np.percentile(run.loop_lags or [0], 99))
        return {
            "metrics": metrics,
            "machine": counters,
            "requests": timings_to_json(run.timings),
            "token_seed": token_seed,
        }

    def search_rate(self, workload: Workload) -> tuple[Workload, Record]:
        """The workload at the highest passing rate, or else the lowest tried, and the trials."""
        min_attainment = self.endpoint.options.attainment
        trials = []
        requests = workload.requests
        unit = "req/s" if requests.turns is None else "sessions/s"

        def passes(rate: float) -> bool:
            metrics = self.run(at_rate(workload, rate), f"Trying {rate:.3g} {unit}")["metrics"]
            num_good = round(metrics["request_goodput"] * metrics["duration"])
            attainment = num_good / len(workload.requests)
            passed = attainment >= min_attainment
            trial = {"request_rate": rate, "attainment": attainment, "passed": passed}
            trials.append(trial | {name: metrics[name] for name in TRIAL_METRICS})
            logger.info(
                "At %.3g %s, %.0f%% of requests met --goodput.", rate, unit, 100 * attainment
            )
            return passed

        # Think times would leave the server idle, and hide what it can do.
        at_once = replace(workload, requests=replace(requests, think_times=None, offsets=None))
        throughput = self.run(at_once, "Sending all at once")["metrics"]["request_throughput"]
        throughput *= requests.num_sessions / len(requests)
        max_rate = highest_rate(passes, throughput) if throughput else None
        search = {
            "max_request_rate": max_rate,
            "request_throughput": throughput,
            "attainment": min_attainment,
            "trials": trials,
        }
        return at_rate(workload, max_rate or throughput * MIN_LOAD or 1), search


def _warnings(workload: Workload, repeats: list[Repeat], searched_rate: bool) -> list[str]:
    def worst(name: str) -> float:
        return max(repeat["metrics"][name] or 0 for repeat in repeats)

    warnings = results.failure_warnings(repeats) + noise.warnings_for(repeats)
    cpu_share = worst("client_cpu_share")
    lag_ms = worst("p99_client_loop_lag_ms")
    is_busy = cpu_share > MAX_CLIENT_CPU_SHARE and worst("duration") > machine_load.MIN_SECONDS
    if is_busy or lag_ms > MAX_CLIENT_LAG_MS:
        warnings.append(
            f"The client may be the bottleneck: it used {cpu_share:.0%} of a core, and ran up to "
            f"{lag_ms:.0f} ms late. Give it a machine of its own, or split the load."
        )
    if num_queued := worst("client_queued"):
        warnings.append(
            f"{num_queued:,.0f} request(s) waited for the client's limit on open files, and their "
            "latency includes that. Raise `ulimit -Hn`, or set --max-concurrency."
        )
    if workload.requests.prompts:
        warnings.append("Each run sends the same prompts, so the server may answer from its cache.")
    if searched_rate and len(workload.requests) < MIN_SEARCH_REQUESTS:
        warnings.append(f"The rate is rough. Raise --num-prompts to {MIN_SEARCH_REQUESTS} or more.")
    return warnings
