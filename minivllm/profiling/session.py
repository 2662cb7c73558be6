"""`profile`: from a running engine to a record and a trace."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import InputError
from minivllm.llm import LLM
from minivllm.profiling import chrome_trace as chrome
from minivllm.profiling.limits import Probes
from minivllm.profiling.recorder import Recorder, Recording
from minivllm.profiling.roofline import WorkModel
from minivllm.profiling.summary import summarise
from minivllm.profiling.verdict import largest_gap
from minivllm.records.environment import hardware, versions
from minivllm.records.record import Record, dump_record, new_record
from minivllm.runtime.model_runner import ModelRunner
from minivllm.utils.files import check_writable, write_atomically
from minivllm.utils.options import check, number

PathName = str | os.PathLike[str]


class Profile:
    """What `profile` yields. It is filled in when the block ends."""

    def __init__(self) -> None:
        self._result: tuple[Record, Recording] | None = None

    @property
    def record(self) -> Record:
        """The figures, as `minivllm report` reads them."""
        return self._finished()[0]

    def save(self, path: PathName) -> None:
        write_atomically(Path(path), dump_record(self.record))

    def save_chrome_trace(self, path: PathName) -> None:
        write_atomically(Path(path), chrome.chrome_trace(self._finished()[1]))

    def __str__(self) -> str:
        if self._result is None:
            return "A profile that has not ended."
        lines = []
        for name, stage in self.record["stages"].items():
            kernels = {row["operation"]: row["seconds"] for row in stage["kernels"]}
            lines.append(f"{name}: {stage['steps']:,} step(s), {stage['seconds']:.3f} s")
            for title, parts in (("phases", stage["phases"]), ("kernels", kernels)):
                shares = (f"{key} {value / stage['seconds']:.1%}" for key, value in parts.items())
                lines.append(f"  {title}: {', '.join(shares)}")
        gap = self.record["largest_gap"]
        return "\n".join([*lines, *self.record["warnings"], *([gap["text"]] if gap else [])])

    def _finished(self) -> tuple[Record, Recording]:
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
        raise InputError("output_json and chrome_trace name one file. Name a file for each.")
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
    between_steps: AbstractContextManager[object] | None = None,
) -> Iterator[None]:
    """Fills in `result` when the block ends, also if it raises."""
    for name in () if limits is None else ("bytes_per_second", "flops_per_second"):
        check(f"limits[{name!r}]", (limits or {}).get(name), number(0, above=True))
    recorder, before = Recorder(engine, device_times), limits or measure_limits(engine)
    with between_steps or nullcontext():
        recorder.start()
    try:
        yield
    finally:
        with between_steps or nullcontext():
            recorder.stop()
        if not (isinstance(sys.exception(), KeyboardInterrupt) or engine.executor.failure):
            after = limits or measure_limits(engine)
            best = {key: max(value, before[key]) for key, value in after.items()}
            run = recorder.recording()
            record = _record(engine, run, {"method": "the caller"} | best)
            result._result = record | {"ranks": recorder.ranks}, run


def measure_limits(engine: LLMEngine) -> dict[str, Any]:
    return engine.executor.first_rank_rpc(_rank_limits)


def _rank_limits(runner: ModelRunner) -> dict[str, Any]:
    config = runner.config
    return Probes(config.device, config.threads, config.dtype, config.arithmetic).limits()


def _record(engine: LLMEngine, run: Recording, limits: dict[str, Any]) -> Record:
    config, summary = engine.config, summarise(run, WorkModel.of_engine(engine), limits)
    warnings = []
    if not run.steps:
        warnings.append("The engine took no step while it was profiled.")
    elif not (len(run.kernels.start) or config.has_workers):
        warnings.append(
            "No kernel was timed. Device times may be off, another profiler may have the GPU's "
            "counters, or torch.profiler may have missed steps that ran on another thread."
        )
    for name, stage in summary["stages"].items():
        if any(row["operation"] == "other" and row["share"] > 0.1 for row in stage["kernels"]):
            warnings.append(f"Many {name} kernels match no operation, and are listed as other.")
    return new_record(
        "profile",
        model_id=config.model,
        backend=config.backend,
        setting=engine.describe(),
        largest_gap=None if config.has_workers else largest_gap(summary),
        warnings=warnings,
        limits=limits,
        **summary,
        trace_has_all_kernels=len(run.kernels.start) <= chrome.MAX_KERNELS,
        options=asdict(config),
        versions=versions(),
        hardware=hardware(None if config.device == "cpu" else engine.executor.describe()),
    )
