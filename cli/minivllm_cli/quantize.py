"""minivllm quantize"""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.quantize.options import QuantizeOptions
from minivllm.utils.files import new_folder
from minivllm_cli.flags import ConfigFile, Flags, ModelName, OutputJson, all_but, with_model
from minivllm_cli.output import Output

_USED = {"model", "dtype", "device", "threads"}


def quantize(
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FOLDER", help="A new folder for the checkpoint."),
    ],
    settings: Annotated[dict[str, Any], Flags(QuantizeOptions, "Quantisation")],
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", all_but(EngineConfig, _USED))],
    model_name: ModelName = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Write a quantised checkpoint, and measure what each layer's rounding costs."""
    options = QuantizeOptions(**settings)
    given = EngineConfig.load(config, **with_model(engine, model_name))
    source = EngineConfig(**{name: getattr(given, name) for name in _USED})
    results = Output(
        output_json, [config, Path(options.calibration) if options.calibration else None]
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the draft is removed.
    with new_folder(output) as draft:
        from minivllm.quantize.pipeline import quantize

        record = quantize(source, options, draft)
    results.deliver(record | {"output": str(output)})
