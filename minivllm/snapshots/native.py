"""Follows malloc and mmap with memray, which sees inside torch's operations and C libraries."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from minivllm.errors import InputError
from minivllm.snapshots.buffers import segment
from minivllm.snapshots.native_ctypes import visible_to_memray
from minivllm.snapshots.resident_heaps import Range
from minivllm.snapshots.stacks import OUR_FOLDER, Call, Stacks

MIN_SCRATCH = 64 << 10
MAX_SCRATCH_STACKS = 100
_FIRST_ADDRESS = 3 << 61  # Past every real address, and past those of Python's objects.
_PYTHON_ARENA = 1 << 20  # Python maps this much at a time, for whichever line fills the last.
_MAX_FRAMES = 32
_BYTES_PER_BLOCK = 170  # An entry of a dict, a tuple and two integers.
_MALLOC = ("??", 0, "malloc")  # The form of a native frame.
_IMPORTS = ("<imports>", 1, "<module>")

_Stack = tuple[Call, ...]  # Innermost first.


class NativeMemory(NamedTuple):
    ranges: list[Range]  # What is live, and is no tensor.
    segments: list[dict[str, Any]]  # The same, with one segment for each stack.
    scratch: list[dict[str, Any]]  # For each stack, the largest block that it has freed again.
    own_bytes: int


def require_memray() -> Any:
    try:
        import memray
    except ImportError:
        raise InputError("--native needs memray. Run: pip install 'minivllm[native]'") from None
    return memray


class NativeHistory:
    """memray's file is whole only once it is closed, so each snapshot starts another."""

    def __init__(self) -> None:
        self._memray = require_memray()
        self._live: dict[int, tuple[int, _Stack]] = {}  # By address.
        self._scratch: Counter[_Stack] = Counter()
        self._stacks: dict[_Stack, _Stack] = {}
        self._calls: dict[Call, Call] = {}
        self._frames = Stacks()
        self._num_files = 0
        self._cleanup = ExitStack()

    def start(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="minivllm-native-")
        self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        try:
            self._start_file()
        except RuntimeError as error:
            self._cleanup.close()
            raise InputError(f"memray cannot start: {error}. Drop --native.") from None
        self._cleanup.enter_context(visible_to_memray())

    def stop(self) -> None:
        self._tracker.__exit__(None, None, None)
        self._cleanup.close()

    def snapshot(self, tensors: Collection[Range], counted: Collection[int]) -> NativeMemory:
        """`tensors` are all that the trace knows, and `counted` the addresses in other segments."""
        self._tracker.__exit__(None, None, None)
        finished = self._file
        self._start_file()  # At once, so that other threads' frees are not missed.
        own_bytes = _BYTES_PER_BLOCK * len(self._live)  # As the process's totals were read.
        self._apply(finished, tensors)
        finished.unlink()
        ranges = []
        sizes: Counter[_Stack] = Counter()
        for address, (size, stack) in self._live.items():
            if address not in counted:
                ranges.append((address, size))
                sizes[stack] += size
        segments = []
        address = _FIRST_ADDRESS
        for stack, size in sizes.items():
            segments.append(segment(address, size, self._frames[stack]))
            address += size
        largest = self._scratch.most_common(MAX_SCRATCH_STACKS)
        scratch = [{"size": size, "frames": self._frames[stack]} for stack, size in largest]
        return NativeMemory(ranges, segments, scratch, own_bytes)

    def _start_file(self) -> None:
        self._num_files += 1
        self._file = Path(self._folder, f"{self._num_files}.bin")
        destination = self._memray.FileDestination(self._file, compress_on_exit=False)
        self._tracker = self._memray.Tracker(destination=destination)
        self._tracker.__enter__()

    def _apply(self, file: Path, tensors: Collection[Range]) -> None:
        """Stacks are slow to read, so only those of surviving and of large blocks are."""
        kinds = self._memray.AllocatorType
        frees = {int(kinds.FREE), int(kinds.MUNMAP)}
        new: dict[int, Any] = {}
        scratch: dict[int, Any] = {}  # By the id of its stack.
        with self._memray.FileReader(file) as reader:
            for record in reader.get_allocation_records():
                address = record.address
                if record.allocator not in frees:
                    new[address] = record
                elif (freed := new.pop(address, None)) is None:
                    self._live.pop(address, None)
                elif freed.size >= MIN_SCRATCH and (address, freed.size) not in tensors:
                    is_largest = freed.size >= scratch.get(freed.stack_id, freed).size
                    if is_largest and freed.allocator != kinds.MMAP:
                        scratch[freed.stack_id] = freed
            stacks: dict[int, _Stack | None] = {}
            for record in (*new.values(), *scratch.values()):
                if record.stack_id not in stacks:
                    stacks[record.stack_id] = self._program_stack(record.stack_trace(_MAX_FRAMES))
        for address, record in new.items():
            is_arena = record.allocator == kinds.MMAP and record.size == _PYTHON_ARENA
            stack = stacks[record.stack_id]
            if stack is not None and record.size and not is_arena:
                self._live[address] = record.size, stack
        for stack_id, record in scratch.items():
            if (stack := stacks[stack_id]) and stack[1:] not in ((), (_IMPORTS,)):
                self._scratch[stack] = max(self._scratch[stack], record.size)

    def _program_stack(self, calls: Sequence[tuple[str, str, int]]) -> _Stack | None:
        """None if the recorder allocated for itself, and not in an operation that it passed on."""
        ours = [name for name, file, _ in calls if file.startswith(OUR_FOLDER)]
        if {"take", "save"} & set(ours) or (calls and calls[0][1].startswith(OUR_FOLDER)):
            return None
        places = [(file, line, name) for name, file, line in calls]
        # What imports allocate would make thousands of stacks, and is no leak.
        if any(file.startswith("<frozen importlib") for file, _, _ in places):
            places = [_IMPORTS]
        stack = (_MALLOC, *(self._calls.setdefault(place, place) for place in places))
        return self._stacks.setdefault(stack, stack)
