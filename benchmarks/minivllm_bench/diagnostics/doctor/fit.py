"""Whether a model fits, by the engine's own rules but with no weights loaded."""

from minivllm.config.engine_config import EngineConfig
from minivllm.loader.weights import dtype_name
from minivllm.records.record import Record
from minivllm_bench.diagnostics.doctor.findings import Finding, from_error, warning
from minivllm_bench.diagnostics.doctor.peak import predict_peak
from minivllm_bench.harness.sizing import Sizing
from minivllm_kernels.interface import Backend
from minivllm_kernels.shapes import holds_integers


def check_fit(
    config: EngineConfig, ops: Backend, process: tuple[int, int] | None = None
) -> tuple[Record, list[Finding]]:
    """The peak is predicted for a model that generates, given what `process_bytes` measures."""
    sizing = Sizing(config, ops, may_pool=True)
    spare_bytes = max(0, sizing.free_bytes - sizing.weight_bytes - sizing.step_bytes)
    dtype = sizing.scheme.format if sizing.scheme else dtype_name(sizing.dtype)
    block_types = sizing.scheme.block_types if sizing.scheme else ()
    fit: Record = {
        "model_id": config.model,
        "revision": sizing.commit,
        "parameters": sizing.shard.spec.parameters,
        "dtype": ", ".join(block_types) or dtype,
        "max_model_len": sizing.max_model_len,
        "free_bytes": sizing.free_bytes,
        "weight_bytes": sizing.weight_bytes,
        "step_bytes": sizing.step_bytes,
        "kv_bytes_per_token": sizing.block_bytes / sizing.block_size,
        "most_kv_tokens": sizing.kv_tokens(spare_bytes // sizing.block_bytes),
    }
    if sizing.state_tokens:
        fit["state_bytes"] = sizing.state_tokens * fit["kv_bytes_per_token"]
    try:
        num_blocks = sizing.num_kv_blocks()
    except MemoryError as error:
        return fit | {"fits": False, "kv_tokens": 0}, [from_error(error)]

    if process and ops.device.type == "cpu" and not sizing.shard.spec.pooling:
        fit["predicted_memory"] = predict_peak(config, sizing, num_blocks, process)
    findings = []
    if sizing.ops.name == "cpu" and sizing.ops.arithmetic != "int16":  # No probe times int16.
        findings += _check_units(sizing)
    if (max_len := sizing.max_len(num_blocks)) < sizing.max_model_len:
        flag = "--kv-cache-memory" if ops.device.type == "cpu" else "--gpu-memory-utilization"
        what = (
            f"The KV pool holds {max_len - 1:,} tokens, "  # A request's last token needs no KV.
            f"less than one sequence of {sizing.max_model_len:,}."
        )
        findings.append(warning(what, f"Raise {flag} if you need longer sequences."))
    if sizing.state_tokens:
        request_tokens = sizing.state_tokens + sizing.block_size
        fit["most_requests"] = num_blocks * sizing.block_size // request_tokens
    return fit | {"fits": True, "kv_tokens": sizing.kv_tokens(num_blocks)}, findings


def _check_units(sizing: Sizing) -> list[Finding]:
    from minivllm_kernels.cpu.backend import CpuBackend
    from minivllm_kernels.cpu.units import idle_unit

    assert isinstance(sizing.ops, CpuBackend)
    are_integers = holds_integers(sizing.scheme.format if sizing.scheme else None)
    group = sizing.scheme.group if sizing.scheme else None
    what = idle_unit(sizing.ops, sizing.dtype, are_integers, group)
    return (
        [warning(what, "Remove that cause, for faster prompts and large batches.")] if what else []
    )
