"""The engine's options. Each field is an `LLM` keyword, a flag, and a key of a YAML file."""

from __future__ import annotations

import os
import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from minivllm.config.server_options import ServerOptions
from minivllm.config.vllm_keywords import as_engine_options, with_server_names
from minivllm.config.yaml_file import read_options
from minivllm.errors import InputError
from minivllm.utils.entry_points import choice_or_extension
from minivllm.utils.options import (
    SIZE,
    SWITCH,
    OptionType,
    choice,
    integer,
    number,
    number_or_word,
    option,
    refuse_unknown,
    require,
    text,
    token_count,
    validate,
)
from minivllm.utils.units import parse_size

STORE_PASSWORD_VARIABLE = "MINIVLLM_KV_STORE_PASSWORD"
MAX_THREADS = 256  # The C kernels' thread pool has room for this many.
MAX_BLOCK_SIZE = 256
SCHEDULING_POLICIES = ("fcfs", "priority", "fair", "sjf", "ljf", "throughput")
EVICTION_POLICIES = ("lru", "lfu", "arc", "hybrid")
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "fp8": 1}

_SPELLINGS = {"float": "float32", "fp32": "float32", "bf16": "bfloat16"}
_SPELLINGS |= {"half": "float16", "fp16": "float16", "fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}
_DTYPE = choice("auto", "float32", "bfloat16", "float16", **_SPELLINGS)
_QUANTIZATION = choice(
    "none", "int8", "int4", "fp8", "awq", "gptq", "mixed", "compressed-tensors", "gguf", "mxfp4"
)


def _group_size(value: Any) -> int:
    size = integer(16, 1 << 16).convert(value)
    return require(size % 16 == 0, size)


POLICY = choice_or_extension("policies", *SCHEDULING_POLICIES)


def _store_url(value: Any) -> str:
    parts = urlsplit(value)
    is_tcp = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    return str(require(is_tcp and re.fullmatch(r"/?\d*", parts.path) and not parts.query, value))


_STORE = OptionType(
    "a URL such as redis://127.0.0.1:6379", lambda url: _store_url(str(url)), str, "URL"
)
_RANKS = integer(1, 1024)
GROUP_SIZE = OptionType("a multiple of 16", _group_size, int, "N")


def _gibibytes(value: Any) -> float:
    if isinstance(value, str):
        value = float(value) if re.fullmatch(r"[\d.\s]+", value) else parse_size(value) / 2**30
    return number(0, 1 << 40).convert(value)


_GIBIBYTES = OptionType("a size such as 512MiB, or a number of GiB", _gibibytes, str, "SIZE")
_BLOCK_SIZE = OptionType(
    f"a whole number from 1 to {MAX_BLOCK_SIZE}, or auto",
    lambda value: value if value == "auto" else integer(1, MAX_BLOCK_SIZE).convert(value),
    number_or_word,
    "N|auto",
)
_MODEL_LEN = replace(  # vLLM's -1 and auto leave the choice to the engine.
    token_count(2),
    convert=lambda value: None if value in (-1, "auto") else token_count(2).convert(value),
)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        text("NAME"),
        "A hub name, a folder, a GGUF file, or owner/repo:Q4_K_M.",
    )
    revision: str | None = option(
        None, text("NAME"), "A branch, tag or commit of a hub model; main if unset."
    )
    load_format: str = option(
        "auto",
        choice("auto", "safetensors", "gguf", "dummy"),
        "auto, safetensors, gguf, or dummy for random weights from config.json alone.",
    )
    runner: str = option(
        "auto",
        choice("auto", "generate", "pooling"),
        "generate for text, or pooling for embeddings and scores; auto goes by the model's files.",
    )
    convert: str = option(
        "auto", choice("auto", "none", "embed"), "embed is vLLM's other way to ask for pooling."
    )
    generation_config: str = option(
        "none",
        choice("none", "auto", vllm="none"),
        "auto makes the model's own sampling settings the defaults; none leaves them out.",
    )
    dtype: str = option(
        "auto",
        _DTYPE,
        "Type of the weights: float32, bfloat16, float16, or auto for the stored one.",
    )
    quantization: str | None = option(
        None,
        _QUANTIZATION,
        "Round the weights to int8, int4 or fp8 as they load. A quantised checkpoint needs none.",
    )
    group_size: int | None = option(
        None,
        GROUP_SIZE,
        "Inputs that share a scale; up to 128 for int4 and all for 8 bits if unset.",
    )
    kv_cache_dtype: str = option(
        "auto",
        choice("auto", *ITEM_BYTES, **_SPELLINGS),
        "Type of cached keys and values: as --dtype, int8 or fp8; auto is as wide as --dtype.",
    )
    arithmetic: str = option(
        "auto",
        choice("auto", "float32", "bfloat16", "int16", "int8", **_SPELLINGS),
        "What the cpu back end multiplies in; auto is int8, int16 or bfloat16 where faster.",
    )
    device: str = option("auto", text("NAME"), "cpu, cuda or cuda:N; auto takes a GPU if present.")
    backend: str = option(
        "auto",
        choice_or_extension("backends", "auto", "cpu", "triton", "reference"),
        "Kernels: cpu, triton, reference or an extension; auto takes the device's fastest.",
    )
    threads: int | None = option(
        None, integer(1, MAX_THREADS), "CPU threads; one per usable core if unset."
    )
    block_size: int | Literal["auto"] = option(
        16, _BLOCK_SIZE, "Tokens in a KV block, from 1 to 256; auto chooses by --length-history."
    )
    length_history: str | None = option(
        None, text("FILE"), "Add the lengths that are served to a histogram in this file."
    )
    scheduling_policy: str = option(
        "fcfs",
        POLICY,
        "Order of admission: fcfs, priority, fair, sjf, ljf, throughput or an extension.",
    )
    ageing_seconds: float = option(
        30.0, number(0), "A request that has waited this long gets a turn under any policy."
    )
    max_num_seqs: int = option(256, integer(1, 1 << 16), "Most requests in one step.")
    max_num_batched_tokens: int | None = option(
        None,
        token_count(1, 1 << 20),
        "Most tokens in one step; 512 on a CPU and 8192 on a GPU if unset.",
    )
    max_model_len: int | None = option(
        None,
        _MODEL_LEN,
        "Context length: most tokens in a prompt and its output; the model's own if unset.",
    )
    sliding_window: int | None = option(
        None, integer(1), "Tokens that every layer looks back over; the model's own if unset."
    )
    enable_prefix_caching: bool = option(True, SWITCH, "Reuse the KV of prompts that start alike.")
    mamba_block_size: int = option(
        256, integer(1), "Tokens between the recurrent states that the prefix cache keeps."
    )
    eviction_policy: str = option(
        "hybrid",
        choice(*EVICTION_POLICIES),
        "Which cached block is evicted: lru, lfu, arc or hybrid.",
    )
    swap_space: float = option(
        0.0, _GIBIBYTES, "Space for evicted KV blocks, such as 512MiB; a bare number is GiB."
    )
    swap_dir: str | None = option(
        None, text("FOLDER"), "Where a CPU's swap file goes; the cache folder if unset."
    )
    kv_cache_memory: int | None = option(
        None, SIZE, "Size of the KV pool, such as 4GiB; up to 2GiB on a CPU if unset."
    )
    num_kv_blocks: int | None = option(None, integer(1), "Size of the KV pool in blocks.")
    gpu_memory_utilization: float = option(
        0.9,
        number(0, 1, above=True),
        "Share of a GPU's memory to use, if the pool's size is unset.",
    )
    enforce_eager: bool = option(
        False, SWITCH, "Launch every kernel from Python, with no CUDA graphs and no CPU graphs."
    )
    compile: bool = option(
        False,
        SWITCH,
        "Use torch.compile between attentions; on a CPU, with the reference back end.",
    )
    speculative_model: str | None = option(
        None, text("NAME"), "Speculative decoding: ngram, or a draft model with the same tokenizer."
    )
    num_speculative_tokens: int = option(
        7, integer(1, 32), "Most draft tokens for a request in one step."
    )
    enable_lora: bool = option(
        False, SWITCH, "Check at start-up that LoRA adapters can run. They also load without it."
    )
    max_lora_rank: int | None = option(None, integer(1), "Refuse adapters of a higher rank.")
    max_loras: int | None = option(
        None, integer(1), "vLLM's limit, which is not needed: any number of adapters share a step."
    )
    tensor_parallel_size: int = option(1, _RANKS, "Ranks that each layer is divided among.")
    pipeline_parallel_size: int = option(1, _RANKS, "Stages that the layers are divided into.")
    data_parallel_size: int = option(1, _RANKS, "Replicas behind `serve`. Other commands run one.")
    enable_expert_parallel: bool = option(
        False, SWITCH, "Give each tensor rank some experts whole, not a slice of all."
    )
    distributed_executor_backend: str = option(
        "mp", choice("mp", "ray"), "What starts the workers: mp on this machine, or ray."
    )
    ray_address: str | None = option(
        None,
        text("HOST:PORT"),
        "A Ray cluster to join, or auto; RAY_ADDRESS, or else a local one, if unset.",
    )
    worker_timeout: float = option(
        60.0,
        number(0, above=True),
        "Seconds that a step may take before its worker counts as hung.",
    )
    kv_store: str | None = option(None, _STORE, "Share prompts' KV through Redis or Valkey.")
    kv_store_timeout: float = option(
        0.5, number(0, 60, above=True), "Seconds that a request may wait for that store."
    )
    seed: int = option(0, integer(), "Seeds dummy weights, and requests with no seed of their own.")

    def __post_init__(self) -> None:
        validate(self)
        if self.quantization == "none":  # With this word, a flag can override a file.
            object.__setattr__(self, "quantization", None)
        if self.kv_store and urlsplit(self.kv_store).password:
            raise InputError(
                f"Records keep kv_store, so put its password in {STORE_PASSWORD_VARIABLE}."
            )
        if self.kv_store and not self.enable_prefix_caching:
            raise InputError("kv_store holds cached prefixes. Leave enable_prefix_caching on.")
        if (self.runner, self.convert) == ("generate", "embed"):
            raise InputError("convert embed needs the pooling runner. Drop one of the two.")
        if self.ray_address and self.distributed_executor_backend != "ray":
            raise InputError("ray_address needs --distributed-executor-backend ray.")
        if self.has_workers and (self.compile or self.draft_model):
            raise InputError("compile and draft models run only in one process. Drop them.")
        if self.kv_cache_memory is not None and self.num_kv_blocks is not None:
            raise InputError("kv_cache_memory and num_kv_blocks both size the KV pool. Give one.")
        if self.enable_lora:
            self.check_lora()

    def check_lora(self) -> None:
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "compile"):
            if getattr(self, name) != getattr(EngineConfig, name):
                raise InputError(f"LoRA adapters do not run with {name}. Drop it, or merge them.")

    @property
    def asked_runner(self) -> str:
        return "pooling" if self.convert == "embed" else self.runner

    @property
    def has_workers(self) -> bool:
        """Whether the model runs in other processes than this."""
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size
        return max(sizes) > 1 or self.distributed_executor_backend == "ray"

    def on_one_device(self) -> EngineConfig:
        """The same options without parallelism or a KV store."""
        return replace(self, **{name: getattr(EngineConfig, name) for name in _DISTRIBUTED})

    @property
    def requested(self) -> EngineConfig:
        """What the user asked for. It differs only for the config of a running engine."""
        return self

    @property
    def preferred_device(self) -> str:
        return "cpu" if (self.backend, self.device) == ("cpu", "auto") else self.device

    @property
    def draft_model(self) -> str | None:
        return None if self.speculative_model == "ngram" else self.speculative_model

    @property
    def max_logit_rows(self) -> int:
        """Upper bound on rows sampled per step: one per request and draft token."""
        if not self.speculative_model:
            return self.max_num_seqs
        # However few slots there are, a few requests must have room to draft.
        return max(self.max_num_seqs, 4 * (1 + self.num_speculative_tokens))

    def swap_blocks(self, block_bytes: int) -> int:
        size = round(self.swap_space * 2**30)
        if 0 < size < block_bytes:
            raise InputError(
                f"swap_space is less than one block of {block_bytes:,} bytes. Raise it."
            )
        return size // block_bytes

    def changes(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {
            name: value
            for name, value in asdict(self).items()
            if value != getattr(EngineConfig, name)
        }

    @classmethod
    def load(
        cls, base: EngineConfig | str | os.PathLike[str] | None = None, /, **options: Any
    ) -> EngineConfig:
        """The options of a YAML file or of another config, overridden by the keywords."""
        refuse_unknown(options, (field.name for field in fields(cls)), "engine option")
        if isinstance(base, EngineConfig):
            stored = asdict(base.requested)  # Resolved values may not suit the new options.
        else:
            stored = {} if base is None else read_config_file(Path(base))[0]
        if options.keys() & _POOL_SIZES:
            stored = {name: value for name, value in stored.items() if name not in _POOL_SIZES}
        return cls(**stored | options)


def read_config_file(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The engine's options and the server's. One file describes a deployment to every command."""
    return _split(**read_options(path, _split))


def _split(**options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    options = with_server_names(options)
    server_names = [field.name for field in fields(ServerOptions)]
    server = {name: options.pop(name) for name in server_names if name in options}
    engine = as_engine_options(options)
    refuse_unknown(
        engine, [*(field.name for field in fields(EngineConfig)), *server_names], "option"
    )
    EngineConfig(**engine)
    ServerOptions(**server)
    return engine, server


_POOL_SIZES = {"kv_cache_memory", "num_kv_blocks"}
_DISTRIBUTED = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "kv_store"),
    *("enable_expert_parallel", "distributed_executor_backend", "ray_address"),
)
