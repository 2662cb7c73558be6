"""One engine, started in its worker, and the runs that it makes of a workload."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.utils.progress import progress
from minivllm_bench.driver.loop import Job, Timing
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.stats import noise
from minivllm_bench.stats.metrics import summarise
from minivllm_bench.workloads.options import DEFAULT_PROMPTS
from minivllm_bench.workloads.workload import Source, Workload

Repeat = dict[str, Any]  # One run: `metrics`, `machine`, `steps` and `requests`.

MAX_WARMUP_JOBS = 256
MAX_WARMUP_ARRIVAL = 10.0  # Seconds.


@dataclass(frozen=True)
class Task:
    """A workload made ready to run, with how to judge it."""

    workload: Workload
    jobs: list[Job]
    objectives: Mapping[str, float] = field(default_factory=dict)

    def describe(self) -> str:
        totals = self.workload.requests.summary()
        return "{requests:,} request(s), {input_tokens:,} tokens in, {output_tokens:,} out,".format(
            **totals
        )

    def shares_prefixes(self, length: int) -> bool:
        starts = [tuple(job.prompt[:length]) for job in self.jobs if len(job.prompt) > length]
        return len(set(starts)) < len(starts)

    @property
    def warmup_jobs(self) -> list[Job]:
        """The start of the run itself. A fuller one would leave its memory in the result."""
        return [job for job in self.jobs[:MAX_WARMUP_JOBS] if job.arrival <= MAX_WARMUP_ARRIVAL]

    @property
    def trial_jobs(self) -> list[Job]:
        """For choosing a peer's setting: without the waits, which would hide its speed."""
        return [job._replace(arrival=0.0) for job in self.jobs[:MAX_WARMUP_JOBS]]


@contextmanager
def start_engine(
    config: EngineConfig, name: str = "minivllm", python: str | None = None
) -> Iterator[WorkerProcess]:
    with WorkerProcess(name, "minivllm_bench.own_engine:OwnEngine", python) as engine:
        # Only what was chosen: an older build does not know newer options.
        engine.info = engine.call("start", options=config.changes())
        yield engine
        if config.has_workers:  # Ray's processes would outlast a worker that is only killed.
            engine.call("close")


def sharing_gpu(config: EngineConfig, engines: int) -> EngineConfig:
    """Engines that take turns are all loaded at once, so each gets a part of a GPU's memory."""
    if config.gpu_memory_utilization != EngineConfig.gpu_memory_utilization:
        return config
    return replace(config, gpu_memory_utilization=config.gpu_memory_utilization / engines)


def prepare(
    source: Source, engines: Sequence[WorkerProcess], objectives: Mapping[str, float]
) -> Task:
    """A task that every one of our engines can run."""
    on_cpu = any(engine.info["options"]["device"] == "cpu" for engine in engines)
    max_len = min(engine.info["max_len"] for engine in engines)
    workload = source.workload(DEFAULT_PROMPTS["cpu" if on_cpu else "gpu"], max_len)
    workload.check_fits(max_len)
    return Task(workload, workload.jobs(min(one.info["vocab_size"] for one in engines)), objectives)


def warm_up(worker: WorkerProcess, task: Task, count: int = 1) -> None:
    for _ in range(count):
        measure(worker, replace(task, jobs=task.warmup_jobs), "warm-up")


@contextmanager
def start_probe(options: dict[str, Any]) -> Iterator[WorkerProcess]:
    """Once the block ends, its `info` has the machine's limits: the better of before and after."""
    with WorkerProcess("Measuring the limits", "minivllm_bench.harness.limits:LimitProbe") as probe:
        probe.call(
            "start",
            **{name: options[name] for name in ("device", "threads", "dtype", "arithmetic")},
        )
        before = probe.call("limits")
        yield probe
        probe.info = {key: max(value, before[key]) for key, value in probe.call("limits").items()}


def measure(
    worker: WorkerProcess, task: Task, label: str, probe: WorkerProcess | None = None
) -> Repeat:
    before = probe.call("pace") if probe else {}
    with progress(f"{worker.name}: {label}") as report, noise.watch(worker.pid) as machine:
        concurrency = task.workload.options.max_concurrency
        run = worker.call("run", report, jobs=task.jobs, max_concurrency=concurrency)
    after = probe.call("pace") if probe else {}
    machine |= {name: (rate + after[name]) / 2 for name, rate in before.items()}
    timings = [Timing(**request) for request in run["requests"]]
    return {
        "metrics": summarise(timings, run["duration"], task.objectives) | run["counters"],
        "machine": machine,
        "steps": run["steps"],
        "ranks": run.get("ranks", []),
        "requests": run["requests"],
    }


def take_turns(
    workers: Sequence[WorkerProcess],
    task: Task,
    repeats: int,
    probe: WorkerProcess | None = None,
    dropped: dict[str, str] | None = None,
) -> list[list[Repeat]]:
    """Each worker's repeats. The order reverses each round, so a steady drift favours none.

    Given `dropped`, any but the first that breaks is named there, and the others go on.
    """
    results: list[list[Repeat]] = [[] for _ in workers]
    for round in range(repeats):
        for index, worker in list(enumerate(workers))[:: -1 if round % 2 else 1]:
            try:
                if worker.name not in (dropped or ()):
                    results[index].append(
                        measure(worker, task, f"run {round + 1} of {repeats}", probe)
                    )
            except ValueError as error:
                if dropped is None or index == 0:
                    raise
                dropped[worker.name] = str(error)
    return results
