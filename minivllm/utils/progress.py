"""Progress on standard error: a bar on a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from minivllm.utils.logs import one_line

ProgressCallback = Callable[[int, int], None]  # Takes the number done, and the total.

SECONDS_BETWEEN_LINES = 10.0
SECONDS_BETWEEN_FRAMES = 0.2


def silent(done: int, total: int) -> None:
    pass


@contextmanager
def progress(label: str, enabled: bool = True) -> Iterator[ProgressCallback]:
    label = one_line(label)

    def print_line(done: int, total: int) -> None:
        print(f"{label}: {done}/{total}", file=sys.stderr, flush=True)

    if not enabled:
        yield silent
    elif sys.stderr.isatty():
        yield from _bar(label)
    else:
        yield _throttle(print_line, SECONDS_BETWEEN_LINES)


def _bar(label: str) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # A refresh thread would take time from what is being measured.
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(label, total=None)

        def draw(done: int, total: int) -> None:
            display.update(task, completed=done, total=total, refresh=True)

        yield _throttle(draw, SECONDS_BETWEEN_FRAMES)


def _throttle(report: ProgressCallback, interval: float) -> ProgressCallback:
    due = time.monotonic() + interval

    def throttled(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            report(done, total)
            due = time.monotonic() + interval

    return throttled
