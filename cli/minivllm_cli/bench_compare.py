"""minivllm bench compare and bench ab"""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.config_reader import read_assignments
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import Goodput, Repeats, WorkloadFlags, input_files
from minivllm_cli.flags import ConfigFile, EngineFlags, OutputJson
from minivllm_cli.output import GATE_STATUS, Output

if TYPE_CHECKING:
    from minivllm_bench.stats.compare import Gate
    from minivllm_bench.suites.ab import Side

MaxRegression = Annotated[
    str, typer.Option(metavar="X%", help="Fail if the samples show a regression larger than this.")
]
GatedMetrics = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME,..", help="Gate on these, in place of throughput and mean latencies."
    ),
]
_SIDE_HELP = "as option=value pairs or a YAML file. python=PATH runs the build installed there."


def compare(
    a: Annotated[
        Path, typer.Argument(help="The baseline: a result of ours or vLLM's, or a folder of them.")
    ],
    b: Annotated[Path, typer.Argument(help="The result to judge.")],
    max_regression: MaxRegression = "5%",
    metric: GatedMetrics = None,
    output_json: OutputJson = None,
) -> None:
    """Say what changed between two results, and whether it is more than noise."""
    from minivllm_bench.stats import compare, samples

    output, gate = Output(output_json, inputs=[a, b]), _gate(max_regression, metric)
    _finish(compare.compare(samples.read_samples(a), samples.read_samples(b), gate), output)


def ab(
    workload: WorkloadFlags,
    engine: EngineFlags,
    a: Annotated[
        list[str] | None,
        typer.Option("--a", "-a", metavar="OPTIONS", help=f"The baseline, {_SIDE_HELP}"),
    ] = None,
    b: Annotated[
        list[str] | None,
        typer.Option("--b", "-b", metavar="OPTIONS", help="The side to judge, likewise."),
    ] = None,
    repeats: Repeats = 6,
    max_regression: MaxRegression = "5%",
    metric: GatedMetrics = None,
    goodput: Goodput = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Run two configurations or builds in turns, and compare them pair by pair."""
    from minivllm_bench.suites.ab import run_ab

    output, gate = Output(output_json, input_files(workload, config)), _gate(max_regression, metric)
    shared = EngineConfig.load(config, **engine)
    sides = [_side("A", a or [], shared), _side("B", b or [], shared)]
    _finish(
        run_ab(sides, WorkloadOptions(**workload), repeats, parse_objectives(goodput or []), gate),
        output,
    )


def _side(name: str, texts: list[str], shared: EngineConfig) -> Side:
    from minivllm_bench.suites.ab import Side

    options: dict[str, Any] = {}
    try:
        for text in texts:
            words = (
                [text]
                if Path(text).is_file()
                else shlex.split(re.sub(r",(?=\s*[\w-]+=)", " ", text))
            )
            options |= read_assignments(words, EngineConfig.load)
        python = options.pop("python", None)
        return Side(
            name, " ".join(texts) or "defaults", EngineConfig.load(shared, **options), python
        )
    except ValueError as error:
        raise InputError(f"--{name.lower()}: {error}") from None


def _gate(max_regression: str, metrics: list[str] | None) -> Gate:
    from minivllm_bench.stats.compare import Gate

    # A bare 0.5 could be a half or half a per cent.
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%|0", max_regression.strip())
    if not match:
        raise InputError(
            f"--max-regression must be a percentage such as 5%, not {max_regression!r}."
        )
    return Gate(float(match[1] or 0) / 100, ",".join(metrics or []).replace(",", " ").split())


def _finish(record: Record, output: Output) -> None:
    output.deliver(record)
    raise typer.Exit(GATE_STATUS.get(record["outcome"], 0))
