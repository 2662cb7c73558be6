"""Runs inside a recorded program, and decides when to take its snapshots."""

import _thread
import atexit
import gc
import math
import mmap
import operator
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from minivllm.snapshots.last_calls import last_calls
from minivllm.snapshots.launch import RecordOptions
from minivllm.snapshots.program import ProgramHistory
from minivllm.snapshots.recorder import DEFAULT_MAX_EVENTS, MemoryRecorder
from minivllm.snapshots.schema import METADATA_KEY
from minivllm.snapshots.series import Series
from minivllm.snapshots.stacks import OUR_FOLDER, Stacks

WARM_STEP = 2  # By now the optimizer has its state, so later growth is no start-up.
FIRST_SECONDS = 1.0  # With no schedule given, the wait starts here and doubles.
MAX_SECONDS = 600.0
MAX_SHARE = 0.03  # Of the time that such snapshots may take.
POLL_SECONDS = 0.05
PATIENCE_SECONDS = 0.5  # How long a snapshot waits for a better moment, or for a better thread.
IMPORT_SECONDS = 30.0  # How long it waits for an import, in which a program may do all its work.
RESERVE_BYTES = 64 << 20
# Its handler runs our code on the main thread. It is only simulated, so it cuts no system call.
NUDGE = signal.SIGURG

_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|not enough memory|bad_alloc")
_REQUEST = re.compile(r"tried to allocate (\d+) bytes")


class Session:
    def __init__(self, options: RecordOptions) -> None:
        self._options = options
        self._series = Series(Path(options.folder), options.max_files, options.max_bytes)
        self._history = ProgramHistory(
            options, self._on_step, self._on_error, self._hold_last_calls
        )
        self._recorder = MemoryRecorder(
            self._history,
            {
                "python_heap": options.python_heap,
                "native_frames": options.exact,
                "max_events": DEFAULT_MAX_EVENTS,
                "arrays": True,
                "native": options.native,
            },
            is_outside=True,
        )
        self._recording = ExitStack()
        self._lock = threading.Lock()  # Held during a snapshot.
        self._is_on = False
        self._began = time.monotonic()
        self._wait = math.inf if options.every_steps else FIRST_SECONDS
        self._due = self._began + (options.every or self._wait)
        self._steps = 0
        self._stepped_at = -math.inf
        self._step_seconds = 0.0
        self._num_late_polls = 0
        self._ran_out_at = -math.inf
        self._last_calls: list[FrameType] = []
        self._start_snapshot = b""
        # Address space that is given back when it runs out, so that a snapshot can be taken.
        self._reserve = mmap.mmap(-1, RESERVE_BYTES, flags=mmap.MAP_PRIVATE)

    def start(self) -> None:
        _thread.start_new_thread(self._watch, ())  # The program's list of threads stays its own.
        self._recording.enter_context(self._recorder._recording())
        self._start_snapshot = self._take("start")
        self._is_on = True
        signal.signal(self._options.signal, self._on_signal)
        signal.signal(NUDGE, self._on_nudge)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_terminate)
        report_thread_error = threading.excepthook

        def on_thread_error(arguments: Any) -> None:
            self._on_error(arguments.exc_value)
            report_thread_error(arguments)

        threading.excepthook = on_thread_error
        os.register_at_fork(after_in_child=self._on_fork)
        atexit.register(self._on_exit)

    def _watch(self) -> None:
        """Snapshots are best taken between steps, and next best by the main thread."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the program's.
        main = threading.main_thread().ident or 0
        while True:
            time.sleep(POLL_SECONDS)
            if not self._is_on or self._lock.locked():
                continue
            with suppress(MemoryError):
                self._hold_last_calls(_current_frame(main))
                self._poll(is_importing=_is_importing(_current_frame(main)))

    def _poll(self, is_importing: bool) -> None:
        now = time.monotonic()
        is_loading = is_importing and now < self._began + IMPORT_SECONDS
        if is_loading and not self._options.every:
            self._due = max(self._due, now + FIRST_SECONDS)
        late = self._lateness()
        if is_importing and late < IMPORT_SECONDS:  # torch may be half imported.
            return
        is_loop_over = self._history.is_paused and now > self._stepped_at + POLL_SECONDS
        self._num_late_polls = self._num_late_polls + 1 if late > 0 else 0
        if self._num_late_polls * POLL_SECONDS > PATIENCE_SECONDS:
            self._save("time")
        elif (late > 0 or is_loop_over) and signal.getsignal(NUDGE) == self._on_nudge:
            _thread.interrupt_main(NUDGE)

    def _lateness(self) -> float:
        next_step = self._stepped_at + 2 * self._step_seconds + PATIENCE_SECONDS
        return time.monotonic() - max(self._due, next_step)

    def _hold_last_calls(self, frame: FrameType | None) -> None:
        calls = last_calls(frame)
        if calls != self._last_calls[: len(calls)]:
            self._last_calls = calls

    def _on_nudge(self, number: int, frame: FrameType | None) -> None:
        if not _must_not_interrupt(frame) and not self._lock.locked():
            self._history.follow_thread()
            if self._lateness() > 0:
                self._save("time")

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._lock.locked() or _must_not_interrupt(frame):
            _thread.start_new_thread(self._save, ("signal", None, True))
        else:
            self._save("signal")

    def _on_step(self) -> None:
        now = time.monotonic()
        self._step_seconds = now - self._stepped_at if self._steps else 0.0
        self._stepped_at = now
        self._steps += 1
        every = self._options.every_steps
        is_warm = not every and self._steps == WARM_STEP
        is_due = now >= self._due and self._steps >= WARM_STEP
        if is_warm or is_due or (every and self._steps % every == 0):
            self._hold_last_calls(sys._getframe())
            while is_warm and not self._options.every and self._has_only_timed_files():
                self._series.remove(0)  # They show the program loading.
            self._save(f"step-{self._steps}")
            self._stepped_at = time.monotonic()

    def _has_only_timed_files(self) -> bool:
        names = [file.path.stem for file in self._series.files]
        return self._is_on and bool(names) and all(name.endswith("time") for name in names)

    def _on_error(self, error: BaseException | None) -> None:
        # A search for the largest batch runs out again and again.
        if _is_out_of_memory(error) and time.monotonic() > self._ran_out_at + FIRST_SECONDS:
            self._reserve.close()
            self._save("out-of-memory", error)
            self._ran_out_at = time.monotonic()

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.

        def finish() -> None:
            self._save("terminated", wait=True)
            self._finish()
            os.kill(os.getpid(), number)

        if self._lock.locked() or _must_not_interrupt(frame):
            _thread.start_new_thread(finish, ())
        else:
            finish()

    def _on_fork(self) -> None:
        self._is_on = False
        self._lock = threading.Lock()
        self._history.stop()
        if signal.getsignal(signal.SIGTERM) == self._on_terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_exit(self) -> None:
        """Python calls this after the program's threads end, and before it clears any global."""
        if not self._is_on:
            return
        error = getattr(sys, "last_value", None)
        # An uncaught exception keeps the variables of each frame that it left.
        if frames := [
            frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))
        ]:
            self._last_calls = frames
        if _is_out_of_memory(error):
            self._reserve.close()
            self._save("out-of-memory", error, wait=True)
        else:
            self._save("exit", wait=True)
        self._finish()
        self._last_calls = []
        with suppress(Exception):
            self._recording.close()

    def _finish(self) -> None:
        if self._is_on and self._series.files:
            count, folder = len(self._series.files), self._series.folder
            _say(f"Wrote {count} snapshots. Compare them with: minivllm memdiff {folder}")
        if self._is_on and self._options.every_steps and not self._steps:
            _say("No torch optimizer took a step, so --every-steps did nothing. Use --every.")
        self._is_on = False

    def _save(self, label: str, error: BaseException | None = None, wait: bool = False) -> None:
        """Nothing that goes wrong here may stop the program."""
        if not self._is_on or not self._lock.acquire(blocking=wait):
            return
        began = time.monotonic()
        try:
            is_last = label in ("exit", "terminated", "out-of-memory")
            if is_last and not self._series.files:  # One snapshot alone compares with nothing.
                self._series.add("start", self._start_snapshot)
            path = self._series.add(label, self._take(label, error))
            if label in ("signal", "out-of-memory"):
                _say(f"Wrote {path}")
        except Exception as failure:
            _say(f"The {label} snapshot is lost: {str(failure) or type(failure).__name__}")
        finally:
            self._recorder._ended_frames = []
            if label in ("exit", "terminated"):
                self._due = math.inf
            elif label.startswith(("time", "step")):
                self._schedule(cost=time.monotonic() - began)
            self._lock.release()

    def _schedule(self, cost: float) -> None:
        now = time.monotonic()
        if not self._options.every:
            self._due = now + max(self._wait, cost / MAX_SHARE)
            self._wait = max(self._wait, min(2 * self._wait, MAX_SECONDS))
        elif now >= self._due:  # The program gets at least half of the time.
            self._due = max(now - cost + self._options.every, now + cost)

    def _take(self, label: str, error: BaseException | None = None) -> bytes:
        seconds = time.monotonic() - self._began
        self._recorder._ended_frames = self._last_calls
        snapshot = self._recorder.take()
        metadata = snapshot[METADATA_KEY]
        metadata |= {"trigger": label.split("-")[0] if label.startswith("step") else label}
        metadata |= {"seconds": seconds, "step": self._steps}
        metadata["has_trace"] = self._history.has_trace or not snapshot["segments"]
        metadata["unfollowed_steps"] = self._history.num_skipped
        if error and self._history.device_type == "cpu":  # CUDA's allocator writes its own event.
            snapshot["device_traces"][0].append(_out_of_memory_event(error))
        return pickle.dumps(snapshot, protocol=4)


def _is_out_of_memory(error: BaseException | None) -> bool:
    is_torchs = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return bool(is_torchs) or isinstance(error, MemoryError)


def _out_of_memory_event(error: BaseException) -> dict[str, Any]:
    places = list(traceback.walk_tb(error.__traceback__))[::-1]
    if places and places[-1][0].f_back:
        places += traceback.walk_stack(places[-1][0].f_back)
    calls = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in places)
    request = _REQUEST.search(str(error))
    size = int(request[1]) if request else getattr(error, "_total_size", 0)  # NumPy's has it.
    event = {"action": "oom", "size": size, "stream": 0, "device_free": 0}
    return event | {"time_us": time.time_ns() // 1000, "frames": Stacks()[calls]}


def _current_frame(thread: int) -> FrameType | None:
    """Python 3.11 deadlocks if it collects garbage in this call. No thread runs within `map`."""
    restore = gc.enable if gc.isenabled() else gc.disable
    calls: list[Any] = [gc.disable, sys._current_frames, restore]
    results: list[Any] = list(map(operator.call, calls))
    return results[1].get(thread)


def _files(frame: FrameType | None) -> Iterator[str]:
    while frame:
        yield frame.f_code.co_filename
        frame = frame.f_back


def _is_importing(frame: FrameType | None) -> bool:
    return any(file.startswith("<frozen importlib") for file in _files(frame))


def _must_not_interrupt(frame: FrameType | None) -> bool:
    """A signal's handler can run while the exact trace is half updated, or in torch.compile.

    That would compile the snapshot's code too, and fails if a mode is entered while it works.
    """
    return any(file == OUR_FOLDER + "cpu.py" or "/_dynamo/" in file for file in _files(frame))


def _say(message: str) -> None:
    with suppress(OSError):  # The program may have replaced or closed sys.stderr.
        os.write(2, os.fsencode(f"minivllm record: {message}\n"))
