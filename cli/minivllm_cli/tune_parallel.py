"""`minivllm tune parallel`"""

from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.yaml_file import check_updatable, update_config
from minivllm_bench.tune.deployment import Deployment
from minivllm_cli.flags import MODEL_OPTIONS, Flags, only_engine_flags
from minivllm_cli.output import Output
from minivllm_cli.tune import TuneFiles

_DEPLOYMENT_FLAGS = Flags(Deployment, "Deployment", defaults={"device_memory": "80GB"})
_MEMORY_OPTIONS = ("sliding_window", "max_num_seqs", "gpu_memory_utilization")


def parallel(
    deployment: Annotated[dict[str, Any], _DEPLOYMENT_FLAGS],
    files: Annotated[dict[str, Any], Flags(TuneFiles, "Files", omit=("histogram", "html"))],
    engine: Annotated[dict[str, Any], only_engine_flags(*MODEL_OPTIONS, *_MEMORY_OPTIONS)],
) -> None:
    """Estimate the best tensor, pipeline and data parallel sizes for a number of devices."""
    from minivllm_bench.tune.parallel import tune_parallel

    paths = TuneFiles(**files)
    output = Output(paths.output_json, [paths.config, paths.write_config])
    if paths.write_config:
        check_updatable(paths.write_config)
    record = tune_parallel(EngineConfig.load(paths.config, **engine), Deployment(**deployment))
    output.deliver(record)
    if not record["recommended"]:
        raise typer.Exit(1)
    if paths.write_config:
        update_config(paths.write_config, record["recommended"])
