"""minivllm bench startup"""

from typing import Annotated

import typer

from minivllm import EngineConfig
from minivllm_cli.bench import DEFAULT_REPEATS, Label
from minivllm_cli.flags import ConfigFile, EngineFlags, OutputJson
from minivllm_cli.output import Output

_REPEATS = typer.Option(min=1, max=1000, metavar="N", help="Cold starts, and as many warm ones.")


def startup(
    engine: EngineFlags,
    repeats: Annotated[int, _REPEATS] = DEFAULT_REPEATS,
    label: Label = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Time `minivllm run` from process start to the first token, cold and warm, by phase."""
    from minivllm_bench.suites.startup.run import run_startup

    output = Output(output_json, [config])
    output.deliver(run_startup(EngineConfig.load(config, **engine), repeats, label))
