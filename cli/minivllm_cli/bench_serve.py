"""`minivllm bench serve`"""

import logging
import os
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.engine_config import read_config_file
from minivllm.config.server_options import API_KEY_VARIABLE
from minivllm.errors import InputError
from minivllm.server.options import require_extra
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import DEFAULT_REPEATS, Goodput, Label, Repeats, WorkloadFlags, input_files
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, OutputJson
from minivllm_cli.output import Output

logger = logging.getLogger("minivllm.bench")

_CLIENT_ENGINE_OPTIONS = {"model", "revision", "seed"}  # These also shape the requests.


def serve(
    client: Annotated[dict[str, Any], Flags(ClientOptions, "Client")],
    workload: WorkloadFlags,
    engine: EngineFlags,
    repeats: Repeats = DEFAULT_REPEATS,
    goodput: Goodput = None,
    label: Label = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Benchmark an OpenAI-compatible server. With --goodput, find the highest rate that passes."""
    api_key = os.environ.get(API_KEY_VARIABLE) or os.environ.get("OPENAI_API_KEY")
    client.setdefault("api_key", api_key or None)
    client_options = ClientOptions(**client)
    startup_options = engine.keys() - _CLIENT_ENGINE_OPTIONS
    if client_options.base_url and startup_options:
        flag = "--" + min(startup_options).replace("_", "-")
        raise InputError(f"{flag} cannot change a running server. Drop it, or drop --base-url.")
    require_extra("aiohttp")
    from minivllm_bench.suites.serving.benchmark import run_serving
    from minivllm_bench.suites.throughput import Benchmark

    output = Output(output_json, input_files(workload, config))
    benchmark = Benchmark(
        EngineConfig.load(config, **engine),
        WorkloadOptions(**workload),
        repeats,
        objectives=parse_objectives(goodput or []),
        label=label,
    )
    stored = read_config_file(config)[0] if config else {}
    if client_options.base_url and (unused := stored.keys() - _CLIENT_ENGINE_OPTIONS):
        names = ", ".join(sorted(unused))
        logger.warning("Ignored %s in %s, which cannot change a running server.", names, config)
    checkpoint = benchmark.config.model if "model" in engine | stored else None
    has_arrival_times = "request_rate" in workload or "trace_times" in workload
    search_rate = bool(benchmark.objectives) and not has_arrival_times
    record = run_serving(benchmark, client_options, checkpoint, search_rate)
    output.deliver(record)
    if not record["completed"]:
        raise typer.Exit(2)
    if record["failed"] or (search_rate and record["rate_search"]["max_request_rate"] is None):
        raise typer.Exit(1)
