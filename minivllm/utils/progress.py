"""Progress on standard error: a bar on a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[int, int], None]  # Takes how many are done, and of how many.

SECONDS_BETWEEN_LINES = 10.0
SECONDS_BETWEEN_FRAMES = 0.2


def silent(done: int, total: int) -> None:
    pass


@contextmanager
def progress(label: str, enabled: bool = True) -> Iterator[Report]:
    if not enabled:
        yield silent
    elif sys.stderr.isatty():
        with _bar(label) as report:
            yield report
    else:

        def line(done: int, total: int) -> None:
            print(f"{label}: {done}/{total}", file=sys.stderr, flush=True)

        yield _at_most_every(SECONDS_BETWEEN_LINES, line)


@contextmanager
def _bar(label: str) -> Iterator[Report]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        *(bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()),
    )
    # Drawn only when told to: a refreshing thread would take time from what is being measured.
    with bars.Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(label, total=None)

        def frame(done: int, total: int) -> None:
            display.update(task, completed=done, total=total, refresh=True)

        yield _at_most_every(SECONDS_BETWEEN_FRAMES, frame)


def _at_most_every(seconds: float, report: Report) -> Report:
    due = time.monotonic() + seconds

    def sometimes(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            report(done, total)
            due = time.monotonic() + seconds

    return sometimes
