"""Lets several callers, on any threads, share one engine's steps."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompt_state import PromptState, PromptUpdate
from minivllm.errors import GenerationError, InputError

CLOSED = "This LLM has been closed. Make a new one."


class SharedEngine:
    """Whoever lacks an output takes the next step, which advances every caller's requests."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self.lock = threading.RLock()
        self._is_changing = False
        self._pending_aborts: deque[PromptState] = deque()

    @property
    def engine(self) -> LLMEngine:
        if self._engine.closed:
            raise InputError(CLOSED)
        return self._engine

    def run(self, states: Sequence[PromptState]) -> Generator[PromptUpdate, None, None]:
        """Yields the outputs of these requests. Closing the generator aborts what is left."""
        outputs: deque[PromptUpdate] = deque()
        try:
            with self.lock:  # `close` either comes first, or fails these requests.
                engine = self.engine
                with self._locked_change():
                    for state in states:
                        engine.add_request(state, outputs.append)
            num_unfinished = len(states)
            while num_unfinished:
                while not outputs:
                    with self._locked_change():
                        if not outputs:  # Another thread may have stepped while this one waited.
                            engine.step()
                output = outputs.popleft()
                if output.error:
                    raise output.error
                if output.finished:
                    num_unfinished -= 1
                yield output
        finally:
            with self._locked_change():
                self._pending_aborts += states  # Aborting a finished request does nothing.
                self._engine.save_history()

    def close(self) -> None:
        with self.lock:
            if not self._engine.closed:
                self._engine.reset(GenerationError(CLOSED))
                self._engine.close()

    @contextmanager
    def _locked_change(self) -> Iterator[None]:
        """Locks the engine for one change, then applies aborts. A failed change resets it.

        The garbage collector may close a dropped stream in the middle of a step on this thread.
        Its aborts then wait for that step's end.
        """
        with self.lock:
            if self._is_changing:
                yield
                return
            try:
                self._is_changing = True
                yield
                while self._pending_aborts:
                    self._engine.abort(self._pending_aborts.popleft())
            except BaseException as error:
                # Ctrl-C can strike between any two lines, so no state of the engine is trusted.
                message = f"A step that this request shared ended in {error!r}."
                self._engine.reset(GenerationError(message))
                raise
            finally:
                self._is_changing = False
