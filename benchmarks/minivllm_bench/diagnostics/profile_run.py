"""A workload under the profiler, and under the memory recorder."""

import logging
import pickle
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.create import create_engine
from minivllm.errors import GenerationError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.record import Record
from minivllm.snapshots.schema import OBJECTS
from minivllm.utils.progress import progress
from minivllm_bench.driver.loop import Job, drive
from minivllm_bench.harness.session import Task
from minivllm_bench.memdiff.diff import Comparison, compare_snapshots
from minivllm_bench.memdiff.gates import Gate
from minivllm_bench.memdiff.parse import parse
from minivllm_bench.own_engine import EngineTarget
from minivllm_bench.workloads.options import DEFAULT_PROMPTS, WorkloadOptions
from minivllm_bench.workloads.workload import Source

logger = logging.getLogger("minivllm.bench")

TABLE_CHURN = 2048  # Bytes a run by which Python's dicts and lists drift as they resize.


@dataclass(frozen=True)
class Extras:
    chrome_trace: Path | None = None
    snapshot: Path | None = None
    leak_gate: Gate | None = None
    leak_rounds: int = 3
    device_times: bool = True


class _Runner:
    def __init__(self, config: EngineConfig, source: Source) -> None:
        self.engine = create_engine(config)
        max_len, on_cpu = self.engine.factory.max_len, self.engine.config.device == "cpu"
        workload = source.workload(DEFAULT_PROMPTS["cpu" if on_cpu else "gpu"], max_len)
        workload.check_fits(max_len)
        self.task = Task(workload, workload.jobs(self.engine.checkpoint.spec.vocab_size))
        logger.info("Running %s on the %s.", self.task.describe(), self.engine.describe())

    def run(self, label: str, jobs: Sequence[Job] | None = None) -> float:
        """Returns the seconds that it took. Like a benchmark's, each run starts with no cache."""
        jobs = jobs or self.task.jobs
        total = sum(len(job.prompt) + job.output_len for job in jobs)
        self.engine.core.scheduler.kv.clear_cache()  # A reset would also hide what has leaked.
        self.engine.hide_stored_kv()
        with progress(label) as report:
            timings, seconds = drive(
                EngineTarget(self.engine),
                jobs,
                self.task.workload.options.max_concurrency,
                lambda done: report(done, total),
            )
        if errors := [timing.error for timing in timings if timing.error]:
            raise GenerationError(f"{len(errors):,} request(s) failed. The first: {errors[0]}")
        return seconds


def run_profile(config: EngineConfig, options: WorkloadOptions, extras: Extras) -> Record:
    """Recording memory slows a run, so time and memory each get runs of their own."""
    source = Source(options, config.model, config.seed)
    Checkpoint(config.model)  # A wrong name is reported without the wait for torch.
    from minivllm.profiling.session import Profile, profile_engine
    from minivllm.snapshots.recorder import memory_snapshot

    device = config.preferred_device
    recording = partial(memory_snapshot, device=device, native_frames=False)
    # From before the model loads, so that its weights and its pool have frames too.
    with recording(extras.snapshot) if extras.snapshot else nullcontext() as recorder:
        runner = _Runner(config, source)
        if recorder:
            if runner.engine.config.has_workers:
                recorder.take()  # Its workers record from here on.
            runner.run("Recording memory")
        else:
            runner.run("Warming up", runner.task.warmup_jobs)

    # torch.profiler's cost cannot be counted, but a GPU is steady enough to measure it.
    plain = None if runner.engine.config.device == "cpu" else runner.run("Running unprofiled")
    result = Profile()
    with profile_engine(runner.engine, result, device_times=extras.device_times):
        seconds = runner.run("Profiling")
    record = result.record
    record |= {"workload": runner.task.workload.describe(), "leak_check": None}
    if plain is not None:
        extra = max(seconds - plain, record["overhead"]["seconds"])
        record["overhead"] = {"seconds": extra, "share": extra / seconds, "method": "plain run"}
    if extras.chrome_trace:
        result.save_chrome_trace(extras.chrome_trace)
        if not record["trace_has_all_kernels"]:
            record["warnings"].append("The Chrome trace has kernels only for its first steps.")
    if extras.leak_gate:
        record["leak_check"] = _check_leaks(runner, extras.leak_gate, extras.leak_rounds)
    return record


def _check_leaks(runner: _Runner, gate: Gate, rounds: int) -> Record:
    from minivllm.runtime.model_runner import ModelRunner
    from minivllm.snapshots.recorder import memory_snapshot

    device = runner.engine.config.device
    # Or a batch size that is new in a late run would look like a leak.
    runner.engine.executor.collective_rpc(ModelRunner.capture_graphs, slow=True)
    with tempfile.TemporaryDirectory() as folder:
        # Snapshots wait on disk, since in memory they would be the largest leak.
        files = [Path(folder, f"run {index + 1}") for index in range(rounds)]
        with memory_snapshot(
            device=device, native_frames=False, python_heap=True, max_events=10_000
        ) as recorder:
            runner.run("Leak check: warming up", runner.task.warmup_jobs)
            for file in files:
                runner.run(f"Leak check: {file.name} of {rounds}")
                recorder.save(file)
        taken = [pickle.loads(file.read_bytes()) | {"device_traces": []} for file in files]
    snapshots = [parse(one, file.name) for one, file in zip(taken, files, strict=True)]
    record = compare_snapshots(snapshots, Comparison(own_code=["minivllm"], gates=[gate]))
    record["warnings"] = [line for line in record["warnings"] if "KV block" in line]
    for site in record["sites"]:
        if site["function"] == OBJECTS and site["delta_bytes"] < TABLE_CHURN * (rounds - 1):
            site["steady"] = False
    if any(engine["orphaned_blocks"] for engine in record["after"]["engines"]):
        record["outcome"] = "failed"
    return record
