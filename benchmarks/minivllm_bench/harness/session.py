"""The steps that benchmarks share: start engines, prepare a workload, warm up and measure."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.utils import machine_load
from minivllm.utils.progress import ProgressCallback, progress
from minivllm_bench.driver.jobs import Job, Timing
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.stats.metrics import summarise
from minivllm_bench.workloads.options import DEFAULT_PROMPTS
from minivllm_bench.workloads.workload import Workload, WorkloadSource

Repeat = dict[str, Any]  # One timed run: `metrics`, `machine`, `steps`, `ranks` and `requests`.

OWN_ENGINE = "minivllm_bench.own_engine:OwnEngine"
MAX_WARMUP_JOBS = 256
MAX_BRIEF_JOBS = 32
BRIEF_TOKENS = 128
MAX_WARMUP_ARRIVAL = 10.0  # Seconds.


@dataclass(frozen=True)
class PreparedWorkload:
    """A workload with its prompts generated, and the latency objectives of its goodput."""

    workload: Workload
    jobs: list[Job]
    objectives: Mapping[str, float] = field(default_factory=dict)

    def describe(self) -> str:
        template = "{requests:,} request(s), {input_tokens:,} tokens in, {output_tokens:,} out,"
        if self.workload.requests.turns is not None:
            template = "{sessions:,} session(s) with " + template
        return template.format(**self.workload.requests.summary())

    @property
    def has_later_turns(self) -> bool:
        return any(job.later_turns for job in self.jobs)

    def shares_prefixes(self, length: int) -> bool:
        starts = [tuple(job.prompt[:length]) for job in self.jobs if len(job.prompt) > length]
        return self.has_later_turns or len(set(starts)) < len(starts)

    @property
    def max_concurrency(self) -> int | None:
        return self.workload.options.max_concurrency

    @property
    def jobs_as_json(self) -> list[Sequence[Any]]:
        return [job.to_json() for job in self.jobs]

    @property
    def brief_jobs(self) -> list[Job]:
        """The first batch, cut short. It starts threads, touches weights and captures a graph."""
        jobs = self.jobs[: min(self.max_concurrency or MAX_BRIEF_JOBS, MAX_BRIEF_JOBS)]
        input_len = BRIEF_TOKENS // len(jobs)
        return [Job(job.prompt[:input_len], min(job.output_len, 3)) for job in jobs]

    @property
    def warmup_jobs(self) -> list[Job]:
        """The start of the run itself. A heavier warm-up would raise the run's peak memory."""
        return [job for job in self._first_jobs if job.arrival <= MAX_WARMUP_ARRIVAL]

    @property
    def trial_jobs(self) -> list[Job]:
        """Jobs for choosing a peer's settings. All arrive at once, or waits would hide speed."""
        return [job._replace(arrival=0.0) for job in self._first_jobs]

    @property
    def _first_jobs(self) -> list[Job]:
        """Whole sessions with no think times, until they have enough requests."""
        sizes = (1 + len(job.later_turns) for job in self.jobs[:MAX_WARMUP_JOBS])
        count = bisect_left(list(accumulate(sizes)), MAX_WARMUP_JOBS) + 1
        return [job.without_think_times() for job in self.jobs[:count]]


@contextmanager
def start_engine(
    config: EngineConfig,
    name: str = "minivllm",
    python: str | None = None,
    handler: str = OWN_ENGINE,
    **arguments: Any,
) -> Iterator[WorkerProcess]:
    with WorkerProcess(name, handler, python) as engine:
        load(engine, config, **arguments)
        yield engine
        engine.call("close")  # Ray's processes would outlast a worker that is only killed.


def load(engine: WorkerProcess, config: EngineConfig, **arguments: Any) -> None:
    # Defaults are not sent, since an older build does not know newer options.
    engine.info = engine.call("start", options=config.changes(), **arguments)


def share_gpu_memory(config: EngineConfig, num_engines: int) -> EngineConfig:
    """Divides the default share of a GPU's memory among engines that are loaded at once."""
    if config.gpu_memory_utilization != EngineConfig.gpu_memory_utilization:
        return config
    return replace(config, gpu_memory_utilization=config.gpu_memory_utilization / num_engines)


def prepare(
    source: WorkloadSource, infos: Sequence[dict[str, Any]], objectives: Mapping[str, float]
) -> PreparedWorkload:
    """Makes the requests, within the length limit and the vocabulary of every engine."""
    on_cpu = any(info["options"]["device"] == "cpu" for info in infos)
    max_len = min(info["max_len"] for info in infos)
    vocab_size = min(info["vocab_size"] for info in infos)
    workload = source.workload(DEFAULT_PROMPTS["cpu" if on_cpu else "gpu"], max_len)
    workload.check_fits(max_len)
    return PreparedWorkload(workload, workload.jobs(vocab_size), objectives)


def warm_up(worker: WorkerProcess, prepared: PreparedWorkload) -> None:
    measure(worker, replace(prepared, jobs=prepared.warmup_jobs), "warm-up")


@contextmanager
def start_probe(options: dict[str, Any]) -> Iterator[WorkerProcess]:
    """On exit, the probe's `info` has the machine's limits: the better of before and after."""
    with WorkerProcess("The hardware probe", "minivllm_bench.harness.limits:LimitProbe") as probe:
        names = ("device", "threads", "dtype", "arithmetic", "quantization", "group_size")
        probe.call("start", **{name: options[name] for name in names})
        before = probe.call("limits")
        yield probe
        after = probe.call("limits")
        probe.info = {key: max(before[key], after[key]) for key in before}


def measure(
    worker: WorkerProcess,
    prepared: PreparedWorkload,
    label: str,
    probe: WorkerProcess | None = None,
) -> Repeat:
    """Runs the workload once. A probe adds the machine's speed, just before and after."""
    before = probe.call("current_speed") if probe else {}
    showing = progress(f"{worker.name}: {label}", unit="tokens")
    with showing as report, machine_load.watch(worker.pid) as counters:
        repeat = run_once(worker, prepared, report)
    after = probe.call("current_speed") if probe else {}
    return repeat | {"machine": counters | {key: (before[key] + after[key]) / 2 for key in before}}


def run_once(worker: WorkerProcess, prepared: PreparedWorkload, report: ProgressCallback) -> Repeat:
    run = worker.call(
        "run", report, jobs=prepared.jobs_as_json, max_concurrency=prepared.max_concurrency
    )
    return as_repeat(run, prepared)


def as_repeat(run: dict[str, Any], prepared: PreparedWorkload) -> Repeat:
    timings = [Timing(**request) for request in run["requests"]]
    return {
        "metrics": summarise(timings, run["duration"], prepared.objectives) | run["counters"],
        "steps": run["steps"],
        "ranks": run.get("ranks", []),
        "requests": run["requests"],
    }


def measure_interleaved(
    workers: Sequence[WorkerProcess],
    prepared: PreparedWorkload,
    num_repeats: int,
    probe: WorkerProcess | None = None,
    peer_errors: dict[str, str] | None = None,
) -> list[list[Repeat]]:
    """Each worker's repeats. The order reverses every round, so a steady drift favours none.

    With `peer_errors`, a worker after the first that fails is entered there, and the rest go on.
    """
    repeats: dict[WorkerProcess, list[Repeat]] = {worker: [] for worker in workers}
    for index in range(num_repeats):
        label = f"run {index + 1} of {num_repeats}"
        for worker in reversed(workers) if index % 2 else workers:
            if peer_errors and worker.name in peer_errors:
                continue
            try:
                repeats[worker].append(measure(worker, prepared, label, probe))
            except InputError as error:
                if peer_errors is None or worker is workers[0]:
                    raise
                peer_errors[worker.name] = str(error)
    return list(repeats.values())
