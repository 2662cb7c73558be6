"""minivllm report"""

import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

from minivllm.errors import InputError
from minivllm.records.record import new_record
from minivllm.utils.files import write_atomically
from minivllm.utils.options import check, choice
from minivllm_cli.flags import OutputJson, PlotFile
from minivllm_cli.output import STANDARD_STREAM, Output, check_output

# These are made from the records' own figures, and the others from their views.
_FOR_CI = {
    "junit": "minivllm_reports.junit:junit",
    "github-action-benchmark": "minivllm_reports.action_benchmark:action_benchmark",
}
_FORMATS = choice(
    "terminal", "markdown", "csv", "html", *_FOR_CI, md="markdown", table="terminal", xml="junit"
)
_BY_SUFFIX = {
    ".md": "markdown",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
    ".txt": "terminal",
    ".xml": "junit",
}


def report(
    records: Annotated[list[Path], typer.Argument(help="Files written by --output-json.")],
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="terminal, markdown, csv, html, junit or github-action-benchmark. "
            "If unset, -o's suffix decides.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the report here.")
    ] = None,
    plot: PlotFile = None,
    output_json: OutputJson = None,
) -> None:
    """Show records as tables, Markdown, CSV, an HTML page with plots, or files for CI."""
    from minivllm.records.reader import read_records
    from minivllm_reports.render import render
    from minivllm_reports.views import view

    json_output = Output(output_json, inputs=records, plot=plot)
    file = None if output == STANDARD_STREAM else output
    if file:
        check_output(file, inputs=records)
    format = check("--format", format or _format_of(file), _FORMATS)

    def text() -> str:
        if format in _FOR_CI:
            return resolve_name(_FOR_CI[format])(loaded)
        return render(documents, format)

    loaded = [(str(path), record) for path in records for record in read_records(path)]
    documents = [view(record, name) for name, record in loaded]
    json_output.save_plot(documents)
    if file:
        write_atomically(file, text())
    elif format == "terminal":
        json_output.show(documents)
    else:
        stream = sys.stderr if json_output.to_stdout else sys.stdout
        stream.write(text())
    json_output.save(new_record("report", records=[record for _, record in loaded]))


def _format_of(file: Path | None) -> str:
    if file is None:
        return "terminal"
    if file.suffix.lower() not in _BY_SUFFIX:
        raise InputError(
            f"The name {file} gives no format. Add --format, or end it in .md, .html or .xml."
        )
    return _BY_SUFFIX[file.suffix.lower()]
