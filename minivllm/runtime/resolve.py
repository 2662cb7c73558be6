"""The values of options that the user left as `auto` or unset."""

import logging

import torch

from minivllm.config.engine_config import MAX_THREADS, EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import CACHE_DTYPES, DTYPES, DummyWeights, StoredWeights, Weights
from minivllm.model.spec import ModelSpec
from minivllm.utils import entry_points, host
from minivllm_kernels.choose import BUILT_IN, select_backend, select_device
from minivllm_kernels.interface import Backend
from minivllm_kernels.shapes import holds_integers

logger = logging.getLogger(__name__)

# A CPU reaches its full rate on short steps, which keep the gaps between tokens short.
CPU_TOKEN_BUDGET = 512
GPU_TOKEN_BUDGET = 8192


def max_model_len(config: EngineConfig, checkpoint: Checkpoint) -> int:
    spec = checkpoint.spec
    if config.max_model_len is None:
        return spec.default_len or spec.max_positions
    if config.max_model_len > max(spec.max_positions, spec.scaled_positions):
        raise InputError(
            f"max_model_len is {config.max_model_len}, but {checkpoint.name} has "
            f"{spec.max_positions} positions. Lower it or leave it unset."
        )
    if config.max_model_len > spec.max_positions:
        logger.warning("%s was trained on only %d positions.", checkpoint.name, spec.max_positions)
    if spec.default_len and not spec.pooling and config.max_model_len > spec.default_len:
        message = "With max_model_len past %d, every request gets LongRoPE's long factors."
        logger.info(message, spec.default_len)
    return config.max_model_len


def token_budget(config: EngineConfig, device: torch.device) -> int:
    default = CPU_TOKEN_BUDGET if device.type == "cpu" else GPU_TOKEN_BUDGET
    return config.max_num_batched_tokens or default


def whole_text_budget(config: EngineConfig, device: torch.device, max_len: int) -> int:
    """For a model that takes each text in one step. Whole texts pack better in more room."""
    budget = config.max_num_batched_tokens or max(2 * token_budget(config, device), max_len)
    if budget < max_len:
        raise InputError(
            f"This model takes a text of up to {max_len} tokens in one step. "
            "Raise --max-num-batched-tokens to that, or lower --max-model-len."
        )
    return budget


def open_backend(config: EngineConfig) -> Backend:
    if config.threads:
        torch.set_num_threads(config.threads)
    threads = config.threads or min(host.usable_cores(), MAX_THREADS)
    if config.backend not in BUILT_IN:
        extension = entry_points.load("backends", config.backend, Backend)
        # An extension is known by its entry point's name, whatever its class says.
        renamed = type(extension.__name__, (extension,), {"name": config.backend})
        return renamed(select_device(config.device), threads)
    ops = select_backend(config.backend, config.device, threads)
    if ops.capabilities.torch_compile or not config.compile:
        return ops
    if config.backend != "auto":
        raise InputError(
            "torch.compile cannot see into the C kernels. Drop --backend or --compile."
        )
    logger.warning(
        "--compile uses the reference back end on a CPU, which is slower than the cpu one."
    )
    return select_backend("reference", "cpu", threads)


def choose_precision(
    config: EngineConfig,
    ops: Backend,
    stored_dtype: torch.dtype,
    scheme: Scheme | None,
    spec: ModelSpec | None = None,
) -> tuple[Backend, torch.dtype, torch.dtype]:
    """The back end with its arithmetic chosen, and the types of the weights and the KV cache."""
    has_integer_weights = holds_integers(scheme.format if scheme else None)
    arithmetic = config.arithmetic
    if arithmetic == "int8" and not has_integer_weights:
        raise InputError("int8 arithmetic needs int8 or int4 weights. Add --quantization int8.")
    suits_int16 = spec and not spec.causal and not scheme
    # Rounding would swap documents whose scores all but tie, so a cross-encoder must ask for it.
    gives_scores = spec and spec.pooling and spec.pooling.cross_encoder
    if arithmetic == "int16" and not suits_int16:
        raise InputError("int16 arithmetic is for encoders with plain weights. Drop --arithmetic.")
    if arithmetic == "auto":
        # Nobody who pays for float32 keys wants them computed from rounded inputs.
        if config.kv_cache_dtype == "float32" and "float32" in ops.capabilities.arithmetic:
            arithmetic = "float32"
        elif has_integer_weights and "int8" in ops.capabilities.arithmetic:
            arithmetic = "int8"
    dtype = DTYPES.get(config.dtype) or ops.default_dtype(stored_dtype)
    ops = ops.with_arithmetic(arithmetic, dtype)
    may_choose_int16 = arithmetic == config.dtype == "auto" and suits_int16 and not gives_scores
    if may_choose_int16 and ops.arithmetic == "float32" and ops.has_int16:
        ops = ops.with_arithmetic("int16", dtype)
    return ops, dtype, CACHE_DTYPES.get(config.kv_cache_dtype) or ops.default_cache_dtype(dtype)


def open_weights(config: EngineConfig, checkpoint: Checkpoint, ops: Backend) -> Weights:
    if config.load_format == "dummy":
        dtype = DTYPES.get(checkpoint.declared_dtype, torch.float32)
        return DummyWeights(dtype, config.seed, ops.device)
    return StoredWeights(checkpoint)
