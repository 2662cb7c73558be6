"""`minivllm.profile`: traces an engine for the length of a `with` block, and makes a record."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import InputError
from minivllm.llm import LLM
from minivllm.profiling.chrome_trace import MAX_KERNELS, to_chrome_trace
from minivllm.profiling.limits import RooflineProbes
from minivllm.profiling.roofline import WorkModel
from minivllm.profiling.summary import summarise
from minivllm.profiling.tracer import EngineTrace, Tracer
from minivllm.profiling.verdict import largest_gap
from minivllm.records.environment import hardware, versions
from minivllm.records.record import Record, dump_record, new_record
from minivllm.runtime.model_runner import ModelRunner
from minivllm.utils import machine_load
from minivllm.utils.files import check_writable, write_atomically
from minivllm.utils.options import check, number

PathName = str | os.PathLike[str]
_NO_LOCK = nullcontext()


class Profile:
    """What `profile` yields. It is filled in when the block ends."""

    _result: tuple[Record, EngineTrace] | None = None

    @property
    def record(self) -> Record:
        """The figures, as `minivllm report` reads them."""
        record, _ = self._finished()
        return record

    def save(self, path: PathName) -> None:
        write_atomically(Path(path), dump_record(self.record))

    def save_chrome_trace(self, path: PathName) -> None:
        _, trace = self._finished()
        write_atomically(Path(path), to_chrome_trace(trace))

    def __str__(self) -> str:
        if self._result is None:
            return "A profile that has not ended."
        lines = []
        for name, stage in self.record["stages"].items():
            total = stage["seconds"]
            phases = (f"{phase} {time / total:.1%}" for phase, time in stage["phases"].items())
            kernels = (f"{row['operation']} {row['share']:.1%}" for row in stage["kernels"])
            lines.append(f"{name}: {stage['steps']:,} step(s), {total:.3f} s")
            lines.append(f"  phases: {', '.join(phases)}")
            lines.append(f"  kernels: {', '.join(kernels)}")
        lines += self.record["warnings"]
        if gap := self.record["largest_gap"]:
            lines.append(gap["text"])
        return "\n".join(lines)

    def _finished(self) -> tuple[Record, EngineTrace]:
        if self._result is None:
            raise InputError("The profile has not ended. Read it after its `with` block.")
        return self._result


@contextmanager
def profile(
    llm: LLM,
    *,
    output_json: PathName | None = None,
    chrome_trace: PathName | None = None,
    limits: Mapping[str, Any] | None = None,
    device_times: bool = True,
) -> Iterator[Profile]:
    """Time every step that `llm` takes inside the block.

    The machine's limits are measured before and after, unless `limits` has those of an earlier
    record. `device_times=False` leaves a GPU's counters to another profiler, such as Nsight.
    """
    if not isinstance(llm, LLM):
        raise InputError("profile() takes the LLM to watch, as in `with profile(llm) as result:`.")
    paths = [Path(path).resolve() for path in (output_json, chrome_trace) if path]
    if len(set(paths)) < len(paths):
        raise InputError("output_json and chrome_trace are the same file. Name a file for each.")
    for path in paths:
        check_writable(path)
    result = Profile()
    try:
        with profile_engine(llm._engine, result, limits, device_times, llm._shared.lock):
            yield result
    finally:
        if result._result and output_json:
            result.save(output_json)
        if result._result and chrome_trace:
            result.save_chrome_trace(chrome_trace)


@contextmanager
def profile_engine(
    engine: LLMEngine,
    result: Profile,
    limits: Mapping[str, Any] | None = None,
    device_times: bool = True,
    step_lock: AbstractContextManager[object] = _NO_LOCK,
) -> Iterator[None]:
    """Fills in `result` when the block ends, even if it raises."""
    if engine.factory.pools:
        raise InputError("An embedding or rerank model cannot be profiled. Use `bench serve`.")
    if limits is not None:
        for name in ("bytes_per_second", "flops_per_second"):
            check(f"limits[{name!r}]", limits.get(name), number(0, above=True))
    tracer = Tracer(engine, device_times)
    watching = ExitStack()  # A busy machine skews the limits too, so their probes are watched.
    load = watching.enter_context(machine_load.watch(os.getpid()))
    peaks = {"method": "the caller", **limits} if limits else measure_limits(engine)
    with step_lock:
        work = WorkModel.of_engine(engine)
        tracer.start()
    try:
        yield
    finally:
        with step_lock:
            tracer.stop()
        if not (isinstance(sys.exception(), KeyboardInterrupt) or engine.executor.failure):
            if not limits:  # Other processes can only lower a rate, so the higher one is kept.
                peaks = {key: max(peaks[key], rate) for key, rate in measure_limits(engine).items()}
            watching.close()
            trace = tracer.trace()
            result._result = _record(engine, trace, summarise(trace, work, peaks), peaks), trace
            result.record["warnings"] += machine_load.warnings_for(load)


def measure_limits(engine: LLMEngine) -> dict[str, Any]:
    return engine.executor.first_rank_rpc(_measure_on_rank)


def _measure_on_rank(runner: ModelRunner) -> dict[str, Any]:
    config = runner.config
    precision = config.dtype, config.arithmetic, config.quantization, config.group_size
    return RooflineProbes(config.device, config.threads, *precision).limits()


def _record(engine: LLMEngine, trace: EngineTrace, summary: Record, limits: Record) -> Record:
    config = engine.config
    num_kernels = len(trace.kernels.start)
    warnings = []
    if not trace.steps:
        warnings.append("The engine took no step while it was profiled.")
    elif not (num_kernels or config.has_workers):
        warnings.append(
            "No kernel was timed. Either --no-device-times is set, another profiler has the GPU's "
            "counters, or the steps ran on another thread than the one that started the profile."
        )
    for name, stage in summary["stages"].items():
        if any(row["operation"] == "other" and row["share"] > 0.1 for row in stage["kernels"]):
            warnings.append(f"Many {name} kernels match no operation, and are listed as other.")
    return new_record(
        "profile",
        model_id=config.model,
        backend=config.backend,
        setting=engine.describe(),
        largest_gap=largest_gap(summary),
        warnings=warnings,
        limits=limits,
        **summary,
        trace_has_all_kernels=num_kernels <= MAX_KERNELS,
        options=asdict(config),
        versions=versions(),
        hardware=hardware(None if config.device == "cpu" else engine.executor.describe()),
        ranks=trace.ranks,
    )
