"""minivllm bench compare and bench ab"""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.yaml_file import read_assignments
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import Goodput, WorkloadFlags, input_files
from minivllm_cli.flags import ConfigFile, EngineFlags, OutputJson
from minivllm_cli.output import GATE_STATUS, Output

if TYPE_CHECKING:
    from minivllm_bench.harness.rounds import Side
    from minivllm_bench.stats.compare import RegressionGate

MaxRegression = Annotated[
    str, typer.Option(metavar="X%", help="Fail if the samples show a regression larger than this.")
]
GatedMetrics = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME,..",
        help="Gate on these metrics, in place of throughput and mean latencies.",
    ),
]
MaxSeconds = Annotated[
    float | None,
    typer.Option(
        min=1,
        max=1e6,
        metavar="S",
        help="Stop after this long, if the verdict is not settled sooner. "
        "If unset, 90, or as long as six runs of each side take.",
    ),
]
AbRepeats = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=10000,
        metavar="N",
        help="Make exactly this many runs of each side; with --max-seconds, at most this many.",
    ),
]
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
    gate = _gate(max_regression, metric)
    if counts := read_counts(a, b):
        _finish(compare_counts(counts[0], counts[1], gate, (str(a), str(b))), output)
    else:
        _finish(compare(read_samples(a), read_samples(b), gate), output)


def ab(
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
    repeats: AbRepeats = None,
    max_regression: MaxRegression = "5%",
    metric: GatedMetrics = None,
    goodput: Goodput = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Have two configurations or builds take turns, and say what changed and why."""
    from minivllm_bench.suites.ab import Effort, run_ab
    from minivllm_bench.suites.ab_commits import against_base

    output = Output(output_json, input_files(workload, config))
    gate = _gate(max_regression, metric)
    shared = EngineConfig.load(config, **engine)
    sides = [_side("A", a or [], shared), _side("B", b or [], shared)]
    objectives = parse_objectives(goodput or [])
    effort = Effort(repeats, max_seconds)
    options = WorkloadOptions(**workload)
    with against_base(sides, base) as built:
        record = run_ab(built, options, effort, objectives, gate)
    _finish(record, output)


def _side(name: str, arguments: list[str], shared: EngineConfig) -> Side:
    """`arguments` are the values of --a or of --b, which override the shared options."""
    from minivllm_bench.harness.rounds import Side

    options: dict[str, Any] = {}
    try:
        for argument in arguments:
            options |= read_assignments(_split_pairs(argument), EngineConfig.load)
        python = options.pop("python", None)
        config = EngineConfig.load(shared, **options)
    except ValueError as error:  # shlex raises a plain ValueError for an unclosed quote.
        raise InputError(f"--{name.lower()}: {error}") from None
    return Side(name, label=" ".join(arguments) or "defaults", config=config, python=python)


def _split_pairs(argument: str) -> list[str]:
    """Splits at spaces, and at each comma that comes before `name=`. A file's name stays whole."""
    if Path(argument).is_file():
        return [argument]
    return shlex.split(re.sub(r",(?=\s*[\w-]+=)", " ", argument))


def _gate(max_regression: str, metrics: list[str] | None) -> RegressionGate:
    from minivllm_bench.stats.compare import RegressionGate

    # The % sign is required, since a bare 0.5 could mean 50% or 0.5%.
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%|0", max_regression.strip())
    if not match:
        raise InputError(
            f"--max-regression must be a percentage such as 5%, not {max_regression!r}."
        )
    names = " ".join(metrics or []).replace(",", " ").split()
    return RegressionGate(max_regression=float(match[1] or 0) / 100, metrics=names)


def _finish(record: Record, output: Output) -> None:
    output.deliver(record)
    raise typer.Exit(GATE_STATUS.get(record["outcome"], 0))
