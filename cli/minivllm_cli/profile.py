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

DEFAULT_LEAK_ROUNDS = 3
DEFAULT_MAX_GROWTH = "64KiB"

_CHROME_TRACE = typer.Option(metavar="FILE", help="Write a timeline that ui.perfetto.dev opens.")
_SNAPSHOT = typer.Option(metavar="FILE", help="Write a memory snapshot for `minivllm memdiff`.")
_NATIVE = typer.Option("--native", help="Make --snapshot see inside operations and C libraries.")
_LEAK_CHECK = typer.Option("--leak-check", help="Repeat the workload, and fail if memory grows.")
_LEAK_ROUNDS = typer.Option(min=3, max=100, metavar="N", help="Runs that --leak-check compares.")
_MAX_GROWTH = typer.Option(metavar="SIZE|X%", help="The growth in memory that --leak-check allows.")
_DEVICE_TIMES = typer.Option(help="Time GPU kernels with torch.profiler. Turn it off under Nsight.")


def profile(
    workload: WorkloadFlags,
    engine: EngineFlags,
    chrome_trace: Annotated[Path | None, _CHROME_TRACE] = None,
    html: HtmlFile = None,
    snapshot: Annotated[Path | None, _SNAPSHOT] = None,
    native: Annotated[bool, _NATIVE] = False,
    leak_check: Annotated[bool, _LEAK_CHECK] = False,
    leak_rounds: Annotated[int, _LEAK_ROUNDS] = DEFAULT_LEAK_ROUNDS,
    max_growth: Annotated[str, _MAX_GROWTH] = DEFAULT_MAX_GROWTH,
    device_times: Annotated[bool, _DEVICE_TIMES] = True,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Show where a workload's time and memory go, by phase and by kernel."""
    from minivllm_bench.diagnostics.profile_run import ProfileOptions, run_profile
    from minivllm_bench.memdiff.gates import GrowthGate

    if not leak_check and (leak_rounds, max_growth) != (DEFAULT_LEAK_ROUNDS, DEFAULT_MAX_GROWTH):
        raise InputError("--leak-rounds and --max-growth need --leak-check.")
    if native and not snapshot:
        raise InputError("--native needs --snapshot FILE.")
    output = Output(output_json, input_files(workload, config), html, [chrome_trace, snapshot])
    leak_gate = (
        GrowthGate.parse("--max-growth", "allocated_bytes", max_growth) if leak_check else None
    )
    extras = ProfileOptions(chrome_trace, snapshot, leak_gate, leak_rounds, device_times, native)
    record = run_profile(EngineConfig.load(config, **engine), WorkloadOptions(**workload), extras)
    output.deliver(record)
    if record["leak_check"]:
        raise typer.Exit(GATE_STATUS.get(record["leak_check"]["outcome"], 0))
