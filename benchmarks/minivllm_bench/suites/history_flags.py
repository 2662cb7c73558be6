"""The flags that repeat a run. Its record has the options as resolved, and not as given."""

from dataclasses import fields
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm_bench.stats.history_files import Run
from minivllm_bench.suites.history_groups import can_fill_pool
from minivllm_bench.workloads.options import WorkloadOptions

# These say where something is kept, or are set by the benchmark itself.
_OMITTED = ("model", "revision", "length_history", "swap_dir", "gpu_memory_utilization")


def flags_of(run: Run) -> list[str]:
    defaults = _defaults(EngineConfig) | _engine_choices(run)
    options = {
        key: value
        for key, value in run.options.items()
        if key not in _OMITTED and value != defaults.get(key, value)
    }
    defaults = _defaults(WorkloadOptions)
    for key, value in run.workload_options.items():
        if value != defaults.get(key, value):
            options[key] = (
                ":".join(dict.fromkeys(map(str, value))) if type(value) is list else value
            )
    words = ["--model", run.model]
    for key, value in options.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return words


def _defaults(options: type) -> dict[str, Any]:
    return {option.name: option.default for option in fields(options)}


def _engine_choices(run: Run) -> dict[str, Any]:
    """What unset options become. No record shows the stored dtype, so that is always a flag."""
    options = run.options
    is_cpu, is_c = options.get("device") == "cpu", options.get("backend") == "cpu"
    dtype = options.get("dtype")
    has_bf16 = "bf16" in str(options.get("isa"))
    choices = {
        "runner": "generate",
        "convert": "none",
        "device": "cpu" if not run.hardware.get("gpu") else "cuda:0",
        "backend": "cpu" if is_cpu else "triton",
        "threads": run.hardware.get("usable_cores"),
        "max_num_batched_tokens": 512 if is_cpu else 8192,
        "kv_cache_dtype": "float16" if is_c and dtype == "bfloat16" and not has_bf16 else dtype,
        "arithmetic": "bfloat16" if has_bf16 and dtype == "bfloat16" else "float32",
    }
    if not is_c:
        choices["arithmetic"] = options.get("arithmetic")
    elif options.get("quantization") not in (None, "fp8"):
        choices["arithmetic"] = "int8"
    if not run.workload_options.get("clip_lengths"):  # The context length then changes no work.
        choices["max_model_len"] = options.get("max_model_len")
    # Two engines share a GPU in a bisection, so each cannot have the pool that one had alone.
    if options.get("kv_cache_memory") or not (is_cpu or can_fill_pool(run)):
        choices["num_kv_blocks"] = options.get("num_kv_blocks")
    return choices
