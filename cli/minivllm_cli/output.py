"""Where a command's results go."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from minivllm.files import check_writable, write_atomically
from minivllm.records import Record, dump_record

STANDARD_STREAM = Path("-")


def check_output(path: Path, inputs: Sequence[Path | None]) -> None:
    check_writable(path)
    if any(one and one.resolve() == path.resolve() for one in inputs):
        raise ValueError(f"{path} is also an input. Write to another file.")


class Output:
    """Made before the work starts, so that a path that cannot be written costs no run."""

    def __init__(self, json_path: Path | None, inputs: Sequence[Path | None] = ()) -> None:
        self.to_stdout = json_path == STANDARD_STREAM
        self.file = None if self.to_stdout else json_path
        if self.file:
            check_output(self.file, inputs)

    def save(self, record: Record) -> None:
        if self.to_stdout:
            sys.stdout.write(dump_record(record))
        elif self.file:
            write_atomically(self.file, dump_record(record))

    def deliver(self, record: Record) -> None:
        """Save the record and show it: on standard error, if the JSON has standard output."""
        from minivllm_reports.terminal import open_console, show
        from minivllm_reports.views import view

        try:
            self.save(record)
        finally:
            show(view(record), open_console(stderr=self.to_stdout))
