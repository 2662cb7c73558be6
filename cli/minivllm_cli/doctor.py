"""minivllm doctor"""

import typer

from minivllm import EngineConfig
from minivllm_cli.flags import ConfigFile, EngineFlags, OutputJson
from minivllm_cli.output import Output


def doctor(engine: EngineFlags, config: ConfigFile = None, output_json: OutputJson = None) -> None:
    """Check this machine and this install. With --model, also check that it fits in memory."""
    from minivllm_bench.diagnostics.doctor.checks import run_checks

    output = Output(output_json, [config])
    with_model = "model" in engine or config is not None
    record = run_checks(EngineConfig.load(config, **engine), with_model)
    output.deliver(record)
    raise typer.Exit(0 if record["healthy"] else 1)
