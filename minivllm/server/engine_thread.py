"""Runs one engine on a thread of its own. Other threads reach it only through a queue."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompt_state import PromptUpdate
from minivllm.server.errors import ApiError
from minivllm.server.metrics import EngineMetrics
from minivllm.utils.logs import debugging, explain

T = TypeVar("T")

logger = logging.getLogger(__name__)

HISTORY_SAVE_SECONDS = 60
HEALTH_CHECK_SECONDS = 2  # An idle engine checks its workers this often.
STALLED_SECONDS = 5


@dataclass(eq=False)
class Submission:
    """The prompts of one HTTP request. Outputs wait in its queue, so no reader holds up a step."""

    generations: list[Any]  # Each is a `Generation`, or on a pooling model a `Pooling`.
    arrival: float
    outputs: asyncio.Queue[PromptUpdate] = field(default_factory=asyncio.Queue)
    last_token_times: dict[int, float] = field(default_factory=dict)  # By request id.


class EngineThread:
    def __init__(self, engine: LLMEngine, metrics: EngineMetrics) -> None:
        self.engine = engine
        self.failure: str | None = None  # Once this is set, the engine takes no more steps.
        self.metrics = metrics
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._outbox: list[tuple[Submission, PromptUpdate]] = []
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._last_iteration = time.monotonic()
        self._stopping = False

    def start(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(partial(setattr, self, "_stopping", True))
        self._thread.join(HEALTH_CHECK_SECONDS)
        if self.engine.config.has_workers:  # The thread may be waiting for a worker that hangs.
            self.engine.executor.close()
        self._thread.join()
        self.engine.close()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._last_iteration > STALLED_SECONDS

    def submit(self, submission: Submission) -> None:
        self._commands.put(partial(self._add, submission))

    def abort(self, submission: Submission) -> None:
        self._commands.put(partial(self._abort, submission))

    def fail_all(self, error: ApiError) -> None:
        self._commands.put(partial(self.engine.reset, error))

    async def call(self, function: Callable[[], T]) -> T:
        """Runs a function on the engine's thread, between two steps."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._commands.put(run)
        return await asyncio.wrap_future(future)

    def _run(self) -> None:
        last_save = time.monotonic()
        while not self._stopping:
            self._last_iteration = time.monotonic()
            try:
                self._run_commands()
                if not self.engine.core.idle:
                    self.engine.step()
                self.metrics.observe_scheduler(self.engine.core.scheduler)
            except Exception as error:
                self.failure = f"The engine has stopped. {explain(error)}"
                logger.error("%s", self.failure, exc_info=debugging())
                self.engine.reset(ApiError(503, self.failure))
            if self._outbox and not self._stopping:  # One wake-up of the event loop serves all.
                self._event_loop.call_soon_threadsafe(_deliver, self._outbox)
                self._outbox = []
            if time.monotonic() - last_save > HISTORY_SAVE_SECONDS:
                self.engine.save_history()
                last_save = time.monotonic()

    def _run_commands(self) -> None:
        """Runs those that are queued. An idle engine waits for one."""
        if self.engine.core.idle:
            try:
                command = self._commands.get(timeout=HEALTH_CHECK_SECONDS)
            except queue.Empty:
                if not self.failure:
                    self.engine.executor.check_health()
                return
            command()
        for _ in range(self._commands.qsize()):
            self._commands.get()()

    def _add(self, submission: Submission) -> None:
        for generation in submission.generations:
            self.engine.add_request(generation, partial(self._on_output, submission))
        if self.failure:
            self.engine.reset(ApiError(503, self.failure))

    def _abort(self, submission: Submission) -> None:
        for generation in submission.generations:
            self.engine.abort(generation)

    def _on_output(self, submission: Submission, output: PromptUpdate) -> None:
        if output.chunk:
            previous_time = submission.last_token_times.get(output.request.id)
            submission.last_token_times[output.request.id] = output.time
            self.metrics.observe_tokens(output, submission.arrival, previous_time)
        elif self.engine.factory.pools and not output.error:
            self.metrics.observe_pooled(output, submission.arrival)
        self._outbox.append((submission, output))


def _deliver(outputs: list[tuple[Submission, PromptUpdate]]) -> None:
    for submission, output in outputs:
        submission.outputs.put_nowait(output)
