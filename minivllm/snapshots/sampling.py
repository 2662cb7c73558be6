"""Keeps a training loop fast, by leaving `CallHistory` out of a part of it."""

import random
import sys
import threading
import time
import weakref
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack as open_modes
from torch.overrides import _pop_mode, _push_mode

from minivllm.snapshots.calls import CallHistory

CALL_SECONDS = 1e-5  # About what following one call costs.
MAX_SHARE = 0.04  # Of a loop's time.
FREE_SECONDS = 0.03  # What may be spent before any step is left out.


class Sampler:
    """Leaves out torch's own optimizers, and whole steps where these are very short."""

    def __init__(self, history: CallHistory) -> None:
        self._history = history
        self._stepped = weakref.WeakSet[torch.optim.Optimizer]()
        self._paused: set[int] = set()  # The ids of threads.
        self._credit = FREE_SECONDS
        self._skip_until = 0.0
        self._counted_at = time.monotonic(), time.process_time()
        self._random = random.Random(0)  # The program's own sequence stays as it is.

    @property
    def is_paused(self) -> bool:
        return threading.main_thread().ident in self._paused

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """An optimizer makes most of a small model's calls, and keeps only its first step's."""
        if threading.get_ident() in self._paused:
            return
        has_closure = any(args[1:]) or any(kwargs.values())
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        if is_torchs and not has_closure and optimizer in self._stepped:
            self._pause()
        self._stepped.add(optimizer)

    def after_step(self) -> None:
        if time.monotonic() < self._skip_until and threading.get_ident() in self._paused:
            self._history.num_skipped += 1
            return
        now = time.monotonic(), time.process_time()
        # A wait for a busy core earns nothing, and neither do more threads.
        earned = min(now[0] - self._counted_at[0], now[1] - self._counted_at[1]) * MAX_SHARE
        spent = self._history.num_calls * CALL_SECONDS
        self._counted_at = now
        self._history.end_step()
        self._credit = max(-FREE_SECONDS, min(FREE_SECONDS, self._credit + earned - spent))
        # Compiled code would be compiled again for a change of modes.
        is_compiled = "torch._inductor.compile_fx" in sys.modules
        if self._credit < 0 and not is_compiled and self._pause():
            # Chance keeps the sample out of step with what the program does every N steps.
            self._skip_until = now[0] - self._credit / MAX_SHARE * self._random.uniform(1, 2)
            self._history.num_skipped += 1
        else:
            self.resume()

    def resume(self) -> None:
        """Ours must be the outermost mode, or the program would close it in place of its own."""
        if threading.get_ident() in self._paused and not open_modes():
            _push_mode(self._history)
            self._paused.discard(threading.get_ident())

    def _pause(self) -> bool:
        modes = open_modes()
        if modes == [self._history]:
            _pop_mode()
        if modes in ([], [self._history]):
            self._paused.add(threading.get_ident())
        return threading.get_ident() in self._paused
