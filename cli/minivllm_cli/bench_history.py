"""minivllm bench history"""

from pathlib import Path
from typing import Annotated

import typer

from minivllm.errors import InputError
from minivllm.utils.options import check, choice
from minivllm_cli.flags import HtmlFile, OutputJson
from minivllm_cli.output import Output


def history(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILES_OR_FOLDERS",
            help="Records of bench throughput, latency, serve, ab or counts, or folders of them.",
        ),
    ],
    order: Annotated[
        str | None,
        typer.Option(metavar="commit|time", help="If unset, by commit when every run names one."),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,..", help="Follow these metrics, in place of the main ones."),
    ] = None,
    html: HtmlFile = None,
    output_json: OutputJson = None,
) -> None:
    """Find the commits at which the metrics of like runs changed."""
    from minivllm_bench.stats.history_files import find_files
    from minivllm_bench.suites.history import run_history

    output = Output(output_json, html=html)
    if order is not None:
        order = check("--order", order, choice("commit", "time"))
    names = " ".join(metric or []).replace(",", " ").split()
    record = run_history(find_files(paths), order, names)
    # An earlier history in one of the folders may be replaced, and a run may not.
    runs = [run["file"] for group in record["groups"] for run in group["runs"]]
    for file in filter(None, (output.file, html)):
        if file.exists() and any(map(file.samefile, runs)):
            raise InputError(f"{file} is also an input. Write to another file.")
    output.deliver(record)
