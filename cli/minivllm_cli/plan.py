"""`minivllm plan`"""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.yaml_file import check_updatable, update_config
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm.utils.options import SIZE, check, integer, number
from minivllm_bench.tune.engine_options import REFUSED, as_flags
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import Goodput, input_files
from minivllm_cli.flags import EngineFlags, Flags, PlotFile, fields_except
from minivllm_cli.output import Output
from minivllm_cli.tune import MAX_TOKEN_BUDGET, TuneFiles, parse_list

if TYPE_CHECKING:
    from minivllm_bench.tune.dataset import Dataset

MAX_REPLICAS_IN_A_SERVER = 1024
DEFAULT_SECONDS = 600  # Of traffic, if only a rate and lengths are given.
DEFAULT_REQUESTS = range(512, 1_000_001)

_WORKLOAD_FLAGS = Flags(
    WorkloadOptions,
    "Workload",
    helps={"num_prompts": "Requests to plan for; all of a file, or ten minutes' worth, if unset."},
)
_SIMULATION_FLAGS = Flags(
    TuneOptions,
    "Simulation",
    omit=fields_except(TuneOptions, {"measure", "sample", "save_cost_model", "refit"}),
    helps={"measure": "Fit a cost model if none is cached. --no-measure assumes one instead."},
)
_FILE_FLAGS = Flags(
    TuneFiles,
    "Files",
    omit=fields_except(TuneFiles, {"config", "histogram", "write_config", "html", "output_json"}),
)
_COST_MODEL_HELP = "Plan for this cost model's machine. Repeat it to compare several."
_PRICE_HELP = "The price of one device. Give one, or one for each --cost-model."


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def plan(
    workload: Annotated[dict[str, Any], _WORKLOAD_FLAGS],
    simulation: Annotated[dict[str, Any], _SIMULATION_FLAGS],
    files: Annotated[dict[str, Any], _FILE_FLAGS],
    engine: EngineFlags,
    goodput: Goodput = None,
    attainment: Annotated[float, _flag("X", "Percent of requests that must meet --goodput.")] = 90,
    cost_model: Annotated[list[Path] | None, _flag("FILE", _COST_MODEL_HELP)] = None,
    price_per_hour: Annotated[list[float] | None, _flag("X", _PRICE_HELP)] = None,
    max_replicas: Annotated[int, _flag("N", "The most replicas to try.")] = 10_000,
    budgets: Annotated[
        str | None, _flag("N,..", "Values of --max-num-batched-tokens to try.")
    ] = None,
    seqs: Annotated[str | None, _flag("N,..", "Values of --max-num-seqs to try.")] = None,
    kv_sizes: Annotated[
        str | None, _flag("SIZE,..", "A replica's KV pools to try: 4GiB,8GiB.")
    ] = None,
    plot: PlotFile = None,
) -> None:
    """Find how many replicas, with which options, meet latency objectives."""
    from minivllm_bench.plan import planner
    from minivllm_bench.plan.search import Goal
    from minivllm_bench.plan.variant import Variant

    if not (objectives := parse_objectives(goodput or [])):
        raise InputError("A plan needs objectives. Add, for example, --goodput ttft:2000 tpot:80.")
    lists = {
        "max_num_batched_tokens": ("--budgets", budgets, integer(1, MAX_TOKEN_BUDGET)),
        "max_num_seqs": ("--seqs", seqs, integer(1, 1 << 16)),
        "kv_bytes": ("--kv-sizes", kv_sizes, SIZE),
    }
    goal = Goal(
        objectives,
        check("--attainment", attainment, number(1, 100, above=True)) / 100,
        check("--max-replicas", max_replicas, integer(1, 10**6)),
        {
            name: [] if text is None else parse_list(flag, text, kind)
            for name, (flag, text, kind) in lists.items()
        },
    )
    if flags := as_flags([name for name in REFUSED if engine.get(name)]):
        raise InputError(f"A plan simulates no drafts and no KV store. Drop {flags}.")
    cost_models = cost_model or []
    if len({path.name for path in cost_models}) < len(cost_models):
        raise InputError("Two cost models have the same file name, which labels them. Rename one.")
    options = [TuneOptions(**simulation, cost_model=str(path)) for path in cost_models]
    options = options or [TuneOptions(**simulation)]
    prices = _prices(price_per_hour or [], len(options))

    paths = TuneFiles(**files)
    config = EngineConfig.load(paths.config, **engine)
    output = _open_output(paths, workload, cost_models, options[0].save_cost_model, plot)
    dataset = _load_traffic(config, WorkloadOptions(**workload), paths.histogram)
    planner.arrival_span(dataset)  # This may refuse the workload, before a cost model is fitted.
    record = planner.plan([Variant(config, dataset, each) for each in options], goal, prices)
    try:
        if paths.write_config:
            _write_config(record, paths.write_config)
    finally:
        output.deliver(record)
    if not record["recommended"]:
        raise typer.Exit(1)


def _prices(given: list[float], num_variants: int) -> list[float | None]:
    if len(given) not in (0, 1, num_variants):
        raise InputError("Give --price-per-hour once, or once for each --cost-model.")
    prices = [check("--price-per-hour", price, number(0, 1e9, above=True)) for price in given]
    return prices if len(prices) == num_variants else (prices or [None]) * num_variants


def _open_output(
    paths: TuneFiles,
    workload: dict[str, Any],
    cost_models: list[Path],
    saved_cost_model: str | None,
    plot: Path | None,
) -> Output:
    config = paths.config
    if paths.write_config:
        check_updatable(paths.write_config)
        if config and config.resolve() == paths.write_config.resolve():
            config = None  # This is the one input that may also be an output.
    inputs = [*input_files(workload, config), paths.histogram, *cost_models]
    others = [paths.write_config, Path(saved_cost_model) if saved_cost_model else None]
    return Output(paths.output_json, inputs, paths.html, others, plot)


def _load_traffic(
    config: EngineConfig, options: WorkloadOptions, histogram: Path | None
) -> "Dataset":
    import numpy as np

    from minivllm_bench.tune import built_in
    from minivllm_bench.tune.dataset import Dataset, load_dataset

    if not (options.request_rate or options.trace_times):
        raise InputError(
            "A plan needs to know when requests arrive. "
            "Add --request-rate, or --trace-times if the trace has times."
        )
    wanted = math.ceil((options.request_rate or 0) * DEFAULT_SECONDS)
    wanted = min(max(wanted, DEFAULT_REQUESTS[0]), DEFAULT_REQUESTS[-1])
    has_lengths = options.input_len or options.output_len or options.prefix_len or options.turns
    if has_lengths and not (options.trace or options.prompts or options.num_prompts or histogram):
        options = replace(options, num_prompts=wanted)
    dataset = load_dataset(config, options, histogram, built_in.chat)
    if dataset.workload.requests.format != "histogram":
        return dataset
    # A histogram's rows are lengths with counts, so requests are drawn from them.
    drawn = dataset.sample(max(dataset.lengths), wanted, np.zeros(len(dataset.counts)))
    return Dataset(drawn, np.ones(len(drawn.requests), np.int64))


def _write_config(record: Record, path: Path) -> None:
    if not (best := record["recommended"]):
        record["notes"].append(f"Nothing was written to {path}.")
        return
    num_servers = math.ceil(best["replicas"] / MAX_REPLICAS_IN_A_SERVER)
    options = best["options"] | {"data_parallel_size": math.ceil(best["replicas"] / num_servers)}
    if path.is_file() and EngineConfig.load(path).num_kv_blocks:
        options["num_kv_blocks"] = None  # A file may size the pool in only one way.
    update_config(path, options)
    servers = f", on each of {num_servers} servers" if num_servers > 1 else ""
    record["notes"].append(f"Wrote {path}. Run `minivllm serve --config {path}`{servers}.")
