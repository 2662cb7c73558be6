"""minivllm bench compare and bench ab"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from minivllm import EngineConfig
from minivllm.records.record import Record
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import Goodput, WorkloadFlags, input_files
from minivllm_cli.flags import ConfigFile, EngineFlags, OutputJson
from minivllm_cli.gate_flags import (
    DEFAULT_RUNS,
    AbRepeats,
    GatedMetrics,
    MaxRegression,
    MaxSeconds,
    read_effort,
    read_gate,
    read_side,
)
from minivllm_cli.output import GATE_STATUS, Output

Base = Annotated[
    str | None,
    typer.Option(metavar="REF", help="Build this git commit as A, and the working tree as B."),
]
_SIDE_HELP = "as option=value pairs or a YAML file. python=PATH runs the build installed there."


def compare(
    a: Annotated[
        Path,
        typer.Argument(help="The baseline: a bench or profile record, a vLLM result, or a folder."),
    ],
    b: Annotated[Path, typer.Argument(help="The result to judge.")],
    max_regression: MaxRegression = "5%",
    metric: GatedMetrics = None,
    output_json: OutputJson = None,
) -> None:
    """Say what changed between two results, and whether it is more than noise."""
    from minivllm_bench.stats.compare import compare
    from minivllm_bench.stats.counts import compare_counts, read_counts
    from minivllm_bench.stats.result_files import read_samples

    output = Output(output_json, inputs=[a, b])
    gate = read_gate(max_regression, metric)
    if counts := read_counts(a, b):
        _finish(compare_counts(counts[0], counts[1], gate, (str(a), str(b))), output)
    else:
        _finish(compare(read_samples(a), read_samples(b), gate), output)


def ab(
    context: typer.Context,
    workload: WorkloadFlags,
    engine: EngineFlags,
    a: Annotated[
        list[str] | None,
        typer.Option("--a", "-a", metavar="OPTIONS", help=f"The baseline, {_SIDE_HELP}"),
    ] = None,
    b: Annotated[
        list[str] | None,
        typer.Option("--b", "-b", metavar="OPTIONS", help="The side to judge, in the same form."),
    ] = None,
    base: Base = None,
    max_seconds: MaxSeconds = None,
    repeats: AbRepeats = DEFAULT_RUNS,
    max_regression: MaxRegression = "5%",
    metric: GatedMetrics = None,
    goodput: Goodput = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Have two configurations or builds take turns, and say what changed and why."""
    from minivllm_bench.suites.ab import run_ab
    from minivllm_bench.suites.ab_commits import against_base

    output = Output(output_json, input_files(workload, config))
    gate = read_gate(max_regression, metric)
    shared = EngineConfig.load(config, **engine)
    sides = [read_side("A", a or [], shared), read_side("B", b or [], shared)]
    objectives = parse_objectives(goodput or [])
    effort = read_effort(context, repeats, max_seconds)
    options = WorkloadOptions(**workload)
    with against_base(sides, base) as built:
        record = run_ab(built, options, effort, objectives, gate)
    _finish(record, output)


def _finish(record: Record, output: Output) -> None:
    output.deliver(record)
    raise typer.Exit(GATE_STATUS.get(record["outcome"], 0))
