"""A recording in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from minivllm.profiling.recorder import Recording
from minivllm.profiling.spans import OPERATIONS, PHASES
from minivllm.profiling.summary import step_windows

MAX_KERNELS = 300_000  # About 70 MB. Later steps keep their phases, lanes and counters.

_ENGINE, _REQUESTS, _RANKS = 1, 2, 3
_STEPS, _KERNELS = 1, 2

Entry = dict[str, Any]


def chrome_trace(run: Recording) -> str:
    trace = _Trace(run)
    entries = [*trace.names(), *trace.steps(), *trace.kernels(), *trace.lanes(), *trace.ranks()]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": entries}, separators=(",", ":"))


class _Trace:
    def __init__(self, run: Recording) -> None:
        self._run = run

    def _micros(self, time: float) -> float:
        # Eighths are exact in binary, so rounding cannot push a slice past its parent's end.
        return round(8e6 * (time - self._run.start)) / 8

    def _slice(self, name: str, kind: str, start: float, end: float, **more: Any) -> Entry:
        ts, stop = self._micros(start), self._micros(end)
        entry = {"ph": "X", "name": name, "cat": kind, "ts": ts, "dur": stop - ts}
        return entry | {"pid": _ENGINE, "tid": _STEPS} | more

    def names(self) -> Iterator[Entry]:
        for pid, name in ((_ENGINE, "Engine"), (_REQUESTS, "Requests")):
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        threads = [(_ENGINE, _STEPS, "steps"), (_ENGINE, _KERNELS, "kernels")]
        threads += [
            (_REQUESTS, _lane_number(one.id), f"request {one.id}") for one in self._run.lanes
        ]
        for pid, tid, name in threads:
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}

    def steps(self) -> Iterator[Entry]:
        run = self._run
        for index, (step, start, end) in enumerate(zip(run.steps, *step_windows(run), strict=True)):
            facts = {"step": index, "tokens": step.load.tokens, "requests": step.batch_size}
            yield self._slice(f"{step.load.phase} step", "step", start, end, args=facts)
            counters = {
                "KV use": {"%": 100 * step.kv_usage},
                "Batch size": {"requests": step.batch_size},
                "Waiting": {"requests": step.waiting},
            }
            for name, value in counters.items():
                at = self._micros(start)
                yield {"ph": "C", "name": name, "pid": _ENGINE, "ts": at, "args": value}
        for label, start, end in zip(*run.phases, strict=True):
            yield self._slice(PHASES[label], "phase", start, end)

    def kernels(self) -> Iterator[Entry]:
        run, kernels = self._run, self._run.kernels
        last = min([run.end, *kernels.launched[MAX_KERNELS : MAX_KERNELS + 1]])
        for label, start, end in zip(*run.operations, strict=True):
            if start < last:
                yield self._slice(OPERATIONS[label], "operation", start, end)
        reached = run.start
        for index in range(int((kernels.launched < last).sum())):
            # A GPU may start a kernel as the last one drains, and a lane's slices cannot overlap.
            start = max(kernels.start[index], reached)
            reached = max(kernels.end[index], start)
            operation = OPERATIONS[run.attribution.operation[index]]
            name = kernels.names[kernels.name[index]]
            yield self._slice(
                name, "kernel", start, reached, tid=_KERNELS, args={"operation": operation}
            )

    def lanes(self) -> Iterator[Entry]:
        for lane in self._run.lanes:
            end = lane.ended or self._run.end
            times = [lane.added, lane.scheduled or end, lane.first_token or end, end]
            facts = {"input_len": lane.input_len, "output_len": lane.output_len}
            place = {"pid": _REQUESTS, "tid": _lane_number(lane.id), "args": facts}
            for name, (start, stop) in zip(
                ("queued", "prefill", "decode"), pairwise(times), strict=True
            ):
                if stop > start:
                    yield self._slice(name, "request", start, stop, **place)

    def ranks(self) -> Iterator[Entry]:
        """A gap between steps is a bubble, and so is a hand-over's wait."""
        run = self._run
        first = _lane_number(max((lane.id for lane in run.lanes), default=0) + 1)
        if run.rank_timelines:
            yield {"ph": "M", "name": "process_name", "pid": _RANKS, "args": {"name": "Ranks"}}
        for rank, timeline in enumerate(run.rank_timelines):
            place = {"pid": _RANKS, "tid": first + rank}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"rank {rank}"}}
            for name, start, end in timeline:
                yield self._slice(name, "rank", run.start + start, run.start + end, **place)


def _lane_number(request_id: int) -> int:
    return request_id + _KERNELS + 1  # Perfetto wants thread ids unique across processes.
