"""minivllm bench kernels"""

from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.utils.options import check, integer
from minivllm_cli.bench import Repeats
from minivllm_cli.flags import ConfigFile, Flags, OutputJson, all_but
from minivllm_cli.output import Output

_USED = {
    "model",
    "load_format",
    "dtype",
    "quantization",
    "group_size",
    "kv_cache_dtype",
    "arithmetic",
    "device",
    "backend",
    "threads",
    "block_size",
}
_UNUSED = all_but(EngineConfig, _USED)


def kernels(
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", _UNUSED)],
    tokens: Annotated[str, typer.Option(metavar="N,..", help="Tokens in a step.")] = "1,16,512",
    repeats: Repeats = 7,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Time each fused operation against plain torch, at the model's shapes, on random weights."""
    output, options = Output(output_json), EngineConfig.load(config, **engine)
    words = [word.strip() for word in tokens.split(",")]
    counts = [
        check("--tokens", int(word) if word.isdecimal() else word, integer(1, 16384))
        for word in words
    ]

    from minivllm_bench.suites.kernels import run_kernels

    output.deliver(run_kernels(options, counts, repeats))
