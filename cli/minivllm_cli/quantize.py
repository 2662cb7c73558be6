"""minivllm quantize"""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.quantize.options import QuantizeOptions
from minivllm.utils.files import new_folder
from minivllm_cli.flags import (
    ConfigFile,
    Flags,
    ModelName,
    OutputJson,
    only_engine_flags,
    with_model,
)
from minivllm_cli.output import Output

_ENGINE_OPTIONS = {"model", "revision", "dtype", "device", "threads"}
_OUTPUT = typer.Option("--output", "-o", metavar="FOLDER", help="A new folder for the checkpoint.")


def quantize(
    output: Annotated[Path, _OUTPUT],
    settings: Annotated[dict[str, Any], Flags(QuantizeOptions, "Quantisation")],
    engine: Annotated[dict[str, Any], only_engine_flags(*_ENGINE_OPTIONS)],
    model_name: ModelName = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Write a quantised checkpoint, and measure the accuracy that each layer loses."""
    options = QuantizeOptions(**settings)
    requested = EngineConfig.load(config, **with_model(engine, model_name))
    source = EngineConfig(**{name: getattr(requested, name) for name in _ENGINE_OPTIONS})
    calibration_file = Path(options.calibration) if options.calibration else None
    results = Output(output_json, [config, calibration_file])
    # SIGTERM then raises as Ctrl-C does, so that an unfinished folder is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with new_folder(output) as folder:
        from minivllm.quantize.pipeline import quantize

        record = quantize(source, options, folder)
    results.deliver(record | {"output": str(output)})
