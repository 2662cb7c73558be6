"""minivllm bench counts"""

from typing import Annotated, Any

from minivllm import EngineConfig
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_cli.bench import Label, input_files
from minivllm_cli.flags import ConfigFile, Flags, OutputJson
from minivllm_cli.output import Output

_WORKLOAD_HELPS = {
    "input_len": "Prompt tokens; if unset, 128 of which 64 are shared, or 512 with --prefix-len.",
    "output_len": "Output tokens; 16 if unset.",
    "num_prompts": "Requests to run; 8 if unset.",
}
_ENGINE_HELPS = {"kv_cache_memory": "Size of the KV pool, such as 4GiB; 1GiB if unset."}


def counts(
    workload: Annotated[dict[str, Any], Flags(WorkloadOptions, "Workload", helps=_WORKLOAD_HELPS)],
    engine: Annotated[dict[str, Any], Flags(EngineConfig, "Engine", helps=_ENGINE_HELPS)],
    label: Label = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Count a workload's steps, tokens, kernels and calls, with no noise.

    Two runs give equal counts, so `bench compare --max-regression 0%` can gate them. Counts cannot
    see a slower kernel.
    """
    from minivllm_bench.suites.counts.run import run_counts, with_defaults

    output = Output(output_json, input_files(workload, config))
    output.deliver(run_counts(EngineConfig.load(config, **engine), with_defaults(workload), label))
