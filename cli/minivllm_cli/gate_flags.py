"""The flags of the commands that compare two sides."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.yaml_file import read_assignments
from minivllm.errors import InputError
from minivllm.utils.units import parse_percent

if TYPE_CHECKING:
    from minivllm_bench.harness.rounds import Side
    from minivllm_bench.stats.compare import RegressionGate
    from minivllm_bench.suites.ab import Effort

DEFAULT_RUNS = 6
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
    int,
    typer.Option(
        min=1,
        max=10000,
        metavar="N",
        help="If given, make exactly this many runs of each side, or with --max-seconds at most. "
        "Otherwise runs go on past it until the verdict is settled.",
    ),
]


def read_effort(context: typer.Context, repeats: int, max_seconds: float | None) -> Effort:
    """The default number of runs is only the least that are made."""
    from minivllm_bench.suites.ab import Effort

    source = context.get_parameter_source("repeats")
    is_default = source is None or source.name == "DEFAULT"
    return Effort(None if is_default else repeats, max_seconds)


def read_side(name: str, arguments: list[str], shared: EngineConfig) -> Side:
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


def read_gate(max_regression: str, metrics: list[str] | None) -> RegressionGate:
    from minivllm_bench.stats.compare import RegressionGate

    names = " ".join(metrics or []).replace(",", " ").split()
    return RegressionGate(
        max_regression=parse_percent("--max-regression", max_regression), metrics=names
    )
