"""minivllm build"""

from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.utils.options import check, choice
from minivllm_cli.flags import MODEL_OPTIONS, ConfigFile, OutputJson, only_engine_flags
from minivllm_cli.output import Output
from minivllm_kernels.gpu.targets import TARGETS

_TARGET_HELP = f"GPUs to compile for: {', '.join(TARGETS)}. This machine's if unset."


def build(
    engine: Annotated[
        dict[str, Any], only_engine_flags(*MODEL_OPTIONS, "load_format", "block_size")
    ],
    target: Annotated[list[str] | None, typer.Option(metavar="NAME,..", help=_TARGET_HELP)] = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Compile a model's GPU kernels, even with no GPU, and list their registers and memory."""
    names = " ".join(target or []).replace(",", " ").split()
    targets = [check("--target", name, choice(*TARGETS)) for name in dict.fromkeys(names)]
    output = Output(output_json, [config])
    engine_config = EngineConfig.load(config, **engine)

    from minivllm_bench.diagnostics.build import build

    record = build(engine_config, targets)
    output.deliver(record)
    raise typer.Exit(1 if record["failed"] else 0)
