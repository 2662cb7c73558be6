"""minivllm memdiff"""

from pathlib import Path
from typing import Annotated

import typer

from minivllm.utils.options import check, choice
from minivllm.utils.progress import progress
from minivllm_cli.flags import HtmlFile, OutputJson
from minivllm_cli.output import GATE_STATUS, Output


def memdiff(
    snapshots: Annotated[
        list[Path],
        typer.Argument(help="Two or more memory snapshots, oldest first, or a folder of them."),
    ],
    max_growth: Annotated[
        str | None,
        typer.Option(metavar="SIZE|X%", help="Fail if allocated memory grows by more than this."),
    ] = None,
    max_peak_growth: Annotated[
        str | None,
        typer.Option(metavar="SIZE|X%", help="Fail if the peak grows by more than this."),
    ] = None,
    max_rss_growth: Annotated[
        str | None,
        typer.Option(metavar="SIZE|X%", help="Fail if resident memory grows by more than this."),
    ] = None,
    group_by: Annotated[
        str, typer.Option(metavar="NAME", help="Group by line, function, file or stack.")
    ] = "line",
    own_code: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Treat paths that contain this as your own code."),
    ] = None,
    device: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Compare one device, not their sum.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Allocation sites to show.")] = 10,
    html: HtmlFile = None,
    output_json: OutputJson = None,
) -> None:
    """Compare PyTorch memory snapshots, and find the code whose memory grew."""
    from minivllm_bench.memdiff.diff import DiffOptions, compare_snapshots
    from minivllm_bench.memdiff.gates import GrowthGate
    from minivllm_bench.memdiff.reader import read_snapshots
    from minivllm_bench.memdiff.series import snapshot_files
    from minivllm_bench.memdiff.sites import GROUPINGS

    snapshots = snapshot_files(snapshots)
    limits = [
        ("--max-growth", "allocated_bytes", max_growth),
        ("--max-peak-growth", "peak_bytes", max_peak_growth),
        ("--max-rss-growth", "resident_bytes", max_rss_growth),
    ]
    gates = [
        GrowthGate.parse(flag, metric, limit) for flag, metric, limit in limits if limit is not None
    ]
    grouping = check("--group-by", group_by, choice(*GROUPINGS))
    output = Output(output_json, snapshots, html)
    with progress(f"Reading {len(snapshots):,} snapshots", unit="bytes") as report:
        loaded = read_snapshots(snapshots, report)
    options = DiffOptions(grouping, own_code=own_code or [], device=device, gates=gates, top=top)
    record = compare_snapshots(loaded, options)
    output.deliver(record)
    raise typer.Exit(GATE_STATUS.get(record["outcome"], 0))
