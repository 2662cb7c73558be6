"""Builds an engine from its options: the model, its executor, the scheduler and the tokenizer."""

from __future__ import annotations

import logging
import math
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from minivllm.cache_spec import CacheLayout
from minivllm.config.engine_config import ITEM_BYTES, EngineConfig
from minivllm.config.resolved import ResolvedConfig
from minivllm.core.engine import EngineCore
from minivllm.core.executor import Executor
from minivllm.core.kv.connector import KVConnector
from minivllm.core.kv.eviction import EVICTION_CLASSES
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.policies import POLICIES, Policy
from minivllm.core.request_factory import RequestFactory
from minivllm.core.scheduler import Scheduler
from minivllm.core.speculation import NgramProposer, Proposer, Speculator
from minivllm.distributed import kv_store
from minivllm.engine.length_history import resolve_block_size
from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompts import PromptEncoder
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.generation_config import checked_sampling_defaults
from minivllm.loader.scheme import ONLINE_FORMATS
from minivllm.model.shard import ParallelLayout
from minivllm.model.spec import ModelSpec
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils import entry_points, numa
from minivllm.utils.progress import ProgressCallback, progress

# Whatever needs torch is imported late, so that a mistake in the options is reported at once.
if TYPE_CHECKING:
    from minivllm.runtime.model_runner import ModelRunner
    from minivllm.vision.encoder import ImageEncoder

logger = logging.getLogger(__name__)

# Roughly, the tokens in a step that double the time of a decode step.
CPU_RIDGE_POINT = 8
GPU_RIDGE_POINT = 128


def create_engine(
    requested: EngineConfig,
    with_tokenizer: bool = True,
    replica: int | None = None,
    may_pool: bool = False,
) -> LLMEngine:
    """`replica` is set by the server, the one caller that runs several."""
    options = requested
    if replica is None and requested.data_parallel_size > 1:
        logger.warning("Only `serve` runs several replicas, so one of them runs here.")
        options = replace(requested, data_parallel_size=1)
    block_size = resolve_block_size(options)
    checkpoint = open_checkpoint(options, may_pool)
    options = replace(options, revision=checkpoint.commit)  # A branch may move as workers start.
    draft = open_draft_checkpoint(options, checkpoint)
    spec = checkpoint.spec
    if spec.needs_whole_text:
        options = replace(options, enable_prefix_caching=False)
    defaults = checked_sampling_defaults(checkpoint) if options.generation_config == "auto" else {}

    with progress("Loading the model", unit="layers") as report:
        has_tokenizer = with_tokenizer and checkpoint.has_tokenizer
        tokenizer = Tokenizer(checkpoint.path) if has_tokenizer else None
        image_encoder = _create_image_encoder(options, checkpoint, tokenizer)
        executor, config = _start_executor(options, checkpoint, block_size, draft, replica, report)
    config = ResolvedConfig.of(requested, **asdict(config))

    layout = spec.cache_layout(config, block_size, ITEM_BYTES[config.kv_cache_dtype])
    token_budget = config.max_num_batched_tokens
    scheduler = create_scheduler(config, spec, layout, config.num_kv_blocks, token_budget)
    core = EngineCore(scheduler, executor)
    core.connector = _create_connector(config, checkpoint, core)
    core.speculator = _create_speculator(config, spec, draft)

    eos_ids = checkpoint.eos_ids() | (tokenizer.eos_ids if tokenizer else set())
    factory = RequestFactory(
        scheduler.kv,
        spec.vocab_size,
        config.max_model_len,
        eos_ids=frozenset(token for token in eos_ids if 0 <= token < spec.vocab_size),
        seed=config.seed + (replica or 0),
        pools=bool(spec.pooling),
    )
    encoder = PromptEncoder(config.model, tokenizer, image_encoder, config.max_model_len)
    return LLMEngine(config, checkpoint, encoder, factory, core, defaults)


def create_scheduler(
    config: EngineConfig,
    spec: ModelSpec,
    layout: CacheLayout,
    num_kv_blocks: int,
    token_budget: int,
) -> Scheduler:
    """The sizes are arguments, since `tune` simulates some that no engine was started with."""
    kv = KVCacheManager(
        num_blocks=num_kv_blocks * len(layout.groups),
        block_size=layout.block_size,
        prefix_caching=config.enable_prefix_caching,
        eviction_class=EVICTION_CLASSES[config.eviction_policy],
        num_swap_blocks=config.swap_blocks(layout.block_bytes),
        windows=[group.spec.window for group in layout.groups],
        token_budget=token_budget,
        attention_parity=spec.attention_parity,
        blocks_per_state=layout.blocks_per_state,
        state_interval=config.mamba_block_size,
    )
    name = config.scheduling_policy
    policy_class = POLICIES.get(name) or entry_points.load("policies", name, Policy)
    return Scheduler(kv, config.max_num_seqs, token_budget, policy_class, config.ageing_seconds)


def open_checkpoint(config: EngineConfig, may_pool: bool = False) -> Checkpoint:
    """Also refuses any option that cannot work with this model."""
    checkpoint = Checkpoint.configured(config, may_pool)
    if checkpoint.spec.pooling:
        _check_pooling_options(config, checkpoint.spec)
    checkpoint.scheme(config)
    checkpoint.warn_of_widening(config)
    ParallelLayout.of(config).check(checkpoint.spec)
    if config.compile and checkpoint.spec.experts:
        raise InputError("torch.compile cannot follow a mixture's routing. Drop --compile.")
    if config.kv_store and checkpoint.spec.recurrent:
        raise InputError("The KV store cannot hold recurrent layers' states. Drop --kv-store.")
    if config.kv_store:
        kv_store.require_client()
    return checkpoint


def _check_pooling_options(config: EngineConfig, spec: ModelSpec) -> None:
    names = ["tensor_parallel_size", "pipeline_parallel_size", "speculative_model", "kv_store"]
    for name in names if spec.causal else [*names, "sliding_window"]:
        if name in config.changes():
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} does not work with an embedding or rerank model. Drop it.")


def open_draft_checkpoint(config: EngineConfig, target: Checkpoint) -> Checkpoint | None:
    if not config.draft_model:
        return None
    draft = Checkpoint(config.draft_model)
    # Models of one family may pad the same vocabulary differently.
    if not math.isclose(draft.spec.vocab_size, target.spec.vocab_size, rel_tol=0.01):
        raise InputError(
            f"{draft.name} has {draft.spec.vocab_size:,} tokens and {target.name} has "
            f"{target.spec.vocab_size:,}. A draft model needs the same tokenizer."
        )
    draft.warn_of_widening(config)
    if draft.spec.recurrent:
        raise InputError(
            f"{draft.name} has recurrent layers, which a draft model cannot roll back. "
            "Choose another, or --speculative-model ngram."
        )
    if draft.spec.parameters >= target.spec.parameters:
        logger.warning("%s is no smaller than the model, so it will never be asked.", draft.name)
    return draft


def _start_executor(
    config: EngineConfig,
    checkpoint: Checkpoint,
    block_size: int,
    draft: Checkpoint | None,
    replica: int | None,
    report: ProgressCallback,
) -> tuple[Executor, ResolvedConfig]:
    if config.has_workers:
        from minivllm.distributed.executor import DistributedExecutor

        executor = DistributedExecutor(config, checkpoint, block_size, replica or 0)
        return executor, executor.config
    from minivllm.runtime.executor import LocalExecutor
    from minivllm.runtime.startup import start_runner

    runner = start_runner(config, checkpoint, block_size, report, draft.spec if draft else None)
    if runner.config.device == "cpu":
        numa.hint_at_ranks()
    return LocalExecutor(runner), runner.config


def _create_image_encoder(
    config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer | None
) -> ImageEncoder | None:
    if checkpoint.spec.image_token is None or checkpoint.spec.pooling or tokenizer is None:
        return None
    from minivllm.runtime.resolve import open_backend, open_weights
    from minivllm.vision.encoder import ImageEncoder

    if config.distributed_executor_backend == "ray" and config.device != "cpu":
        config = replace(config, device="auto", backend="auto")  # This node may have no GPU.
    ops = open_backend(config)
    return ImageEncoder(checkpoint, open_weights(config, checkpoint, ops), tokenizer, ops.device)


def _create_connector(
    config: ResolvedConfig, checkpoint: Checkpoint, core: EngineCore
) -> KVConnector | None:
    if not config.kv_store:
        return None
    executor = core.executor
    value_bytes = sum(rank.stored_block_bytes for rank in executor.ranks)
    store = kv_store.RedisStore(config.kv_store, config.kv_store_timeout, value_bytes)
    weights = executor.first_rank_rpc(_weights_digest)  # This machine may not have the weights.
    namespace = kv_store.namespace(config, checkpoint, weights, executor.block_format)
    return KVConnector(store, core.scheduler.kv, executor, namespace)


def _weights_digest(runner: ModelRunner) -> str:
    if runner.config.load_format == "dummy":
        return f"dummy {runner.config.seed}"
    return Checkpoint.configured(runner.config).weights_digest()


def _create_speculator(
    config: ResolvedConfig, target: ModelSpec, draft: Checkpoint | None
) -> Speculator | None:
    if not config.speculative_model:
        if config.num_speculative_tokens != EngineConfig.num_speculative_tokens:
            logger.warning("num_speculative_tokens does nothing without speculative_model.")
        return None
    proposer = _start_draft_model(config, target, draft) if draft else NgramProposer()
    ridge_point = CPU_RIDGE_POINT if config.device == "cpu" else GPU_RIDGE_POINT
    return Speculator(proposer, config.num_speculative_tokens, ridge_point, config.max_logit_rows)


def _start_draft_model(config: ResolvedConfig, target: ModelSpec, draft: Checkpoint) -> Proposer:
    from minivllm.runtime.draft_model import DraftModelProposer
    from minivllm.runtime.startup import start_runner

    # It takes the target's resolved options, and so its device, types and number of blocks.
    max_len = min(draft.spec.max_positions, config.max_model_len)
    options = replace(config, model=draft.name, revision=draft.commit, max_model_len=max_len)
    options = replace(options, swap_space=0, sliding_window=None)
    if config.quantization not in ONLINE_FORMATS or draft.stored_scheme:
        arithmetic = "auto" if config.arithmetic == "int8" else config.arithmetic
        options = replace(options, quantization=None, group_size=None, arithmetic=arithmetic)
    with progress("Loading the draft model", unit="layers") as report:
        runner = start_runner(options, draft, config.block_size, report)
    cost = draft.spec.parameters / target.parameters  # A decode step reads each weight once.
    return DraftModelProposer(runner, cost, min(draft.spec.vocab_size, target.vocab_size))
