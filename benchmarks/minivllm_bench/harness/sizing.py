"""The sizes that an engine would start with, by its own rules but with no weights loaded."""

from contextlib import suppress
from pathlib import Path

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.core.request_factory import RequestFactory
from minivllm.engine.create import create_scheduler, open_checkpoint, open_draft_checkpoint
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import weight_bytes
from minivllm.loader.weights import DTYPES
from minivllm.model.shard import ParallelLayout
from minivllm.model.spec import ModelSpec
from minivllm.runtime import memory, resolve
from minivllm.runtime.startup import MAX_SLOTS
from minivllm_kernels.interface import Backend
from minivllm_kernels.reference import ReferenceBackend


class Sizing:
    """Refuses what the engine would. Of a model that is divided, it sizes the largest shard."""

    def __init__(self, config: EngineConfig, ops: Backend, may_pool: bool = False) -> None:
        self._config = config
        self._device = ops.device
        self.block_size = resolve_block_size(config)
        checkpoint = open_checkpoint(config, may_pool)
        self.commit = checkpoint.commit
        draft = open_draft_checkpoint(config, checkpoint)
        self._spec = spec = checkpoint.spec
        parallel = ParallelLayout.of(config)
        shards = (parallel.shard(spec, rank) for rank in range(parallel.world_size))
        self.shard = shard = max(shards, key=lambda shard: shard.spec.parameters)
        self.max_model_len = resolve.max_model_len(config, checkpoint)
        self.scheme = checkpoint.scheme(config)
        stored_dtype = _stored_dtype(config, checkpoint, ops)
        ops, self.dtype, cache_dtype = resolve.choose_precision(
            config, ops, stored_dtype, self.scheme, spec
        )
        self.ops = ops  # With its arithmetic chosen.

        self._layout = spec.cache_layout(config, self.block_size, cache_dtype.itemsize)
        self.block_bytes = self._layout.for_stage(shard.layers, shard.spec.heads).all_groups_bytes
        self.state_tokens = self._layout.tokens_per_state  # A state's room in the pool.
        self.weight_bytes = weight_bytes(shard.spec, self.dtype.itemsize, self.scheme)
        if ops.arithmetic == "int16":
            self.weight_bytes -= spec.layer_parameters * (self.dtype.itemsize - 2)
        self.step_bytes = _estimate_step_bytes(shard.spec, config, ops, self.dtype)
        self.draft_bytes = draft.spec.parameters * self.dtype.itemsize if draft else 0
        self.step_bytes += self.draft_bytes
        if draft:
            draft_layout = draft.spec.cache_layout(config, self.block_size, cache_dtype.itemsize)
            self.block_bytes += draft_layout.block_bytes
        # Ray may place ranks on other machines.
        shares_memory = ops.device.type == "cpu" and config.distributed_executor_backend == "mp"
        self.num_ranks = parallel.world_size if shares_memory else 1
        self.free_bytes = memory.free_memory(ops.device) // self.num_ranks

    def num_kv_blocks(self) -> int:
        """Raises MemoryError if the weights or the pool do not fit."""
        config, device, weights = self._config, self._device, self.weight_bytes
        memory.check_weights_fit(self.num_ranks * weights, device)
        free = self.free_bytes - weights
        default = memory.default_pool_bytes(config, device, free, weights, self.step_bytes)
        num_blocks = memory.count_blocks(config, device, free, self.block_bytes, default)
        memory.check_states_fit(self._layout, num_blocks)
        return min(num_blocks, MAX_SLOTS // (self.block_size * len(self._layout.groups)))

    def kv_tokens(self, num_kv_blocks: int) -> int:
        """Those that such a pool holds beside the two states that one request may need."""
        num_tokens = max(0, num_kv_blocks * self.block_size - 2 * self.state_tokens)
        return num_tokens - num_tokens % self.block_size

    def max_len(self, num_kv_blocks: int) -> int:
        """The longest request that both the model and such a pool allow."""
        token_budget = resolve.token_budget(self._config, self._device)
        kv = create_scheduler(
            self._config, self._spec, self._layout, num_kv_blocks, token_budget
        ).kv
        return RequestFactory(kv, self._spec.vocab_size, self.max_model_len).max_len


def _stored_dtype(config: EngineConfig, checkpoint: Checkpoint, ops: Backend) -> torch.dtype:
    """The engine trusts the weights' headers over config.json, but they are worth no download."""
    if Path(config.model).expanduser().is_dir():
        with suppress(InputError):  # The folder may hold config.json alone.
            return resolve.open_weights(config, checkpoint, ops).dtype
    return DTYPES.get(checkpoint.declared_dtype, torch.float32)


def extra_width(spec: ModelSpec) -> int:
    """A token's activations in the parts of a layer that plain attention and an MLP lack."""
    width = 3 * spec.num_layers * spec.per_layer_size
    if recurrent := spec.recurrent:
        gated = recurrent.delta.value_width if recurrent.delta else recurrent.channels
        width += 2 * recurrent.channels + 4 * gated
    if spec.latent:  # Every head has a query and an output as wide as the latent.
        width += 3 * spec.heads.query * spec.heads.size
    return width + (spec.experts.shared_size if spec.experts else 0)


def _estimate_step_bytes(
    spec: ModelSpec, config: EngineConfig, ops: Backend, dtype: torch.dtype
) -> int:
    """The activations and logits of a full step. On a GPU, the engine measures this at startup."""
    num_tokens = resolve.token_budget(config, ops.device)
    mlp_size = max(layer.mlp_size for layer in spec.layers)
    width = 4 * spec.hidden_size + (3 if spec.gated else 2) * mlp_size + extra_width(spec)
    logit_bytes = 4 * min(config.max_logit_rows, num_tokens) * spec.vocab_size
    # The reference's sampler sorts the logits for top-p, which holds about ten copies of them.
    num_copies = 10 if type(ops).sample is ReferenceBackend.sample else 2
    return num_tokens * width * ops.activation_dtype(dtype).itemsize + num_copies * logit_bytes
