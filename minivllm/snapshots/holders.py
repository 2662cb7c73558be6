"""Says who holds each block of a snapshot, and finds the NumPy arrays that torch cannot see."""

import contextlib
import gc
import heapq
import sys
import tracemalloc
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from mmap import mmap
from operator import itemgetter
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from minivllm.snapshots.buffers import segment
from minivllm.snapshots.holders_names import Chain, Names, Step, own_step
from minivllm.snapshots.holders_roots import namespaces
from minivllm.snapshots.holders_search import (
    OutOfTimeError,
    Search,
    array_class,
    class_name,
    tensor_class,
    torch_reader,
)
from minivllm.snapshots.python_heap import addresses_by_stack, traced_stack
from minivllm.snapshots.source import read_source

SEARCH_SECONDS = 3.0  # Of CPU time. Naming what was found may take as long again.
MIN_MISSING_BYTES = 256 << 10
MAX_CONTAINERS = 100
FIRST_ARRAY_ADDRESS = 3 << 61  # Past every real address, and those of `python_heap`.
_SIZED = frozenset(map(id, (str, bytes, bytearray, int, float, list, tuple, dict, set)))
_basic_size = vars(type)["__basicsize__"].__get__

Shape = tuple[tuple[int, ...], str]  # With the dtype.


class _Block(NamedTuple):
    address: int
    end: int
    device: int
    has_frames: bool


@dataclass
class _Holder:
    """All that one chain holds, of one kind, on one device."""

    lengths: list[int | None]  # The longest container met at each step.
    addresses: list[int] = field(default_factory=list)
    num_bytes: int = 0
    count: int = 0
    shapes: Counter[Shape] = field(default_factory=Counter)


def describe(
    snapshot: dict[str, Any],
    *,
    count_arrays: bool = False,
    has_arrays: bool = False,
    arrays: Iterable[tuple[int, int]] | None = None,
    ended_frames: Iterable[FrameType] = (),
    seconds: float = SEARCH_SECONDS,
) -> dict[str, Any]:
    """The keys that this adds to the snapshot's metadata.

    With `count_arrays`, the arrays of each holder are also added to the snapshot as a segment.
    `has_arrays` says that its segments include them already.
    Given the address and size of all `arrays`, it searches libraries only if much is missing.
    The variables of `ended_frames` are named like those of running ones.
    """
    state = "not yet collected" if program_collects() else "gc is disabled"
    with _quietly(), contextlib.closing(_Inventory(snapshot, ended_frames, seconds)) as found:
        found.fill(count_arrays, f"reference cycle ({state})", arrays)
        metadata = found.metadata(add_arrays=count_arrays and not has_arrays)
    counted = count_arrays or has_arrays
    return metadata | {"source": read_source(snapshot), "arrays_are_counted": counted}


def add_rank(metadata: dict[str, Any], of_rank: dict[str, Any], device: int) -> None:
    """A worker's snapshot becomes one more device."""
    metadata["holders"] += [entry | {"device": device} for entry in of_rank["holders"]]
    metadata["shapes"] += [entry | {"device": device} for entry in of_rank["shapes"]]
    metadata["source"] += of_rank["source"]
    metadata["search_gave_up"] |= of_rank["search_gave_up"]


def program_collects() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """No subclass or mode sees a call, and no collection frees a cycle that the program has."""
    reader = torch_reader()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with reader.without_modes() if reader else contextlib.nullcontext():
            yield
    finally:
        if was_enabled:
            gc.enable()


class _Inventory:
    def __init__(
        self, snapshot: dict[str, Any], frames: Iterable[FrameType], seconds: float
    ) -> None:
        self._snapshot = snapshot
        self._search = Search(namespaces(list(frames)), [snapshot], seconds)
        self._names = Names(self._search)
        self._seconds = seconds
        self._blocks = sorted(_live_blocks(snapshot))
        self._starts = [block.address for block in self._blocks]
        self._unclaimed = set(self._blocks)
        self._holders: dict[tuple[str, int, tuple[str, ...]], _Holder] = {}
        self._shapes: dict[tuple[int, Shape], list[int]] = defaultdict(list)
        self._array_addresses: set[int] = set()
        self._heap_addresses = addresses_by_stack(snapshot["segments"])
        self._num_tensors = self._num_arrays = 0  # That have been named.
        self._gave_up = False

    def fill(self, everywhere: bool, cycle: str, arrays: Iterable[tuple[int, int]] | None) -> None:
        """Libraries are most of the heap, so they are searched only if there is a reason."""
        search = self._search
        with self._in_time():
            search.from_users_code()
        with self._in_time():
            self._name_containers()
            if self._gave_up:
                search.only_graphs()
        with self._in_time():
            self._name_found(with_arrays=True)
        # tracemalloc makes the search several times slower.
        is_sparing = arrays is not None or (tracemalloc.is_tracing() and not everywhere)
        if is_sparing and not self._misses_much(arrays or ()):
            return
        if self._gave_up or not (everywhere or any(one.has_frames for one in self._unclaimed)):
            return
        with self._in_time():
            search.from_libraries()
            search.from_unreached(self._own_objects(), cycle)
        with self._in_time():
            self._name_found(with_arrays=everywhere)
        if not self._gave_up:
            # Python itself freezes a few hundred objects.
            is_frozen = gc.get_freeze_count() > 1000
            text = "a reference cycle that gc.freeze() hides, or " * is_frozen + "native code"
            for block in sorted(self._unclaimed):
                self._claim(block, (Step(text),), None)

    def _misses_much(self, arrays: Iterable[tuple[int, int]]) -> bool:
        missing = sum(one.end - one.address for one in self._unclaimed if one.has_frames)
        for address, size in arrays:
            if address not in self._array_addresses and not self._overlapping(address, size):
                missing += size
        return missing > MIN_MISSING_BYTES

    def _own_objects(self) -> list[object]:
        segments = self._snapshot["segments"]
        lists = [segments, *self._snapshot["device_traces"], *map(itemgetter("blocks"), segments)]
        entries = [entry for one in lists for entry in one]
        return [self, *vars(self).values(), *lists, *entries]

    def close(self) -> None:
        """The search is in a cycle with its own methods, and would keep the whole heap alive."""
        vars(self._search).clear()

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            yield
        except OutOfTimeError:
            # What has been found is still worth its name. At most three stages follow.
            self._search.deadline += self._seconds / 4
            self._gave_up = True

    def _name_found(self, with_arrays: bool) -> None:
        tensors = self._search.tensors[self._num_tensors :]
        arrays = self._search.arrays[self._num_arrays :]
        self._num_tensors += len(tensors)
        self._num_arrays += len(arrays)
        reader, views = torch_reader(), []
        for tensor in tensors:
            self._search.check_time()
            for address, size, is_view, shape in reader.storages(tensor):
                if is_view:
                    views.append((tensor, address, size, shape))
                else:
                    self._claim_range(tensor, address, size, shape, own_step(tensor))
        for array in arrays:
            self._search.check_time()
            self._name_array(array, is_listed=with_arrays)
        # A view is the holder only if nothing holds the whole.
        for tensor, address, size, shape in views:
            self._search.check_time()
            self._claim_range(tensor, address, size, shape, Step("view"), own_step(tensor))

    def _name_array(self, array: object, is_listed: bool) -> None:
        ndarray = array_class()
        base = ndarray.base.__get__(array)
        if type(base) is memoryview:
            with contextlib.suppress(ValueError):  # It was released.
                base = base.obj
        # The search goes on to such a base. The pages of a mapped file are not allocated.
        if issubclass(type(base), (ndarray, tensor_class(), mmap)):
            return
        plain = ndarray.view(array, type=ndarray)
        address, size = plain.__array_interface__["data"][0], plain.nbytes
        if not size or address in self._array_addresses:
            return
        self._array_addresses.add(address)
        shape = plain.shape, class_name(plain.dtype.type).removesuffix("_")
        self._claim_range(array, address, size, shape, own_step(array))
        for block in self._overlapping(address, size):  # A tensor counts these bytes already.
            size -= min(block.end, address + plain.nbytes) - max(block.address, address)
        if size > 0 and is_listed:
            holder = self._holder("arrays", 0, (*self._names.chain_to(array), own_step(array)))
            holder.num_bytes += size
            holder.count += 1
            holder.shapes[shape] += 1
            # With `python_heap`, the segment of the stack that made the array has its bytes.
            if traced := self._heap_addresses.pop(traced_stack(array), None):
                holder.addresses.append(traced)
                self._shapes[0, shape].append(traced)

    def _name_containers(self) -> None:
        longest = heapq.nlargest(MAX_CONTAINERS, self._search.containers, key=itemgetter(0))
        for length, container in longest:
            if not self._names.is_namespace(container):
                chain = (*self._names.chain_to(container), own_step(container))
                holder = self._holder("objects", 0, chain)
                holder.num_bytes += _estimated_size(container)
                holder.count += length

    def _overlapping(self, address: int, size: int) -> list[_Block]:
        first = max(0, bisect_right(self._starts, address) - 1)
        near = self._blocks[first : bisect_left(self._starts, address + size)]
        return [block for block in near if block.end > address]

    def _claim_range(self, by: object, address: int, size: int, shape: Shape, *last: Step) -> None:
        for block in self._overlapping(address, size):
            if block in self._unclaimed:
                self._claim(block, (*self._names.chain_to(by), *last), shape)

    def _claim(self, block: _Block, chain: Chain, shape: Shape | None) -> None:
        self._unclaimed.remove(block)
        holder = self._holder("tensors", block.device, chain)
        holder.addresses.append(block.address)
        holder.num_bytes += block.end - block.address
        holder.count += 1
        if shape:
            self._shapes[block.device, shape].append(block.address)

    def _holder(self, kind: str, device: int, chain: Chain) -> _Holder:
        texts, lengths = zip(*chain, strict=True)
        if (holder := self._holders.get((kind, device, texts))) is None:
            holder = self._holders[kind, device, texts] = _Holder(list(lengths))
        holder.lengths = [
            new if old is None or (new or 0) > old else old
            for old, new in zip(holder.lengths, lengths, strict=True)
        ]
        return holder

    def metadata(self, add_arrays: bool) -> dict[str, Any]:
        address = FIRST_ARRAY_ADDRESS
        holders = []
        for (kind, device, texts), holder in self._holders.items():
            if kind == "arrays" and add_arrays:
                self._snapshot["segments"].append(segment(address, holder.num_bytes, []))
                holder.addresses.append(address)
                self._shapes[device, holder.shapes.most_common(1)[0][0]].append(address)
                address += holder.num_bytes
            holders.append(
                {"kind": kind, "device": device, "steps": list(texts), "lengths": holder.lengths}
                | {"addresses": holder.addresses, "bytes": holder.num_bytes, "count": holder.count}
            )
        shapes = [
            {"device": device, "shape": list(shape), "dtype": dtype, "addresses": addresses}
            for (device, (shape, dtype)), addresses in self._shapes.items()
        ]
        return {"holders": holders, "shapes": shapes, "search_gave_up": self._gave_up}


def _live_blocks(snapshot: dict[str, Any]) -> Iterator[_Block]:
    for one in snapshot["segments"]:
        address = one["address"]
        for block in one["blocks"]:
            if block["state"] == "active_allocated" and address < 1 << 60:
                yield _Block(address, address + block["size"], one["device"], bool(block["frames"]))
            address += block["size"]


def _estimated_size(container: object, depth: int = 3) -> int:
    """From a few of its items. Only built-in types are asked their size, which runs no code."""
    cls = type(container)
    if issubclass(cls, (tensor_class(), array_class(), type, ModuleType, FunctionType)):
        return 0
    size = sys.getsizeof(container) if id(cls) in _SIZED else _basic_size(cls)
    items = gc.get_referents(container) if depth else []
    sample = list(islice(items, 0, None, len(items) // 4 + 1))
    sampled = sum(_estimated_size(item, depth - 1) for item in sample)
    return size + sampled * len(items) // (len(sample) or 1)
