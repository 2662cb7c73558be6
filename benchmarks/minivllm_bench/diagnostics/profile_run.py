"""The work of `minivllm profile`: a workload under the profiler, and under the memory recorder."""

import logging
import pickle
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.create import create_engine
from minivllm.errors import GenerationError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.record import Record
from minivllm.snapshots.schema import OBJECTS
from minivllm.utils.progress import progress
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import drive
from minivllm_bench.harness.session import PreparedWorkload
from minivllm_bench.memdiff.diff import DiffOptions, compare_snapshots
from minivllm_bench.memdiff.gates import GrowthGate
from minivllm_bench.memdiff.parse import parse
from minivllm_bench.own_engine import EngineTarget
from minivllm_bench.workloads.options import DEFAULT_PROMPTS, WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

logger = logging.getLogger("minivllm.bench")

RESIZE_BYTES_PER_RUN = 2048  # Python's dicts and lists grow this much by resizing, with no leak.


@dataclass(frozen=True)
class ProfileOptions:
    chrome_trace: Path | None = None
    snapshot: Path | None = None
    leak_gate: GrowthGate | None = None
    leak_rounds: int = 3
    device_times: bool = True
    native: bool = False


class _WorkloadRunner:
    def __init__(self, config: EngineConfig, source: WorkloadSource) -> None:
        self.engine = engine = create_engine(config)
        self.on_cpu = engine.config.device == "cpu"
        max_len = engine.factory.max_len
        self.workload = source.workload(DEFAULT_PROMPTS["cpu" if self.on_cpu else "gpu"], max_len)
        self.workload.check_fits(max_len)
        self.task = PreparedWorkload(self.workload, self.workload.jobs(engine.factory.vocab_size))
        logger.info("Running %s on the %s.", self.task.describe(), engine.describe())

    def run(self, label: str, jobs: Sequence[Job] | None = None) -> float:
        """Returns the seconds taken. As in a benchmark, each run starts with an empty cache."""
        jobs = jobs or self.task.jobs
        num_tokens = sum(sum(turn) for job in jobs for turn in job.lengths())
        self.engine.core.scheduler.kv.clear_cache()  # `reset` would also free any leaked blocks.
        self.engine.hide_stored_kv()
        target = EngineTarget(self.engine)
        limit = self.workload.options.max_concurrency
        with progress(label, unit="tokens") as report:
            timings, seconds = drive(target, jobs, limit, lambda done: report(done, num_tokens))
        if errors := [timing.error for timing in timings if timing.error]:
            raise GenerationError(f"{len(errors):,} request(s) failed. The first: {errors[0]}")
        return seconds


def run_profile(config: EngineConfig, options: WorkloadOptions, extras: ProfileOptions) -> Record:
    """Recording memory slows a run, so time and memory are measured in separate runs."""
    source = WorkloadSource(options, config, config.seed)
    Checkpoint.configured(config)  # A wrong name is reported before the wait for torch.
    from minivllm import memory_snapshot
    from minivllm.profiling.session import Profile, profile_engine
    from minivllm_bench.diagnostics.profile_memory import PeakMemory

    if extras.snapshot:
        # The recording starts before the model loads, so that its weights and pool have stacks.
        device = config.preferred_device
        recording = memory_snapshot(
            extras.snapshot, device=device, native_frames=False, native=extras.native
        )
        with recording as recorder:
            runner = _WorkloadRunner(config, source)
            if runner.engine.config.has_workers:
                recorder.take()  # Workers start to record at the first snapshot.
            runner.run("Recording memory")
    else:
        runner = _WorkloadRunner(config, source)
        runner.run("Warming up", runner.task.warmup_jobs)

    # torch.profiler's overhead cannot be counted, but a GPU is steady enough to measure it.
    plain_seconds = None if runner.on_cpu else runner.run("Running without the profiler")
    result = Profile()
    peak = PeakMemory(runner.engine)
    with profile_engine(runner.engine, result, device_times=extras.device_times), peak.watching():
        seconds = runner.run("Profiling")
    record = result.record
    record.update(workload=runner.workload.describe(), leak_check=None)
    record["memory"] = peak.record(was_recorded=bool(extras.snapshot))
    if plain_seconds is not None:
        extra = max(seconds - plain_seconds, record["overhead"]["seconds"])
        record["overhead"] = {"seconds": extra, "share": extra / seconds, "method": "plain run"}
    if extras.chrome_trace:
        result.save_chrome_trace(extras.chrome_trace)
        if not record["trace_has_all_kernels"]:
            record["warnings"].append("The Chrome trace has kernels only for its first steps.")
    if extras.leak_gate:
        record["leak_check"] = _check_leaks(runner, extras.leak_gate, extras.leak_rounds)
    return record


def _check_leaks(runner: _WorkloadRunner, gate: GrowthGate, num_rounds: int) -> Record:
    from minivllm import memory_snapshot
    from minivllm.runtime.model_runner import ModelRunner

    engine = runner.engine
    # Otherwise a graph that a late run captures would look like a leak.
    engine.executor.collective_rpc(ModelRunner.capture_graphs, slow=True)
    recording = memory_snapshot(
        device=engine.config.device, native_frames=False, python_heap=True, max_events=10_000
    )
    with tempfile.TemporaryDirectory() as folder:
        # Snapshots wait on disk, since in memory they would be the largest leak.
        files = [Path(folder, f"run {index + 1}") for index in range(num_rounds)]
        with recording as recorder:
            runner.run("Leak check: warming up", runner.task.warmup_jobs)
            for file in files:
                runner.run(f"Leak check: {file.name} of {num_rounds}")
                recorder.save(file)
        # Only what is held at the end of each run matters, so the event traces are dropped.
        contents = {file.name: pickle.loads(file.read_bytes()) for file in files}
    snapshots = [parse(data | {"device_traces": []}, name) for name, data in contents.items()]
    record = compare_snapshots(snapshots, DiffOptions(own_code=["minivllm"], gates=[gate]))
    for site in record["sites"]:
        is_small = site["delta_bytes"] < RESIZE_BYTES_PER_RUN * (num_rounds - 1)
        if site["function"] == OBJECTS and is_small:
            site["steady"] = False
    # memdiff's own warnings are advice on taking snapshots, which does not apply here.
    record["warnings"] = []
    if num_leaked := engine.memory_stats()["orphaned_blocks"]:
        record["warnings"].append(f"{num_leaked:,} KV block(s) are held by no live request.")
        record["outcome"] = "failed"
    return record
