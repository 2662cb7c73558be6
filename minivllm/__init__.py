"""A compact LLM inference engine. The names in `__all__` are its whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minivllm._version import __version__ as __version__
from minivllm.config.engine_config import EngineConfig
from minivllm.errors import GenerationError, InputError
from minivllm.lora.request import LoRARequest
from minivllm.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    StreamChunk,
)
from minivllm.sampling_params import (
    BeamSearchParams,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
)

if TYPE_CHECKING:
    from minivllm.llm import LLM
    from minivllm.profiling.session import Profile, profile
    from minivllm.records.dataframe import load_records
    from minivllm.snapshots.recorder import MemoryRecorder, memory_snapshot

__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineConfig",
    "GenerationError",
    "InputError",
    "LoRARequest",
    "Logprob",
    "MemoryRecorder",
    "PoolingParams",
    "Profile",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StreamChunk",
    "StructuredOutputsParams",
    "load_records",
    "memory_snapshot",
    "profile",
]

# These bring in torch or pandas, which are slow to import and which many commands never need.
_LAZY = {
    "LLM": "minivllm.llm",
    "load_records": "minivllm.records.dataframe",
    "MemoryRecorder": "minivllm.snapshots.recorder",
    "memory_snapshot": "minivllm.snapshots.recorder",
    "Profile": "minivllm.profiling.session",
    "profile": "minivllm.profiling.session",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'minivllm' has no attribute {name!r}")
