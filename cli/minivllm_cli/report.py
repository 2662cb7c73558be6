"""minivllm report"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from minivllm.errors import InputError
from minivllm.records.record import Record, new_record, read_json
from minivllm.utils.files import write_atomically
from minivllm.utils.options import check, choice
from minivllm_cli.flags import OutputJson
from minivllm_cli.output import STANDARD_STREAM, Output, check_output

_FORMATS = choice("terminal", "markdown", "csv", "html", md="markdown", table="terminal")
_BY_SUFFIX = {".md": "markdown", ".csv": "csv", ".html": "html", ".htm": "html", ".txt": "terminal"}


def report(
    records: Annotated[list[Path], typer.Argument(help="Files written by --output-json.")],
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="terminal, markdown, csv or html; by the suffix of -o if unset."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the report here.")
    ] = None,
    output_json: OutputJson = None,
) -> None:
    """Show records as tables, Markdown, CSV or an HTML page with plots."""
    from minivllm_reports.render import render
    from minivllm_reports.terminal import open_console, show
    from minivllm_reports.views import view

    bundle, file = Output(output_json, records), None if output == STANDARD_STREAM else output
    if file:
        check_output(file, records)
    if format is None and file and file.suffix.lower() not in _BY_SUFFIX:
        raise InputError(
            f"The name {file} gives no format. Add --format, or end it in .md or .html."
        )
    format = check(
        "--format", format or (_BY_SUFFIX[file.suffix.lower()] if file else "terminal"), _FORMATS
    )

    loaded = [(str(path), record) for path in records for record in _unbundle(read_json(path))]
    documents = [view(record, name) for name, record in loaded]
    if file:
        write_atomically(file, render(documents, format))
    elif format == "terminal":
        console = open_console(stderr=bundle.to_stdout)
        for index, document in enumerate(documents):
            console.line(2 if index else 0)
            show(document, console)
    else:
        (sys.stderr if bundle.to_stdout else sys.stdout).write(render(documents, format))
    bundle.save(new_record("report", records=[record for _, record in loaded]))


def _unbundle(record: Record) -> list[Record]:
    return record.get("records", []) if record.get("kind") == "report" else [record]
