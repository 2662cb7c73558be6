"""minivllm bench sweep"""

from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.errors import InputError
from minivllm.records.record import dump_record, read_json
from minivllm.utils.files import cache_folder, check_writable, write_atomically
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import DEFAULT_REPEATS, Goodput, Label, Repeats
from minivllm_cli.flags import ConfigFile, Flags, OutputJson
from minivllm_cli.output import Output

_PICTURES = (".png", ".svg", ".pdf")


def sweep(
    workload: Annotated[dict[str, Any], Flags(WorkloadOptions, "Workload", lists=True)],
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", lists=True)],
    repeats: Repeats = DEFAULT_REPEATS,
    goodput: Goodput = None,
    label: Label = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the plot as .png, .svg or .pdf.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard saved runs.")] = False,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Measure every combination of comma-separated values. Run it again to resume."""
    from minivllm_bench.suites.sweep import Sweep

    output = Output(output_json)
    if plot:
        check_writable(plot)
        if plot.suffix.lower() not in _PICTURES:
            raise InputError(f"--plot must end in one of {', '.join(_PICTURES)}.")
    plan = Sweep(config, engine, workload, repeats, parse_objectives(goodput or []), label)
    keeps = output.file is not None and (output.file.is_file() or not output.file.exists())
    state = output.file if output.file and keeps else cache_folder("sweeps") / f"{plan.key}.json"
    if state.exists() and state.stat().st_size and not restart:
        plan.resume(read_json(state), str(state))

    record = plan.run(lambda partial: write_atomically(state, dump_record(partial)))
    output.deliver(record)
    if plot:
        from minivllm_reports.plots import picture
        from minivllm_reports.views import view

        write_atomically(plot, picture(view(record).charts[0], plot.suffix[1:].lower()))
    if not record["complete"]:
        raise typer.Exit(2)
    if not keeps:
        state.unlink(missing_ok=True)
    raise typer.Exit(1 if any(point["run"]["failed"] for point in record["points"]) else 0)
