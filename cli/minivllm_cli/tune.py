"""`minivllm tune block-size` and `tune scheduler`"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.config.engine_config import MAX_BLOCK_SIZE, POLICY
from minivllm.config.yaml_file import check_updatable, update_config
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm.utils.options import SIZE, OptionType, check, integer, number, number_or_word, option
from minivllm_bench.tune.engine_options import REFUSED, as_flags, unsimulated_options
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.workloads.options import WorkloadOptions, parse_objectives
from minivllm_cli.bench import Goodput, input_files
from minivllm_cli.flags import EngineFlags, Flags
from minivllm_cli.output import GATE_STATUS, Output

MAX_SIMULATED_BLOCK_SIZE = 65536
MAX_TOKEN_BUDGET = 1 << 20
MAX_VALUES = 64
DEFAULT_CANDIDATES = "8,16,24,32,48,64,128,256"
_SCOPE = "A tuner simulates one device, with no drafts and no KV store"
_BUDGET = integer(1, MAX_TOKEN_BUDGET)
_FILE = OptionType("a path", Path, Path, "FILE")


@dataclass(frozen=True, kw_only=True)
class TuneFiles:
    """The files that the tuners read and write. Each field is a flag."""

    config: Path | None = option(None, _FILE, "Your engine options, as YAML. Flags override it.")
    histogram: Path | None = option(
        None, _FILE, "Take the workload from lines of `length,count`, or from a --length-history."
    )
    write_config: Path | None = option(None, _FILE, "Put the recommendation in this YAML file.")
    html: Path | None = option(None, _FILE, "Write a page with plots here.")
    output_json: Path | None = option(None, _FILE, "Write a record here; - for standard output.")


_HELP = {"num_prompts": "Requests to tune for; all of a file, or 512 of given lengths, if unset."}
_WORKLOAD_FLAGS = Flags(WorkloadOptions, "Workload", helps=_HELP)
WorkloadFlags = Annotated[dict[str, Any], _WORKLOAD_FLAGS]
FileFlags = Annotated[dict[str, Any], Flags(TuneFiles, "Files")]
TuneFlags = Annotated[dict[str, Any], Flags(TuneOptions, "Simulation")]


class TuneCommand:
    """Checks every option and reads every file, before the slow work starts."""

    def __init__(
        self,
        workload: dict[str, Any],
        tuning: dict[str, Any],
        files: dict[str, Any],
        engine: dict[str, Any],
        needs_prefixes: bool = False,
    ) -> None:
        from minivllm_bench.tune import built_in
        from minivllm_bench.tune.dataset import load_dataset

        self.options = TuneOptions(**tuning)
        self.files = TuneFiles(**files)
        config = EngineConfig.load(self.files.config, **engine)
        # One file describes a deployment to every command, so its keys get only a warning.
        self._unsimulated = unsimulated_options(config)
        if flags := as_flags([name for name in REFUSED if engine.get(name)]):
            raise InputError(f"{_SCOPE}. Drop {flags}, or compare settings with `bench sweep`.")
        self._output = self._open_output(workload)
        workload_options = WorkloadOptions(**workload)
        default_trace = built_in.conversations if needs_prefixes else built_in.chat
        self.dataset = load_dataset(config, workload_options, self.files.histogram, default_trace)
        self.config = config.on_one_device()

    def _open_output(self, workload: dict[str, Any]) -> Output:
        files = self.files
        config = files.config
        if files.write_config:
            check_updatable(files.write_config)
            if config and config.resolve() == files.write_config.resolve():
                config = None  # This is the one input that may also be an output.
        cost_model, saved_cost_model = (
            Path(name) if name else None
            for name in (self.options.cost_model, self.options.save_cost_model)
        )
        inputs = [*input_files(workload, config), files.histogram, cost_model]
        return Output(files.output_json, inputs, files.html, [files.write_config, saved_cost_model])

    def finish(self, record: Record) -> None:
        if keys := ", ".join(self._unsimulated):
            record["warnings"].append(f"{_SCOPE}, so its predictions ignore your config's {keys}.")
        try:
            if self.files.write_config and record["recommended"]:
                self._write_config(record, self.files.write_config)
        finally:
            self._output.deliver(record)
        raise typer.Exit(GATE_STATUS.get(record.get("outcome", ""), 0))

    def _write_config(self, record: Record, path: Path) -> None:
        # An option that keeps its value stays unset, to follow the device's default.
        present = record["present"] if record["kind"] == "tune.scheduler" else {}
        changes = {
            name: value
            for name, value in record["recommended"].items()
            if name in asdict(self.config) and value != present.get(name)
        }
        update_config(path, changes)
        summary = ", ".join(f"{name}: {value}" for name, value in changes.items())
        record["notes"].append(f"Wrote {summary or 'no change'} to {path}.")


def parse_list(flag: str, text: str, kind: OptionType) -> list[Any]:
    # Spaces also separate values, except sizes such as "4 GiB".
    words = text.split(",") if kind is SIZE else text.replace(",", " ").split()
    if not 0 < len(words) <= MAX_VALUES:
        raise InputError(f"{flag} takes from 1 to {MAX_VALUES} values, with commas between them.")
    return list(dict.fromkeys(check(flag, number_or_word(word), kind) for word in words))


def list_flag(help: str, metavar: str = "N,..") -> Any:
    return typer.Option(metavar=metavar, help=help)


def block_size(
    workload: WorkloadFlags,
    tuning: TuneFlags,
    files: FileFlags,
    engine: EngineFlags,
    candidates: Annotated[str, list_flag("Block sizes to compare.")] = DEFAULT_CANDIDATES,
) -> None:
    """Choose the KV block size for a workload."""
    from minivllm_bench.tune.block_size import tune_block_size
    from minivllm_bench.tune.tuner import Tuner

    sizes = sorted(parse_list("--candidates", candidates, integer(1, MAX_SIMULATED_BLOCK_SIZE)))
    command = TuneCommand(workload, tuning, files, engine)
    if sizes[0] > MAX_BLOCK_SIZE and (command.files.write_config or command.options.measure):
        raise InputError(
            f"The engine's blocks hold at most {MAX_BLOCK_SIZE} tokens. "
            "Larger ones can only be simulated, with --no-measure and no --write-config."
        )
    tuner = Tuner(command.config, command.dataset, command.options, block_sizes=sizes)
    if candidates == DEFAULT_CANDIDATES:
        sizes = tuner.drop_oversized_blocks(sizes)
    command.finish(tune_block_size(tuner, sizes))


def scheduler(
    workload: WorkloadFlags,
    tuning: TuneFlags,
    files: FileFlags,
    engine: EngineFlags,
    seqs: Annotated[str, list_flag("Values of --max-num-seqs to try.")] = "4,8,16,32,64,128,256",
    budgets: Annotated[
        str | None,
        list_flag("Values of --max-num-batched-tokens to try; 1/16 to 4 times yours if unset."),
    ] = None,
    policies: Annotated[
        str, list_flag("Values of --scheduling-policy to try.", "NAME,..")
    ] = "fcfs,sjf,ljf,throughput",
    goodput: Goodput = None,
    attainment: Annotated[
        float, typer.Option(metavar="X", help="Percent of requests that must meet --goodput.")
    ] = 90,
) -> None:
    """Choose the batch limits and the scheduling policy, for throughput or for goodput."""
    from minivllm_bench.tune.scheduler import tune_scheduler
    from minivllm_bench.tune.tuner import Tuner

    min_attainment = check("--attainment", attainment, number(1, 100, above=True)) / 100
    objectives = parse_objectives(goodput or [])
    axes = {
        "max_num_batched_tokens": parse_list("--budgets", budgets, _BUDGET) if budgets else [],
        "max_num_seqs": parse_list("--seqs", seqs, integer(1, 1 << 16)),
        "scheduling_policy": parse_list("--policies", policies, POLICY),
    }
    command = TuneCommand(workload, tuning, files, engine)
    tuner = Tuner(command.config, command.dataset, command.options, objectives=objectives)
    if not budgets:
        scaled = {int(tuner.token_budget * 2**power) for power in range(-4, 3)}
        axes["max_num_batched_tokens"] = sorted(n for n in scaled if 0 < n <= MAX_TOKEN_BUDGET)
    command.finish(tune_scheduler(tuner, axes, min_attainment))
