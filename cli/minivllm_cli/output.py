"""Where a command's results go."""

import sys
from collections.abc import Sequence
from pathlib import Path

from minivllm.errors import InputError
from minivllm.records.record import Record, dump_record
from minivllm.utils.files import check_writable, write_atomically
from minivllm_cli.flags import VERBOSE
from minivllm_reports.document import Document

STANDARD_STREAM = Path("-")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
GATE_STATUS = {"failed": 1, "refused": 2}  # The exit status, by a record's outcome.


def check_output(path: Path, inputs: Sequence[Path | None]) -> None:
    check_writable(path)
    if path.resolve() in (source.resolve() for source in inputs if source):
        raise InputError(f"{path} is also an input. Write to another file.")


class Output:
    """A command's output files. Make it before the work, so that a wrong path wastes no run."""

    def __init__(
        self,
        json_path: Path | None,
        inputs: Sequence[Path | None] = (),
        html: Path | None = None,
        others: Sequence[Path | None] = (),
        plot: Path | None = None,
    ) -> None:
        """`others` are files that the command writes by itself."""
        self.to_stdout = json_path == STANDARD_STREAM
        self.file = None if self.to_stdout else json_path
        self._html = html
        self._plot = plot
        if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
            raise InputError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}.")
        files = [path for path in (self.file, html, plot, *others) if path]
        for index, path in enumerate(files):
            if path == STANDARD_STREAM:
                raise InputError("Only --output-json can go to standard output. Name a file.")
            check_output(path, inputs)
            if path.resolve() in (earlier.resolve() for earlier in files[:index]):
                raise InputError(f"Two outputs would be written to {path}. Name a file for each.")

    def save(self, record: Record) -> None:
        if self.to_stdout:
            sys.stdout.write(dump_record(record))
        elif self.file:
            write_atomically(self.file, dump_record(record))

    def show(self, documents: Sequence[Document]) -> None:
        """If the JSON goes to stdout, the tables go to stderr."""
        from minivllm_reports.terminal import open_console, show

        console = open_console(stderr=self.to_stdout)
        for index, document in enumerate(documents):
            if index:
                console.line(2)
            show(document, console, VERBOSE.get())

    def save_plot(self, documents: Sequence[Document]) -> None:
        if not self._plot:
            return
        if len(documents) != 1:
            raise InputError("--plot takes one record. For several, write a page: -o FILE.html.")
        if not documents[0].charts:
            raise InputError("This record has no plot. Drop --plot.")
        from minivllm_reports.plots import chart_image

        image = chart_image(documents[0].charts[0], self._plot.suffix[1:].lower())
        write_atomically(self._plot, image)

    def deliver(self, record: Record) -> None:
        """Save the record and show it."""
        from minivllm_reports.render import render
        from minivllm_reports.views import view

        try:
            self.save(record)
        finally:  # A result that cannot be saved is still shown.
            document = view(record)
            self.show([document])
        if self._html:
            write_atomically(self._html, render([document], "html"))
        self.save_plot([document])
