"""Lets several callers, on any threads, share one engine's steps."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from minivllm.core.engine import EngineCore
from minivllm.core.request import Request
from minivllm.core.step import Event
from minivllm.errors import GenerationError

Item = TypeVar("Item")


class SharedEngine:
    """Whoever is waiting takes the next step, and delivers its events to all."""

    def __init__(self, engine: EngineCore) -> None:
        self.engine = engine
        self.lock = threading.RLock()
        self.listeners: dict[int, Call[Any]] = {}  # By request id.

    def step(self) -> None:
        """The caller holds the lock."""
        try:
            events = self.engine.step()
            with self.engine.observer.phase("detokenise"):
                for event in events:
                    # A stream may have been collected during the step.
                    if call := self.listeners.get(event.request_id):
                        call.deliver(event)
        except BaseException as error:
            self._start_afresh(error)
            raise

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around any other change to the engine."""
        with self.lock:
            try:
                yield
            except BaseException as error:
                self._start_afresh(error)
                raise

    def _start_afresh(self, error: BaseException) -> None:
        """Ctrl-C can strike between any two lines, so none of the engine's state is trusted."""
        self.fail_all(f"A step that this request shared ended in {error!r}.")

    def fail_all(self, message: str) -> None:
        self.engine.reset()
        for call in set(self.listeners.values()):
            call.fail(message)
        self.listeners.clear()


class Call(Generic[Item]):
    """One caller's requests, and the results that wait for it. Leaving it aborts what is left."""

    def __init__(self, shared: SharedEngine) -> None:
        self._shared = shared
        self._queue: deque[Item | GenerationError] = deque()
        self._watched: dict[int, tuple[Request, Callable[[Event], Item | None]]] = {}

    def __enter__(self) -> Call[Item]:
        return self

    def __exit__(self, *_: object) -> None:
        with self._shared.changing():
            for request, _handle in list(self._watched.values()):
                self.drop(request)

    def watch(self, request: Request, handle: Callable[[Event], Item | None]) -> None:
        """`handle` makes a result, or nothing, of each of the request's events."""
        self._watched[request.id] = request, handle
        self._shared.listeners[request.id] = self

    def drop(self, request: Request) -> None:
        del self._watched[request.id]
        self._shared.listeners.pop(request.id, None)
        self._shared.engine.abort(request)

    def next(self) -> Item:
        while not self._queue:
            with self._shared.lock:
                if not self._queue:
                    self._shared.step()
        item = self._queue.popleft()
        if isinstance(item, GenerationError):
            raise item
        return item

    def deliver(self, event: Event) -> None:
        if event.error:
            self.fail(event.error)
        elif (item := self._watched[event.request_id][1](event)) is not None:
            self._queue.append(item)

    def fail(self, message: str) -> None:
        self._queue.append(GenerationError(message))
