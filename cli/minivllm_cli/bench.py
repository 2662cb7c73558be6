"""`minivllm bench throughput` and `bench latency`, and the flags that other modes share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.flags import VERBOSE, ConfigFile, EngineFlags, Flags, OutputJson
from minivllm_cli.output import Output

DEFAULT_REPEATS = 3
ARRIVAL_OPTIONS = (
    *("request_rate", "burstiness", "max_concurrency"),
    *("trace_times", "trace_time_unit", "trace_speed"),
)

WorkloadFlags = Annotated[dict[str, Any], Flags(WorkloadOptions, "Workload")]
BatchFlags = Annotated[
    dict[str, Any], Flags(WorkloadOptions, "Workload", omit=("num_prompts", *ARRIVAL_OPTIONS))
]
Repeats = Annotated[
    int, typer.Option(min=1, max=10000, metavar="N", help="Timed runs, after a warm-up.")
]
Goodput = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ttft:MS ...",
        help="Latency objectives in ms, of ttft, tpot and e2el: --goodput ttft:500 tpot:50.",
    ),
]
Baselines = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME,..", help="Also run transformers, openvino, llama.cpp or vllm."),
]
Label = Annotated[str | None, typer.Option(metavar="TEXT", help="A name for this run in reports.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Describe the workload and stop.")]
Warmups = Annotated[int, typer.Option(min=0, metavar="N", help="Untimed runs that come first.")]


def input_files(workload: dict[str, Any], config: Path | None) -> list[Path | None]:
    return [config, *(Path(workload[key]) for key in ("trace", "prompts") if key in workload)]


def throughput(
    context: typer.Context,
    workload: WorkloadFlags,
    engine: EngineFlags,
    repeats: Repeats = DEFAULT_REPEATS,
    baseline: Baselines = None,
    goodput: Goodput = None,
    label: Label = None,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Measure throughput and latency, with requests sent all at once or arriving over time."""
    if mode := context.invoked_subcommand:  # This function is also the callback of `bench` itself.
        flags = [workload, engine, baseline, goodput, label, dry_run, config, output_json]
        if any(flags) or VERBOSE.get() or repeats != DEFAULT_REPEATS:
            raise InputError(f"Options go after the mode: minivllm bench {mode} [OPTIONS].")
        return
    from minivllm_bench.peers.baselines import choose_baselines
    from minivllm_bench.suites.throughput import Benchmark, describe_workload, run_throughput

    output = Output(output_json, input_files(workload, config))
    benchmark = Benchmark(
        EngineConfig.load(config, **engine),
        WorkloadOptions(**workload),
        repeats,
        objectives=parse_objectives(goodput or []),
        baselines=choose_baselines(baseline or []),
        label=label,
    )
    if dry_run:
        output.deliver(describe_workload(benchmark))
    else:
        _finish(run_throughput(benchmark), output)


def latency(
    workload: BatchFlags,
    engine: EngineFlags,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Requests in the batch.")] = 1,
    num_iters: Repeats = 10,
    num_iters_warmup: Warmups = 2,
    baseline: Baselines = None,
    label: Label = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Measure the end-to-end latency of one batch of requests."""
    from minivllm_bench.peers.baselines import choose_baselines
    from minivllm_bench.suites.throughput import Benchmark, run_latency

    output = Output(output_json, input_files(workload, config))
    benchmark = Benchmark(
        EngineConfig.load(config, **engine),
        WorkloadOptions(**workload, num_prompts=batch_size),
        repeats=num_iters,
        warmups=num_iters_warmup,
        baselines=choose_baselines(baseline or []),
        label=label,
    )
    _finish(run_latency(benchmark), output)


def _finish(record: Record, output: Output) -> None:
    output.deliver(record)
    if record["broken_baselines"] or not record["completed"]:
        raise typer.Exit(2)
    if any(run["failed"] for run in (record, *record["baselines"])):
        raise typer.Exit(1)
