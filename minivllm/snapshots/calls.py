"""Follows CPU tensors cheaply: it notes who made each, and leaves the rest to the snapshot."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, cycle, repeat
from types import CodeType, FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from minivllm.snapshots.buffers import Buffers, Frames, segment
from minivllm.snapshots.cpu import node_and_gradient, saved_names, storages_in
from minivllm.snapshots.holders_search import tracked_instances
from minivllm.snapshots.stacks import Stacks

# An operation's name, and then each frame's code and offset. A line number is slow to find.
RawStack = list[Any]
Reference = weakref.ref[torch.UntypedStorage]

_STACK = "minivllm_stack"  # A key in the metadata of an autograd node.
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)
_redispatch = getattr(torch.overrides, "redispatch_function", None)  # Older versions lack it.


class CallHistory(TorchFunctionMode):
    """Sees the tensors that torch returns to Python. It keeps no trace, and so knows no peak."""

    device_type = "cpu"
    is_cut = False

    def __init__(
        self, on_error: Callable[[BaseException], None], on_growth: Callable[[FrameType], None]
    ) -> None:
        self._on_growth = on_growth  # Called each time the number of tensors has doubled.
        self._most_tensors = 0
        self._on_error = on_error
        # torch keeps a storage's Python object for as long as the storage itself lives.
        self._made_by: dict[Reference, RawStack] = {}
        self._forget = self._made_by.pop
        self._last_backward: RawStack = []
        self.num_calls = 0
        self.num_skipped = 0  # Steps.
        # What the first step left, such as weights, is no sample of what later ones leave.
        self._early: set[Reference] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **kwargs or {})
        self.num_calls += 1
        try:
            if func in _BACKWARD:
                return self._backward(func, types, args, kwargs or {})
            result = func(*args, **kwargs) if kwargs else func(*args)
        except (RuntimeError, MemoryError) as error:
            self._on_error(error)
            raise
        if isinstance(result, torch.Tensor):
            self._note(result, func)
        elif isinstance(result, (tuple, list)) and result and isinstance(result[0], torch.Tensor):
            for item in result:
                self._note(item, func)
        return result

    def _note(self, tensor: torch.Tensor, func: Any) -> None:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # An attribute such as `grad` makes nothing.
            return
        try:
            storages = [tensor.untyped_storage()]
        except (RuntimeError, ValueError, AttributeError):
            storages = list(storages_in([tensor]))
        for storage in storages:
            reference = weakref.ref(storage, self._forget)
            if reference not in self._made_by:
                self._made_by[reference] = stack = _raw_stack(name)
                with suppress(RuntimeError):  # As in `node_and_gradient`.
                    if node := tensor.grad_fn:
                        node.metadata[_STACK] = stack  # type: ignore[index]
        if len(self._made_by) > 2 * self._most_tensors:
            self._most_tensors = len(self._made_by)
            self._on_growth(sys._getframe())

    def _backward(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self._last_backward = _raw_stack("backward")
        if _redispatch is None or any(kind is not torch.Tensor for kind in types):
            return func(*args, **kwargs)
        with self:  # Hooks and custom functions are the program's code too.
            return _redispatch(func, types, args, kwargs)

    def end_step(self) -> None:
        self.num_calls = 0
        if self._early is None:
            self._early = set(self._made_by.copy())

    def snapshot(self) -> dict[str, Any]:
        with torch._C.DisableTorchFunction():
            found = self._find_stacks()
        stacks, line_at = Stacks(), cache(_line_at)

        def resolve(stack: RawStack) -> Frames:
            places = zip(stack[1::2], stack[2::2], strict=True)
            calls = [(code.co_filename, line_at(code, at), code.co_name) for code, at in places]
            return stacks[("??", 0, stack[0]), *calls] if stack else []

        frames: dict[tuple[int, ...], Frames] = {}
        blocks = []
        for reference, stack in found.items():
            storage = reference()
            with suppress(RuntimeError):  # A fake or functional tensor's storage has no address.
                if storage is not None and storage.device.type == "cpu" and storage.nbytes():
                    key = (*map(id, stack[1::2]), *stack[::2])  # Code is slow to hash.
                    if key not in frames:
                        frames[key] = resolve(stack)
                    blocks.append((storage.data_ptr(), storage.nbytes(), frames[key]))
        buffers = Buffers()
        for address, size, block_frames in sorted(blocks, key=lambda block: block[0]):
            if address:
                buffers.add(0, address, size, block_frames)
        return {"segments": [segment(*block) for block in buffers.blocks()], "device_traces": [[]]}

    def _find_stacks(self) -> dict[Reference, RawStack]:
        """No call returns a gradient, nor what an operation saves for its backward pass."""
        tensors = tracked_instances(torch.Tensor)
        nodes, gradients = [], []
        for node, gradient in map(node_and_gradient, tensors):
            nodes.append(node)
            gradients.append(gradient)
        found: dict[Reference, RawStack] = {}
        kinds: dict[object, list[Reference]] = defaultdict(list)
        direct: list[tuple[Any, Any, RawStack]] = list(zip(tensors, nodes, repeat([])))
        for tensor, node, stack in chain(_saved_tensors(nodes), direct):
            for storage in storages_in([tensor]):
                reference = weakref.ref(storage)
                found[reference] = found.get(reference) or stack
                form = tensor.dtype, tensor.dim(), tensor.requires_grad, storage.nbytes()
                kinds[id(type(tensor)), type(node), form].append(reference)
        of_gradients = dict.fromkeys(map(weakref.ref, storages_in(gradients)), self._last_backward)
        found |= of_gradients | self._made_by.copy()
        if self._early is not None and self.num_skipped:
            _infer_stacks(found, kinds.values(), self._early | of_gradients.keys())
        return found


def _infer_stacks(
    found: dict[Reference, RawStack], kinds: Iterable[list[Reference]], early: set[Reference]
) -> None:
    """Tensors of unfollowed steps share the stacks of their like that survive followed ones."""
    for alike in kinds:
        sample = [found[one] for one in alike if found[one] and one not in early]
        unseen = [one for one in alike if not found[one]]
        found.update(zip(unseen, cycle(sample), strict=False))


def _raw_stack(operation: str) -> RawStack:
    stack: RawStack = [operation]
    frame: Any = sys._getframe(3)  # Past our own.
    while frame:
        stack += frame.f_code, frame.f_lasti
        frame = frame.f_back
    return stack


def _line_at(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


def _saved_tensors(last_nodes: list[Any]) -> Iterator[tuple[Any, Any, RawStack]]:
    """A node with no stack is inside the call that made the node after it."""
    nodes: list[tuple[Any, RawStack]] = [(node, []) for node in last_nodes]
    seen = {None}
    while nodes:
        node, stack = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        stack = node.metadata.get(_STACK, stack)
        saved = []
        for name in saved_names(node.__class__):
            with suppress(RuntimeError):  # A backward pass has freed the tensor.
                value = getattr(node, name)
                values = value if isinstance(value, tuple) else (value,)
                saved += [getattr(item, "data", None) for item in values]
        # A hook may have packed a tensor into a tuple, as `save_on_cpu` does.
        for value in saved:
            for item in value if isinstance(value, (tuple, list)) else (value,):
                if isinstance(item, torch.Tensor):
                    yield item, node, stack
        nodes += ((earlier, stack) for earlier, _ in node.next_functions)
