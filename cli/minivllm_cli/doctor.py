"""minivllm doctor"""

import typer

from minivllm import EngineConfig
from minivllm_cli.flags import ConfigFile, EngineFlags, OutputJson
from minivllm_cli.output import Output


def doctor(engine: EngineFlags, config: ConfigFile = None, output_json: OutputJson = None) -> None:
    """Check this machine and this install, and with --model whether the model fits."""
    from minivllm_bench.diagnostics.doctor.examination import examine

    output, options = Output(output_json, [config]), EngineConfig.load(config, **engine)
    record = examine(options, with_model="model" in engine or config is not None)
    output.deliver(record)
    raise typer.Exit(0 if record["healthy"] else 1)
