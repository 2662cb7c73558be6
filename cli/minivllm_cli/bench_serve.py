"""minivllm bench serve"""

import os
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.errors import InputError
from minivllm.server.options import API_KEY_VARIABLE, require_extra
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import DEFAULT_REPEATS, Goodput, Label, Repeats, WorkloadFlags, input_files
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, OutputJson
from minivllm_cli.output import Output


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
    """Load an OpenAI-compatible server. With --goodput, find the highest rate that meets it."""
    client.setdefault("api_key", os.environ.get(API_KEY_VARIABLE) or None)
    options = ClientOptions(**client)
    if options.base_url and (unused := sorted(engine.keys() - {"model", "seed"})):
        raise InputError(
            f"--{unused[0].replace('_', '-')} cannot change a server that is running. "
            "Drop it, or drop --base-url."
        )
    require_extra("aiohttp")
    from minivllm_bench.suites.serving.benchmark import run_serving
    from minivllm_bench.suites.throughput import Benchmark

    output, settings = (
        Output(output_json, input_files(workload, config)),
        EngineConfig.load(config, **engine),
    )
    objectives = parse_objectives(goodput or [])
    benchmark = Benchmark(
        settings, WorkloadOptions(**workload), repeats, objectives=objectives, label=label
    )
    search = bool(objectives) and not workload.keys() & {"request_rate", "trace_times"}
    record = run_serving(
        benchmark, options, settings.model if "model" in engine or config else None, search
    )
    output.deliver(record)
    unmet = search and record["rate_search"]["max_request_rate"] is None
    raise typer.Exit(2 if not record["completed"] else 1 if record["failed"] or unmet else 0)
