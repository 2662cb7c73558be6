"""A round starts some engines afresh, and has them take turns at one workload."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.utils import host, machine_load
from minivllm_bench.harness import session
from minivllm_bench.harness.session import PreparedWorkload, Repeat
from minivllm_bench.harness.worker_process import WorkerProcess

# A turn is one step, or enough steps that a tiny model does not run only from cold caches.
MIN_TURN_SECONDS = 0.004
MAX_RUNS_A_ROUND = 40
END_OF_RUN = (sys.maxsize, 0)


@dataclass(frozen=True)
class Side:
    name: str  # Such as A or B.
    label: str
    config: EngineConfig
    python: str | None = None  # The interpreter of an environment that holds another build.


@dataclass(frozen=True)
class RoundLength:
    """A round ends at whichever comes first. Times are on `time.monotonic`."""

    seconds: float  # No run begins after this long, and none that would pass the deadline.
    deadline: float  # A run that passes this is dropped, unless it is the very first.
    max_runs: int = MAX_RUNS_A_ROUND


@dataclass
class Contest:
    """The engines' runs so far. A round is a call of `measure` inside `with start():`."""

    sides: Sequence[Side]
    on_progress: Callable[[], None] = lambda: None
    infos: list[dict[str, Any]] = field(default_factory=list)  # What each engine first reported.
    runs: list[list[Repeat]] = field(default_factory=list)  # By side. They are paired by index.
    num_rounds: int = 0
    fit_together: bool = True
    start_seconds: float = 0.0  # How long the last round took to start.
    run_seconds: float = 0.0  # How long one run of every side takes.
    _engines: list[WorkerProcess] = field(default_factory=list)

    @property
    def num_runs(self) -> int:
        return len(self.runs[0]) if self.runs else 0

    @contextmanager
    def start(self) -> Iterator[None]:
        began = time.monotonic()
        with ExitStack() as stack:
            if not self.infos:
                self._start_first(stack)
            elif self.fit_together:
                self._engines = self._start_all(stack)
            self.start_seconds = time.monotonic() - began
            self.on_progress()
            yield

    def _start_first(self, stack: ExitStack) -> None:
        """Starts the engines one by one, to learn whether they fit in memory together."""
        self.runs = [[] for _ in self.sides]
        self._engines = [stack.enter_context(self._start_engine(self.sides[0]))]
        with suppress(InputError):  # If memory was not the cause, the error comes again below.
            for side in self.sides[1:]:
                if _has_room_for_another(self._engines[-1]):
                    self._engines.append(stack.enter_context(self._start_engine(side)))
        if len(self._engines) == len(self.sides):
            self.infos = [engine.info for engine in self._engines]
            return
        stack.close()
        self.fit_together = False
        for side in self.sides:
            with self._start_engine(side) as engine:
                self.infos.append(engine.info)

    def _start_all(self, stack: ExitStack) -> list[WorkerProcess]:
        """On a GPU an engine sizes its pool by the free memory, so there they start one by one."""
        on_cpu = all(info["options"]["device"] == "cpu" for info in self.infos)
        if not on_cpu or any(side.config.has_workers for side in self.sides):
            return [stack.enter_context(self._start_engine(side)) for side in self.sides]
        pool = stack.enter_context(ThreadPoolExecutor(len(self.sides)))
        engines = [
            stack.enter_context(WorkerProcess(side.name, session.OWN_ENGINE, side.python))
            for side in self.sides
        ]
        list(pool.map(session.load, engines, [side.config for side in self.sides]))
        return engines

    def _start_engine(self, side: Side) -> AbstractContextManager[WorkerProcess]:
        num_loaded = len(self.sides) if self.fit_together else 1
        config = session.share_gpu_memory(side.config, num_loaded)
        return session.start_engine(config, side.name, side.python)

    def why_not_by_step(self, prepared: PreparedWorkload) -> str | None:
        if not self.fit_together:
            return "the engines do not fit in memory together"
        if any(job.has_waits for job in prepared.jobs):
            return "requests arrive at set times"
        for side, info in zip(self.sides, self.infos, strict=True):
            if "take_turn" not in info.get("calls", ()):
                return f"{side.name} is an older build, which cannot pause between steps"
            if side.config.has_workers or side.config.kv_store:
                return f"{side.name} has workers or a KV store, which go on between its steps"
        return None

    def measure(self, prepared: PreparedWorkload, length: RoundLength) -> bool:
        """Adds the runs of one round. Returns whether any ended before the deadline."""
        began = time.monotonic()
        with machine_load.watch(os.getpid()) as load:
            if self.fit_together:
                runs = self._measure_together(prepared, length)
            else:
                runs = self._measure_apart(prepared, length)
        for earlier, new in zip(self.runs, runs, strict=True):
            for index, repeat in enumerate(new):
                earlier.append(
                    repeat | {"start": self.num_rounds, "machine": {} if index else load}
                )
        if runs[0]:
            self.num_rounds += 1
            self.run_seconds = (time.monotonic() - began) / len(runs[0])
        return bool(runs[0])

    def _measure_together(
        self, prepared: PreparedWorkload, length: RoundLength
    ) -> list[list[Repeat]]:
        by_step = not self.why_not_by_step(prepared)
        for engine in self._engines:
            self._warm_up(engine, prepared)
        runs: dict[WorkerProcess, list[Repeat]] = {engine: [] for engine in self._engines}
        with self._traced(runs):
            for index in _run_numbers(length):
                # The engine that goes first changes every run, so that the order favours none.
                first = (self.num_runs + index) % len(self._engines)
                order = self._engines[first:] + self._engines[:first]
                if by_step:
                    deadline = length.deadline if self.num_runs or index else math.inf
                    repeats = take_turns(order, prepared, deadline, self.on_progress)
                else:
                    repeats = [self._run(engine, prepared) for engine in order]
                for engine, repeat in zip(order, repeats, strict=False):
                    runs[engine].append(repeat)
        return list(runs.values())

    def _measure_apart(self, prepared: PreparedWorkload, length: RoundLength) -> list[list[Repeat]]:
        """One engine is loaded at a time. The first sets the number of runs."""
        runs: list[list[Repeat]] = [[] for _ in self.sides]
        order = range(len(self.sides))
        numbers: Iterator[int] = _run_numbers(replace(length, seconds=length.seconds / len(runs)))
        for index in reversed(order) if self.num_rounds % 2 else order:
            with self._start_engine(self.sides[index]) as engine:
                self._warm_up(engine, prepared)
                with self._traced({engine: runs[index]}):
                    runs[index] += [self._run(engine, prepared) for _ in numbers]
            numbers = iter(range(len(runs[index])))
        return runs

    def _run(self, engine: WorkerProcess, prepared: PreparedWorkload) -> Repeat:
        return session.run_once(engine, prepared, lambda done, total: self.on_progress())

    def _warm_up(self, engine: WorkerProcess, prepared: PreparedWorkload) -> None:
        """Every start pays for this. Where nothing is compiled, two short requests are enough."""
        options = engine.info["options"]
        compiles = options["device"] != "cpu" or options.get("compile")
        jobs = prepared.warmup_jobs if compiles else prepared.brief_jobs
        self._run(engine, replace(prepared, jobs=jobs))

    @contextmanager
    def _traced(self, runs: dict[WorkerProcess, list[Repeat]]) -> Iterator[None]:
        """Gives each run its breakdown. Timers cost a little, so all sides have them or none."""
        can_trace = all("start_trace" in info.get("calls", ()) for info in self.infos)
        if not can_trace or any(side.config.has_workers for side in self.sides):
            yield
            return
        for engine in runs:
            engine.call("start_trace")
        yield
        for engine, repeats in runs.items():
            for repeat, breakdown in zip(repeats, engine.call("stop_trace"), strict=False):
                repeat["breakdown"] = breakdown


def take_turns(
    engines: Sequence[WorkerProcess],
    prepared: PreparedWorkload,
    deadline: float,
    on_turn: Callable[[], None],
) -> list[Repeat]:
    """One run of each. The first takes a step, and the others catch up with it, in turn.

    An engine's clock stands still while it waits. Past the deadline, there are no results.
    """
    for engine in engines:
        engine.call(
            "begin_run", jobs=prepared.jobs_as_json, max_concurrency=prepared.max_concurrency
        )
    leader, *followers = engines
    results: dict[WorkerProcess, dict[str, Any]] = {}
    position = (0, 0)
    while leader not in results:
        on_turn()
        if time.monotonic() > deadline:
            return []
        next_step = (position[0], position[1] + 1)
        turn = leader.call("take_turn", seconds=MIN_TURN_SECONDS, until=next_step)
        position = turn["position"]
        if turn["result"]:
            results[leader] = turn["result"]
            position = END_OF_RUN
        for engine in followers:
            if engine not in results:
                turn = engine.call("take_turn", seconds=0, until=position)
                results |= {engine: turn["result"]} if turn["result"] else {}
    for result in results.values():  # Threads spin between turns, which would count as work.
        result["counters"].pop("cores_used", None)
        result["counters"].pop("busiest_process_cores", None)
    return [session.as_repeat(results[engine], prepared) for engine in engines]


def _run_numbers(length: RoundLength) -> Iterator[int]:
    began = time.monotonic()
    for index in range(length.max_runs):
        yield index
        now = time.monotonic()
        seconds_a_run = (now - began) / (index + 1)
        if now - began >= length.seconds or now + seconds_a_run > length.deadline:
            return


def _has_room_for_another(engine: WorkerProcess) -> bool:
    """Whether one more engine like this would fit. A GPU's memory is refused at the start."""
    return psutil.Process(engine.pid).memory_info().rss < host.available_memory()
