"""Writes a trace in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from typing import Any

from minivllm.profiling.intervals import OPERATIONS, PHASES
from minivllm.profiling.tracer import EngineTrace

MAX_KERNELS = 300_000  # About 70 MB. Later steps keep their phases, requests and counters.

Track = dict[str, int]  # A row of the viewer, which the format calls a thread of a process.


def to_chrome_trace(trace: EngineTrace) -> str:
    writer = _EventWriter(trace.start)
    steps_track = writer.track("Engine", "steps")
    _write_steps(writer, trace, steps_track)
    _write_kernels(writer, trace, steps_track)
    _write_requests(writer, trace)
    for rank, timeline in enumerate(trace.rank_timelines):
        track = writer.track("Ranks", f"rank {rank}")
        for name, start, end in timeline:
            writer.slice(track, "rank", name, trace.start + start, trace.start + end)
    return json.dumps({"traceEvents": writer.events}, separators=(",", ":"))


class _EventWriter:
    def __init__(self, origin: float) -> None:
        self.events: list[dict[str, Any]] = []
        self._origin = origin
        self._pids: dict[str, int] = {}
        self._num_tracks = 0

    def track(self, process: str, name: str) -> Track:
        self._num_tracks += 1  # Perfetto wants thread ids that are unique across processes.
        if process not in self._pids:
            self._pids[process] = self._num_tracks  # As on Linux, the id of its first thread.
            self._add("M", "process_name", pid=self._pids[process], args={"name": process})
        track = {"pid": self._pids[process], "tid": self._num_tracks}
        self._add("M", "thread_name", **track, args={"name": name})
        return track

    def slice(
        self, track: Track, category: str, name: str, start: float, end: float, **fields: Any
    ) -> None:
        timestamp = self._micros(start)
        duration = self._micros(end) - timestamp
        self._add("X", name, cat=category, ts=timestamp, dur=duration, **track, **fields)

    def counter(self, track: Track, name: str, time: float, values: dict[str, float]) -> None:
        self._add("C", name, pid=track["pid"], ts=self._micros(time), args=values)

    def _add(self, kind: str, name: str, **fields: Any) -> None:
        self.events.append({"ph": kind, "name": name, **fields})

    def _micros(self, time: float) -> float:
        # Eighths are exact in binary, so rounding cannot push a slice past its parent's end.
        return round(8e6 * (time - self._origin)) / 8


def _write_steps(writer: _EventWriter, trace: EngineTrace, track: Track) -> None:
    _, ends = trace.step_windows()
    for index, step in enumerate(trace.steps):
        args = {"step": index, "tokens": step.load.tokens, "requests": step.batch_size}
        writer.slice(track, "step", f"{step.load.phase} step", step.start, ends[index], args=args)
        writer.counter(track, "KV held", step.start, {"%": 100 * step.kv_usage})
        writer.counter(track, "Batch size", step.start, {"requests": step.batch_size})
        writer.counter(track, "Waiting", step.start, {"requests": step.num_waiting})
    for label, start, end in zip(*trace.phases, strict=True):
        writer.slice(track, "phase", PHASES[label], start, end)


def _write_kernels(writer: _EventWriter, trace: EngineTrace, steps_track: Track) -> None:
    kernels = trace.kernels
    cutoff = min([trace.end, *kernels.launched[MAX_KERNELS : MAX_KERNELS + 1]])
    for label, start, end in zip(*trace.operations, strict=True):
        if start < cutoff:
            writer.slice(steps_track, "operation", OPERATIONS[label], start, end)
    track = writer.track("Engine", "kernels")
    end = trace.start
    for index in range((kernels.launched < cutoff).sum()):
        # A GPU may start a kernel before the last one ends, but a track's slices cannot overlap.
        start = max(kernels.start[index], end)
        end = max(kernels.end[index], start)
        args = {"operation": OPERATIONS[trace.attribution.operation[index]]}
        writer.slice(track, "kernel", kernels.names[kernels.name[index]], start, end, args=args)


def _write_requests(writer: _EventWriter, trace: EngineTrace) -> None:
    for request in trace.requests:
        track = writer.track("Requests", f"request {request.id}")
        args = {"input_len": request.input_len, "output_len": request.output_len}
        ended = request.ended or trace.end
        scheduled = request.scheduled or ended
        first_token = request.first_token or ended
        for name, start, end in (
            ("queued", request.added, scheduled),
            ("prefill", scheduled, first_token),
            ("decode", first_token, ended),
        ):
            if end > start:
                writer.slice(track, "request", name, start, end, args=args)
