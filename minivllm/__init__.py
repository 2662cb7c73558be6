"""A compact LLM inference engine. The names in `__all__` are its whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minivllm.config import EngineConfig
from minivllm.outputs import CompletionOutput, GenerationError, Logprob, RequestOutput, StreamChunk
from minivllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from minivllm.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineConfig",
    "GenerationError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StreamChunk",
]


def __getattr__(name: str) -> Any:
    # LLM brings in torch, which takes seconds and which many commands never need.
    if name == "LLM":
        return import_module("minivllm.llm").LLM
    raise AttributeError(f"module 'minivllm' has no attribute {name!r}")
