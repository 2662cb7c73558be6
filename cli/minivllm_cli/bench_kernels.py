"""`minivllm bench kernels`"""

from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.utils.options import check, integer, number_or_word
from minivllm_cli.bench import Repeats
from minivllm_cli.flags import MODEL_OPTIONS, ConfigFile, OutputJson, only_engine_flags
from minivllm_cli.output import Output

_KERNEL_OPTIONS = ("load_format", "arithmetic", "device", "backend", "threads", "block_size")


def kernels(
    engine: Annotated[dict[str, Any], only_engine_flags(*MODEL_OPTIONS, *_KERNEL_OPTIONS)],
    tokens: Annotated[
        str, typer.Option(metavar="N,..", help="Tokens per step at which to time the matmuls.")
    ] = "1,16,512",
    repeats: Repeats = 7,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Time each fused kernel against plain torch, at the model's shapes, on random weights."""
    output = Output(output_json)
    engine_config = EngineConfig.load(config, **engine)
    words = tokens.split(",")
    token_counts = [check("--tokens", number_or_word(word), integer(1, 16384)) for word in words]

    from minivllm_bench.suites.kernels import run_kernels

    output.deliver(run_kernels(engine_config, token_counts, repeats))
