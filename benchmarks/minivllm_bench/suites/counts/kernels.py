"""Counts every kernel that is launched: torch's, the C kernels and Triton's."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from minivllm.records.schemas.counts import KERNEL_COUNTS
from minivllm_bench.suites.counts import c_jobs

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
# These touch only a part of their first operand, which may be the whole KV pool.
_GATHERS = ("index", "index_select", "embedding", "gather")
_SCATTERS = ("index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_")


class KernelCounter(TorchDispatchMode):
    def __init__(self, kv_pool: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kv_pool = _storage(kv_pool)
        self._kernels: dict[str, Counter[str]] = defaultdict(Counter)

    def by_kernel(self) -> dict[str, dict[str, int]]:
        kernels = sorted(self._kernels.items())
        return {name: {key: counts[key] for key in KERNEL_COUNTS} for name, counts in kernels}

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A back end that is not in use was never imported.
            if isa := sys.modules.get("minivllm_kernels.cpu.isa"):
                stack.enter_context(patch.object(isa.Isa, "run", self._c_run(isa.Isa.run)))
            if gpu := sys.modules.get("minivllm_kernels.gpu.backend"):
                launch = self._triton_launch(gpu.TritonBackend.launch)
                stack.enter_context(patch.object(gpu.TritonBackend, "launch", launch))
            stack.enter_context(self)
            yield

    def _launched(self, name: str, flops: int, num_bytes: int) -> None:
        self._kernels[name].update(kernel_launches=1, operations=flops, bytes=num_bytes)

    def _c_run(self, run: Any) -> Any:
        def counted(isa: Any, threads: int, program: bytes, log: Any = None) -> None:
            for name, packed, job in c_jobs.split(program):
                run(isa, threads, packed, log)
                self._launched(name, *c_jobs.work_of(name, job))

        return counted

    def _triton_launch(self, launch: Any) -> Any:
        def counted(ops: Any, kernel: Any, grid: Any, args: Any, **constants: Any) -> None:
            with _disable_current_modes():
                launch(ops, kernel, grid, args, **constants)  # The interpreter calls torch.
            operands = [one for one in _tensors(args) if _storage(one) != self._kv_pool]
            self._launched(f"triton.{kernel.fn.__name__}", 0, _nbytes(operands))

        return counted

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and torch._dynamo takes seconds to import.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # Such as `linear` and `contiguous` are counted as the kernels that they run.
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)

        operation = func.overloadpacket.__name__
        name = f"torch.{operation}"
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        held = set(map(_storage, inputs))
        new = [tensor for tensor in outputs if tensor.numel() and _storage(tensor) not in held]
        if new:
            self._kernels[name].update(allocations=len(new), allocated_bytes=_nbytes(new))
        is_view = outputs and not new and not func._schema.is_mutable
        if not is_view and "empty" not in operation:
            flops = _flops(func, operation, inputs, outputs)
            self._launched(name, flops, _bytes_moved(operation, inputs, outputs))
        return result


def _flops(func: Any, operation: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if operation.removesuffix("_") in _MATMULS:
        left = inputs[1] if "add" in operation else inputs[0]
        return 2 * outputs[0].numel() * left.shape[-1]
    if "scaled_dot_product" in operation:
        queries, keys = inputs[:2]
        return 4 * queries.numel() * keys.shape[-2]
    is_arithmetic = {torch.Tag.pointwise, torch.Tag.reduction} & set(func.tags)
    if (is_arithmetic and operation != "clone") or "softmax" in operation:
        return max(tensor.numel() for tensor in inputs + outputs)
    return 0


def _bytes_moved(operation: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if operation in _GATHERS:
        return _nbytes(inputs[1:]) + 2 * _nbytes(outputs)
    if operation in _SCATTERS:
        return _nbytes(inputs[1:]) + _nbytes(inputs[-1:])
    return _nbytes(inputs[1:] if operation == "copy_" else inputs) + _nbytes(outputs)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _nbytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
