"""Progress on standard error: a bar on a terminal, and now and then a line in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from minivllm.utils.logs import one_line
from minivllm.utils.units import format_size

ProgressCallback = Callable[[int, int], None]  # Takes the number done, and the total.

SECONDS_BETWEEN_LINES = 10.0
SECONDS_BETWEEN_FRAMES = 0.2


def silent(done: int, total: int) -> None:
    pass


@contextmanager
def progress(label: str, enabled: bool = True, unit: str = "") -> Iterator[ProgressCallback]:
    """`unit` names what is counted, such as "tokens". "bytes" are shown as sizes."""
    label = one_line(label)

    def print_line(done: int, total: int, status: str) -> None:
        print(f"{label}: {status}", file=sys.stderr, flush=True)

    if not enabled:
        yield silent
    elif sys.stderr.isatty():
        yield from _bar(label, unit)
    else:
        yield _throttle(print_line, SECONDS_BETWEEN_LINES, unit)


def _bar(label: str, unit: str) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,  # A refresh thread would take time from what is being measured.
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(label, total=None, status="")

        def draw(done: int, total: int, status: str) -> None:
            display.update(task, completed=done, total=total, status=status, refresh=True)

        yield _throttle(draw, SECONDS_BETWEEN_FRAMES, unit)


def _throttle(
    show: Callable[[int, int, str], None], interval: float, unit: str
) -> ProgressCallback:
    start = time.monotonic()
    due = start + interval
    last_done = 0

    def throttled(done: int, total: int) -> None:
        nonlocal due, start, last_done
        now = time.monotonic()
        if done < last_done:  # The count began again, as it does for each trial of a peer.
            start = now
        last_done = done
        if now >= due:
            show(done, total, _status(done, total, unit, now - start))
            due = time.monotonic() + interval

    return throttled


def _status(done: int, total: int, unit: str, seconds: float) -> str:
    """The time left assumes that the rest goes at the mean pace so far."""
    if unit == "bytes":
        amount = f"{format_size(done)} of {format_size(total)}"
    elif unit == "%":
        amount = f"{done}%"
    else:
        amount = f"{done:,.0f}/{total:,.0f} {unit}".rstrip()
    if not (0 < done < total and seconds):
        return amount
    left = total - done if unit == "s" else seconds * (total - done) / done
    return f"{amount}, about {_duration(math.ceil(left))} left"


def _duration(seconds: int) -> str:
    if seconds < 100:
        return f"{seconds} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
