"""minivllm bench bisect"""

from dataclasses import asdict
from typing import Annotated

import typer

from minivllm import EngineConfig
from minivllm.errors import InputError
from minivllm.utils.files import file_digest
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
from minivllm_cli.output import Output

_STATUS = {"found": 0, "ambiguous": 1, "refused": 2}
_A = typer.Option("--a", "-a", metavar="OPTIONS", help="Options for the baseline, as in bench ab.")
_B = typer.Option("--b", "-b", metavar="OPTIONS", help="Options for each commit that is judged.")
_RESTART = typer.Option("--restart", help="Forget the steps of an interrupted search.")


def bisect(
    context: typer.Context,
    good: Annotated[str, typer.Argument(help="A commit from before the regression.")],
    bad: Annotated[str, typer.Argument(help="A commit that fails `bench ab` against it.")],
    workload: WorkloadFlags,
    engine: EngineFlags,
    a: Annotated[list[str] | None, _A] = None,
    b: Annotated[list[str] | None, _B] = None,
    max_seconds: MaxSeconds = None,
    repeats: AbRepeats = DEFAULT_RUNS,
    max_regression: MaxRegression = "5%",
    metric: GatedMetrics = None,
    goodput: Goodput = None,
    restart: Annotated[bool, _RESTART] = False,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Find the commit that brought a regression, by `bench ab`. The same command resumes."""
    from minivllm_bench.suites.ab_commits import CommitComparer
    from minivllm_bench.suites.bisect import run_bisect

    files = input_files(workload, config)
    output = Output(output_json, files)
    shared = EngineConfig.load(config, **engine)
    sides = [read_side("A", a or [], shared), read_side("B", b or [], shared)]
    if any(side.python for side in sides):
        raise InputError("bisect builds both sides itself. Drop python=.")
    comparer = CommitComparer(
        sides,
        WorkloadOptions(**workload),
        read_effort(context, repeats, max_seconds),
        parse_objectives(goodput or []),
        read_gate(max_regression, metric),
    )
    settings = [asdict(comparer), [file_digest(file) for file in files if file and file.is_file()]]
    record = run_bisect(good, bad, comparer.compare, settings, restart)
    output.deliver(record)
    raise typer.Exit(_STATUS[record["outcome"]])
