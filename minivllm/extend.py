"""What an extension builds on. docs/extending.md lists the parts of each that are kept working."""

from minivllm.core.policies import Policy
from minivllm.core.request import Request
from minivllm.model.families.llama import llama as llama_spec
from minivllm.model.spec import ModelSpec, WeightNames
from minivllm_kernels.operands import Batch, KVCache
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.reference_cache import Context, contexts

__all__ = [
    "Batch",
    "Context",
    "KVCache",
    "ModelSpec",
    "Policy",
    "ReferenceBackend",
    "Request",
    "WeightNames",
    "contexts",
    "llama_spec",
]
