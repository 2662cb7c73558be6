"""minivllm verify"""

from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from minivllm_cli.flags import (
    ConfigFile,
    EngineFlags,
    Flags,
    HtmlFile,
    ModelName,
    OutputJson,
    with_model,
)
from minivllm_cli.output import GATE_STATUS, Output


def verify(
    settings: Annotated[dict[str, Any], Flags(VerifyOptions, "Check")],
    engine: EngineFlags,
    model_name: ModelName = None,
    html: HtmlFile = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Compare a model's outputs with transformers', and name the first operation that diverges."""
    options = VerifyOptions(**settings)
    engine_config = EngineConfig.load(config, **with_model(engine, model_name))
    output = Output(output_json, [config, Path(options.text) if options.text else None], html)

    from minivllm_bench.diagnostics.verify.comparison import verify

    record = verify(engine_config, options)
    output.deliver(record)
    raise typer.Exit(GATE_STATUS.get(record["outcome"], 0))
