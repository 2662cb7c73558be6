"""minivllm build"""

from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.utils.options import check, choice
from minivllm_cli.flags import ConfigFile, Flags, OutputJson, all_but
from minivllm_cli.output import Output
from minivllm_kernels.gpu.targets import TARGETS

_USED = {
    "model",
    "load_format",
    "dtype",
    "quantization",
    "group_size",
    "kv_cache_dtype",
    "block_size",
}


def build(
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", all_but(EngineConfig, _USED))],
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,..", help=f"{', '.join(TARGETS)}; this machine's GPU if unset."),
    ] = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Compile a model's GPU kernels, with or without a GPU, and list what each one uses."""
    names = dict.fromkeys(",".join(target or []).replace(",", " ").split())
    targets = [check("--target", name, choice(*TARGETS)) for name in names]
    output, options = Output(output_json, [config]), EngineConfig.load(config, **engine)

    from minivllm_bench.diagnostics.build import build

    record = build(options, targets)
    output.deliver(record)
    raise typer.Exit(1 if record["failed"] else 0)
