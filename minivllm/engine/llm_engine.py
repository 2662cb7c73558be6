"""Puts a model, a scheduler and a tokenizer together."""

from __future__ import annotations

import logging
import math
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from minivllm.config.engine_config import ITEM_BYTES, EngineConfig
from minivllm.core.engine import EngineCore, ModelLimits
from minivllm.core.kv.connector import SharedTier
from minivllm.core.kv.eviction import EVICTIONS
from minivllm.core.kv.manager import KVManager
from minivllm.core.policies import POLICIES, Policy
from minivllm.core.request import Request
from minivllm.core.scheduler import Scheduler
from minivllm.core.speculation import Drafter, NgramDrafter, Speculation
from minivllm.distributed import kv_store
from minivllm.engine.length_history import LengthHistory, settle_block_size
from minivllm.engine.prompts import PromptEncoder
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import AT_LOAD
from minivllm.model.shard import Layout
from minivllm.model.spec import ModelSpec
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils import entry_points
from minivllm.utils.progress import progress

if TYPE_CHECKING:
    from minivllm.distributed.executor import WorkerGroup
    from minivllm.runtime.model_runner import LocalExecutor
    from minivllm.vision.encoder import ImageEncoder

logger = logging.getLogger(__name__)

CPU_RIDGE, GPU_RIDGE = 8, 128  # Roughly, the tokens that double the time of a decode step.


@dataclass(frozen=True)
class Assembly:
    config: EngineConfig  # As it was settled: no `auto` is left for the device, kernels or types.
    checkpoint: Checkpoint
    prompts: PromptEncoder
    engine: EngineCore
    executor: LocalExecutor | WorkerGroup
    history: LengthHistory = field(default_factory=LengthHistory)  # What is not yet saved.

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.prompts.tokenizer

    @property
    def group(self) -> WorkerGroup | None:
        return cast("WorkerGroup", self.executor) if self.config.has_workers else None

    @property
    def local(self) -> LocalExecutor:
        assert not self.config.has_workers
        return cast("LocalExecutor", self.executor)

    @property
    def kernels(self) -> str:
        """What runs the back end, such as `avx2, 8 threads`."""
        return self.executor.describe()

    @property
    def backend(self) -> str:
        return f"{self.config.backend} back end ({self.kernels})"

    def end(self, request: Request) -> None:
        """Its output is whole. The engine knows that already, unless a stop string ended it."""
        self.engine.abort(request)
        self.history.add(request.num_prompt, request.num_output)

    def close(self) -> None:
        """An open stream may keep the engine alive, so the engine lets go of the model."""
        self.save_history()
        if self.engine.shared:
            self.engine.shared.store.close()
        if self.group:
            self.group.close()
        self.engine.close()

    def forget_shared(self) -> None:
        """For a benchmark's repeat, which must not find what an earlier one stored."""
        if self.engine.shared:
            self.engine.shared.namespace = secrets.token_bytes(32)

    def save_history(self) -> None:
        if self.config.length_history and self.history.lengths:
            try:
                self.history.move_to(Path(self.config.length_history))
            except (OSError, ValueError) as error:  # The outputs matter more than their lengths.
                logger.warning("The length history was not saved: %s", error)

    def memory_stats(self) -> dict[str, int]:
        scheduler, block_bytes = self.engine.scheduler, self.executor.block_bytes
        return {
            "weight_bytes": self.executor.weight_bytes,
            "kv_cache_bytes": scheduler.kv.pool.num_blocks * block_bytes,
            "block_bytes": block_bytes,
            **scheduler.kv.census([*scheduler.running.values(), *scheduler.parked.values()]),
            "running_requests": len(scheduler.running),
            "waiting_requests": len(scheduler.waiting),
        }


def assemble(
    config: EngineConfig, with_tokenizer: bool = True, replica: int | None = None
) -> Assembly:
    """`replica` is set by a server, the one caller that runs several."""
    if replica is None and config.data_parallel_size > 1:
        logger.warning("Only `serve` runs several replicas, so one of them runs here.")
        config = replace(config, data_parallel_size=1)
    config, checkpoint = settle_block_size(config), Checkpoint.configured(config)
    checkpoint.scheme(config)
    Layout.of(config).check(checkpoint.spec)
    if config.kv_store:
        kv_store.require_client()
    draft = _draft_checkpoint(config, checkpoint)
    # Imported once the model is known to exist, so that a mistake is reported without the wait.
    from minivllm.distributed.executor import WorkerGroup
    from minivllm.runtime.startup import most_rows, start_executor

    with progress("Loading the model") as report:
        tokenizer = (
            Tokenizer(checkpoint.folder) if with_tokenizer and checkpoint.has_tokenizer else None
        )
        images = _image_encoder(config, checkpoint, tokenizer)
        executor: LocalExecutor | WorkerGroup
        if config.has_workers:
            executor = WorkerGroup(config, checkpoint, replica or 0)
            config = executor.config
        else:
            executor, config = start_executor(
                config, checkpoint, report, draft.spec if draft else None
            )
    assert config.max_model_len

    vocab_size = checkpoint.spec.vocab_size
    eos_ids = checkpoint.eos_ids() | (tokenizer.eos_ids if tokenizer else set())
    limits = ModelLimits(
        vocab_size, config.max_model_len, frozenset(i for i in eos_ids if 0 <= i < vocab_size)
    )
    block_bytes = checkpoint.spec.block_bytes(
        config.tokens_per_block, ITEM_BYTES[config.kv_cache_dtype]
    )
    scheduler = new_scheduler(config, checkpoint.spec, config.tokens_per_block, block_bytes)
    engine = EngineCore(scheduler, executor, limits, config.seed + (replica or 0))
    if isinstance(executor, WorkerGroup) and executor.depth > 1:
        engine.pipeline = executor
    if config.kv_store:
        engine.shared = _shared_tier(config, checkpoint, scheduler.kv, executor)
    if config.speculative_model:
        drafter = _draft_model(config, draft, checkpoint.spec) if draft else NgramDrafter()
        ridge = CPU_RIDGE if config.device == "cpu" else GPU_RIDGE
        engine.speculation = Speculation(
            drafter, config.num_speculative_tokens, ridge, most_rows(config)
        )
    elif config.num_speculative_tokens != EngineConfig.num_speculative_tokens:
        logger.warning("num_speculative_tokens does nothing without speculative_model.")
    return Assembly(
        config,
        checkpoint,
        PromptEncoder(config.model, tokenizer, images, limits.max_len),
        engine,
        executor,
    )


def _shared_tier(
    config: EngineConfig,
    checkpoint: Checkpoint,
    kv: KVManager,
    executor: LocalExecutor | WorkerGroup,
) -> SharedTier:
    if config.load_format == "dummy":
        weights = f"dummy {config.seed}"
    elif config.has_workers:  # This machine may not have them.
        weights = cast("WorkerGroup", executor).ask_first("weights_digest")
    else:
        weights = checkpoint.weights_digest()
    store = kv_store.RedisStore(str(config.kv_store), config.kv_store_timeout, executor.block_bytes)
    return SharedTier(
        store, kv, executor, kv_store.namespace(config, checkpoint, weights, executor.block_layout)
    )


def _image_encoder(
    config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer | None
) -> ImageEncoder | None:
    if checkpoint.spec.image_token is None or tokenizer is None:
        return None
    from minivllm.runtime.startup import open_backend, open_weights
    from minivllm.vision.encoder import ImageEncoder

    if config.distributed_executor_backend == "ray" and config.device != "cpu":
        config = replace(config, device="auto", backend="auto")  # This node may have no GPU.
    ops = open_backend(config)
    return ImageEncoder(checkpoint, open_weights(config, checkpoint, ops), tokenizer, ops.device)


def _draft_checkpoint(config: EngineConfig, target: Checkpoint) -> Checkpoint | None:
    if config.speculative_model in (None, "ngram"):
        return None
    draft = Checkpoint(str(config.speculative_model))
    # Models of one family may pad the same vocabulary differently.
    if not math.isclose(draft.spec.vocab_size, target.spec.vocab_size, rel_tol=0.01):
        raise InputError(
            f"{draft.name} has {draft.spec.vocab_size:,} tokens and {target.name} has "
            f"{target.spec.vocab_size:,}. A draft model needs the same tokenizer."
        )
    if draft.spec.parameters >= target.spec.parameters:
        logger.warning("%s is no smaller than the model, so it will never be asked.", draft.name)
    return draft


def _draft_model(config: EngineConfig, draft: Checkpoint, target: ModelSpec) -> Drafter:
    from minivllm.runtime.draft_model import DraftModel
    from minivllm.runtime.startup import start_executor

    max_len = min(draft.spec.max_positions, config.max_model_len or 0)
    own = replace(
        config, model=draft.name, max_model_len=max_len, swap_space=0, sliding_window=None
    )
    if config.quantization not in AT_LOAD or draft.stored_scheme:
        arithmetic = "auto" if config.arithmetic == "int8" else config.arithmetic
        own = replace(own, quantization=None, group_size=None, arithmetic=arithmetic)
    with progress("Loading the draft model") as report:
        executor, _ = start_executor(own, draft, report)
    vocab_size = min(draft.spec.vocab_size, target.vocab_size)
    cost = draft.spec.parameters / target.parameters  # A decode step reads each weight once.
    return DraftModel(executor, cost, config.max_num_batched_tokens or 0, max_len, vocab_size)


def new_scheduler(
    config: EngineConfig, spec: ModelSpec, block_size: int, block_bytes: int
) -> Scheduler:
    """For a settled config. The block size is apart, since a simulation may try any."""
    assert config.num_kv_blocks and config.max_num_batched_tokens
    kv = KVManager(
        config.num_kv_blocks,
        block_size,
        config.enable_prefix_caching,
        EVICTIONS[config.eviction_policy],
        config.swap_blocks(block_bytes),
        spec.attention_parity,
        # A draft model has the same block ids, and may look back farther.
        spec.window if config.speculative_model in (None, "ngram") else None,
        config.max_num_batched_tokens,
    )
    name = config.scheduling_policy
    policy = (
        POLICIES.get(name) or entry_points.load("policies", name, Policy),
        config.ageing_seconds,
    )
    return Scheduler(kv, config.max_num_seqs, config.max_num_batched_tokens, *policy)
