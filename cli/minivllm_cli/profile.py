"""minivllm profile"""

from pathlib import Path
from typing import Annotated

import typer

from minivllm import EngineConfig
from minivllm.errors import InputError
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_cli.bench import WorkloadFlags, input_files
from minivllm_cli.flags import ConfigFile, EngineFlags, HtmlFile, OutputJson
from minivllm_cli.output import GATE_STATUS, Output

DEFAULT_LEAK_ROUNDS, DEFAULT_LEAK_LIMIT = 3, "64KiB"


def profile(
    workload: WorkloadFlags,
    engine: EngineFlags,
    chrome_trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto here.")
    ] = None,
    html: HtmlFile = None,
    snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a memory snapshot for memdiff here.")
    ] = None,
    leak_check: Annotated[
        bool, typer.Option("--leak-check", help="Repeat the workload, and report what grows.")
    ] = False,
    leak_rounds: Annotated[
        int, typer.Option(min=3, max=100, metavar="N", help="Runs that the leak check compares.")
    ] = DEFAULT_LEAK_ROUNDS,
    max_growth: Annotated[
        str, typer.Option(metavar="SIZE|X%", help="Growth past this fails the leak check.")
    ] = DEFAULT_LEAK_LIMIT,
    device_times: Annotated[
        bool, typer.Option(help="Time a GPU's kernels. Turn it off under Nsight.")
    ] = True,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Show where a workload's time and memory go, by phase and by kernel."""
    from minivllm_bench.diagnostics.profile_run import Extras, run_profile
    from minivllm_bench.memdiff.gates import Gate

    if not leak_check and (leak_rounds, max_growth) != (DEFAULT_LEAK_ROUNDS, DEFAULT_LEAK_LIMIT):
        raise InputError("--leak-rounds and --max-growth need --leak-check.")
    output = Output(output_json, input_files(workload, config), html, [chrome_trace, snapshot])
    gate = Gate.parse("--max-growth", "allocated_bytes", max_growth) if leak_check else None
    record = run_profile(
        EngineConfig.load(config, **engine),
        WorkloadOptions(**workload),
        Extras(chrome_trace, snapshot, gate, leak_rounds, device_times),
    )
    output.deliver(record)
    if record["leak_check"]:
        raise typer.Exit(GATE_STATUS.get(record["leak_check"]["outcome"], 0))
