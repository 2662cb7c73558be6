"""`minivllm bench sweep`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.records.record import dump_record, read_json
from minivllm.utils.files import cache_folder, locked, write_atomically
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import DEFAULT_REPEATS, Goodput, Label, Repeats
from minivllm_cli.flags import ConfigFile, Flags, OutputJson, PlotFile
from minivllm_cli.output import Output


def sweep(
    workload: Annotated[dict[str, Any], Flags(WorkloadOptions, "Workload", lists=True)],
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", lists=True)],
    repeats: Repeats = DEFAULT_REPEATS,
    goodput: Goodput = None,
    label: Label = None,
    plot: PlotFile = None,
    restart: Annotated[bool, typer.Option("--restart", help="Do not resume saved runs.")] = False,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Measure every combination of comma-separated values. Run it again to resume."""
    from minivllm_bench.suites.sweep import Sweep

    names = [*workload.get("trace", ()), *workload.get("prompts", ())]
    output = Output(output_json, [config, *map(Path, filter(None, names))], plot=plot)
    benchmark = Sweep(config, engine, workload, repeats, parse_objectives(goodput or []), label)
    # Runs are saved in the output file. If that is a pipe or there is none, they go in the cache.
    if output.file and (output.file.is_file() or not output.file.exists()):
        saved = output.file
    else:
        saved = cache_folder("sweeps") / f"{benchmark.key}.json"
    with locked(saved):
        if saved.exists() and saved.stat().st_size and not restart:
            benchmark.resume(read_json(saved), saved)
        record = benchmark.run(save=lambda so_far: write_atomically(saved, dump_record(so_far)))
        output.deliver(record)
        if not record["complete"]:
            raise typer.Exit(2)
        if saved != output.file:
            saved.unlink(missing_ok=True)
    if any(point["run"]["failed"] for point in record["points"]):
        raise typer.Exit(1)
