"""What a tensor refers to where the garbage collector cannot see: its storage, grad and graph.

Everything is read through torch's own base class, so no method of a subclass runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from minivllm.snapshots.cpu import _SPARSE_COMPONENTS, saved_names

Shape = tuple[tuple[int, ...], str]  # With the dtype.

Tensor: Any = torch._C.TensorBase


@contextmanager
def without_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _get(tensor: object, name: str) -> Any:
    return getattr(Tensor, name).__get__(tensor)


def grad_of(tensor: object) -> object:
    with suppress(RuntimeError):
        if _get(tensor, "is_leaf") or _get(tensor, "retains_grad"):  # torch warns for any other.
            return _get(tensor, "grad")
    return None


def held_by_graph(tensor: object, seen: set[object]) -> Iterator[list[object]]:
    """What each node of the tensor's graph keeps, but for the nodes in `seen`."""
    nodes = []
    with suppress(RuntimeError):  # A view whose base was changed in place may refuse.
        nodes.append(_get(tensor, "grad_fn"))
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            with suppress(RuntimeError):
                nodes += (earlier for earlier, _ in node.next_functions)
            yield list(_held_by_node(node))


def _held_by_node(node: Any) -> Iterator[object]:
    if issubclass(type(node), torch.autograd.function.BackwardCFunction):
        yield node  # The `ctx` of a custom function, which may have attributes.
    elif type(node).__name__ == "AccumulateGrad":
        yield node.variable
    for name in saved_names(node.__class__):
        with suppress(RuntimeError):  # A backward pass has freed the tensor.
            saved = getattr(node, name)
            for tensor in saved if type(saved) is tuple else (saved,):
                yield getattr(tensor, "data", None)


def storages(tensor: object) -> Iterator[tuple[int, int, bool, Shape]]:
    """The address and size of each, whether the tensor is only a part of it, and its shape."""
    with suppress(RuntimeError, ValueError):  # Fake, wrapper, MKL-DNN and lazy tensors show none.
        components = _SPARSE_COMPONENTS.get(_get(tensor, "layout"), ())
        for part in [getattr(Tensor, name)(tensor) for name in components] or [tensor]:
            storage = Tensor.untyped_storage(part)
            if storage.device.type == "meta" or not (address := storage.data_ptr()):
                continue
            size, dtype = storage.nbytes(), _get(part, "dtype")
            is_view = Tensor.numel(part) * dtype.itemsize < size
            whole = _get(part, "_base") if is_view else part
            shape = (size // dtype.itemsize,) if whole is None else tuple(Tensor.size(whole))
            dtype = dtype if whole is None else _get(whole, "dtype")
            yield address, size, is_view, (shape, str(dtype).removeprefix("torch."))
