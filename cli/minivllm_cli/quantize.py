"""minivllm quantize"""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.files import new_folder
from minivllm.quantize.options import QuantizeOptions
from minivllm_cli.flags import Flags, ModelName, OutputJson, all_but, with_model
from minivllm_cli.output import Output

_UNUSED = all_but(EngineConfig, {"model", "dtype", "device", "threads"})


def quantize(
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FOLDER", help="A new folder for the checkpoint."),
    ],
    settings: Annotated[dict[str, Any], Flags(QuantizeOptions, "Quantisation")],
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", _UNUSED)],
    model_name: ModelName = None,
    output_json: OutputJson = None,
) -> None:
    """Write a quantised checkpoint, and measure what each layer's rounding costs."""
    options, config = QuantizeOptions(**settings), EngineConfig(**with_model(engine, model_name))
    results = Output(output_json, [Path(options.calibration)] if options.calibration else [])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the draft is removed.
    with new_folder(output) as draft:
        from minivllm.quantize.pipeline import quantize

        record = quantize(config, options, draft)
    results.deliver(record | {"output": str(output)})
