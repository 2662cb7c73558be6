"""minivllm tune parallel"""

from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.yaml_file import check_updatable, update_config
from minivllm_bench.tune.deployment import Deployment
from minivllm_cli.flags import ConfigFile, Flags, OutputJson, all_but
from minivllm_cli.output import Output
from minivllm_cli.tune import WriteConfig

_USED = {"model", "dtype", "quantization", "group_size", "kv_cache_dtype", "sliding_window"}
_USED |= {"max_num_seqs", "gpu_memory_utilization"}


def parallel(
    deployment: Annotated[
        dict[str, Any], Flags(Deployment, "Deployment", defaults={"device_memory": "80GB"})
    ],
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", all_but(EngineConfig, _USED))],
    write_config: WriteConfig = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Rank the tensor, pipeline and data sizes for some devices, by estimate."""
    from minivllm_bench.tune.parallel import tune_parallel

    output = Output(output_json, [config, write_config])
    if write_config:
        check_updatable(write_config)
    record = tune_parallel(EngineConfig.load(config, **engine), Deployment(**deployment))
    output.deliver(record)
    if not record["recommended"]:
        raise typer.Exit(1)
    if write_config:
        update_config(write_config, record["recommended"])
