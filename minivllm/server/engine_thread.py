"""One engine on a thread of its own. Only that thread touches it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from minivllm.core.step import Event
from minivllm.engine.generation import OutputBuilder
from minivllm.engine.llm_engine import Assembly
from minivllm.outputs import StreamChunk
from minivllm.server.errors import ApiError
from minivllm.server.metrics import Metrics
from minivllm.utils.logs import debugging, explain

T = TypeVar("T")

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 60
SECONDS_BETWEEN_CHECKS = 2  # Of an idle engine's workers.
STALLED_SECONDS = 5


@dataclass(eq=False)
class Job:
    """The sequences of one HTTP request. Results wait here, so a slow reader holds up nothing."""

    builders: list[OutputBuilder]
    arrival: float
    replica: int
    results: asyncio.Queue[StreamChunk | ApiError] = field(default_factory=asyncio.Queue)


@dataclass
class _Sequence:
    job: Job
    builder: OutputBuilder
    last_token: float | None = None


class EngineLoop:
    def __init__(self, parts: Assembly, metrics: Metrics) -> None:
        self.parts, self._engine, self._metrics = parts, parts.engine, metrics
        self.failure: str | None = None  # Once it is set, the engine takes no more steps.
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._open: dict[int, _Sequence] = {}
        self._outbox: list[tuple[Job, StreamChunk | ApiError]] = []
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._last_turn = time.monotonic()

    def start(self) -> None:
        self._events = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._orders.put(None)
        self._thread.join(SECONDS_BETWEEN_CHECKS)
        if self.parts.group:  # The thread may be waiting for one that hangs.
            self.parts.group.close()
        self._thread.join()
        self.parts.close()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._last_turn > STALLED_SECONDS

    def submit(self, job: Job) -> None:
        self._orders.put(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._drop, job))

    def fail_all(self, error: ApiError) -> None:
        self._orders.put(partial(self._fail_all, error))

    async def call(self, function: Callable[[], T]) -> T:
        """Runs it between two steps."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._orders.put(run)
        return await asyncio.wrap_future(future)

    def _run(self) -> None:
        going, save_due = True, time.monotonic() + SECONDS_BETWEEN_SAVES
        while going:
            self._last_turn = time.monotonic()
            try:
                going = self._take_orders()
                if self._busy:
                    self._step()
                self._metrics.observe_engine(self.parts)
            except Exception as error:
                self.failure = f"The engine has stopped. {explain(error)}"
                logger.error("%s", self.failure, exc_info=debugging())
                self._fail_all(ApiError(503, self.failure))
            if self._outbox and going:
                self._events.call_soon_threadsafe(_deliver, self._outbox)
                self._outbox = []
            if time.monotonic() > save_due:
                self.parts.save_history()
                save_due = time.monotonic() + SECONDS_BETWEEN_SAVES

    @property
    def _busy(self) -> bool:
        return not (self.failure or self._engine.idle)

    def _take_orders(self) -> bool:
        """Waits for one if there is nothing else to do. False if it is time to stop."""
        for _ in range(max(self._orders.qsize(), not self._busy)):
            try:
                order = self._orders.get(timeout=SECONDS_BETWEEN_CHECKS)
            except queue.Empty:
                order = self.parts.group.check if self.parts.group and not self.failure else int
            if order is None:
                return False
            order()
        return True

    def _add(self, job: Job) -> None:
        if self.failure:
            self._outbox.append((job, ApiError(503, self.failure)))
            return
        self._open |= {builder.request.id: _Sequence(job, builder) for builder in job.builders}
        for builder in job.builders:
            if builder.request.id == builder.request.root_id:
                self._engine.add(builder.request)

    def _drop(self, job: Job) -> None:
        for builder in job.builders:
            if self._open.pop(builder.request.id, None) and not self.failure:
                self._engine.abort(builder.request)

    def _fail(self, job: Job, error: ApiError) -> None:
        self._drop(job)
        self._outbox.append((job, error))

    def _fail_all(self, error: ApiError) -> None:
        for job in {sequence.job for sequence in self._open.values()}:
            self._fail(job, error)

    def _step(self) -> None:
        events = self._engine.step()
        with self._engine.observer.phase("detokenise"):
            for event in events:
                if sequence := self._open.get(event.request_id):
                    self._take(sequence, event)

    def _take(self, sequence: _Sequence, event: Event) -> None:
        job, request = sequence.job, sequence.builder.request
        if event.error:
            return self._fail(job, ApiError(500, event.error))
        if request.guide and (problem := request.guide.error):
            return self._fail(
                job, ApiError(400, f"The schema cannot be followed: {problem}.", "response_format")
            )
        chunk = sequence.builder.add(event)
        if chunk.token_ids:
            self._metrics.observe_tokens(
                request, chunk, event.time, job.arrival, sequence.last_token
            )
            sequence.last_token = event.time
            self._outbox.append((job, chunk))
        if chunk.finish_reason:
            del self._open[request.id]
            self.parts.end(request)


def _deliver(results: list[tuple[Job, StreamChunk | ApiError]]) -> None:
    for job, result in results:
        job.results.put_nowait(result)
