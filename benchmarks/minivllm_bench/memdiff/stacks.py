"""Gives each distinct call stack an id, and reduces its native frames to one operation."""

import re
from collections import defaultdict
from functools import cache
from pathlib import PureWindowsPath
from typing import Any

from minivllm_bench.memdiff.fields import Entry, as_entries, get_str
from minivllm_bench.memdiff.snapshot import NO_FRAMES, Frame, Stack

MAX_PYTHON_FRAMES = 128
MAX_SIZES_PER_STACK = 8
SAMPLE_STRIDE = 16  # Stacks are similar if they share one frame in this many.
MAX_SIMILAR = 8

_PYTHON_FILE = re.compile(r".*\.(py[cw]?|ipynb)", re.S | re.I)
# GCC gives code from link-time optimisation the file <artificial>.
_NATIVE_WITHOUT_SUFFIX = re.compile(
    r"\?*|.*/include/.*|(.*/)?(python\d*|<artificial>|<built-in>)", re.S
)
_OPERATION = re.compile(r"at::_ops::(\w+)::call|^aten::(\w+)|::(\w+Backward\d*|AccumulateGrad)::")


class StackTable:
    """Real files share lists and frames between stacks, so identity is tried before content."""

    def __init__(self) -> None:
        self.stacks = [Stack((), "")]
        self.sizes: list[set[int]] = [set()]
        self._by_content = {self.stacks[0]: NO_FRAMES}
        self._by_list_id: dict[int, int] = {}
        self._by_sample: dict[tuple[int, ...], list[tuple[list[Entry], int]]] = defaultdict(list)
        self._by_frame_ids: dict[tuple[int, ...], int] = {}
        self._frames: dict[int, Frame] = {}  # By the id of the entry.
        self._parse = cache(_parse_frame)

    def intern(self, frames: Any, size: int) -> int:
        """The id of the stack with these frames, which asked for `size` bytes."""
        if not frames:
            return NO_FRAMES
        stack_id = self._by_list_id.get(id(frames))
        if stack_id is None:
            stack_id = self._by_list_id[id(frames)] = self._find(frames)
        if len(self.sizes[stack_id]) < MAX_SIZES_PER_STACK:
            self.sizes[stack_id].add(size)
        return stack_id

    def _find(self, frames: Any) -> int:
        if type(frames) is not list:
            frames = list(as_entries(frames, "frames"))
        # Comparing lists of shared frames is several times quicker than hashing all their ids.
        similar = self._by_sample[len(frames), *map(id, frames[::SAMPLE_STRIDE])]
        for known, stack_id in similar:
            if known == frames:
                return stack_id
        frame_ids = tuple(map(id, frames))
        if frame_ids not in self._by_frame_ids:
            self._by_frame_ids[frame_ids] = self._add(as_entries(frames, "frames"))
        if len(similar) < MAX_SIMILAR:
            similar.append((frames, self._by_frame_ids[frame_ids]))
        return self._by_frame_ids[frame_ids]

    def _add(self, entries: list[Entry]) -> int:
        frames = [self._frames.get(id(entry)) or self._read_frame(entry) for entry in entries]
        python = tuple(frame for frame in frames if frame.file)[:MAX_PYTHON_FRAMES]
        native = frames[: frames.index(python[0])] if python else frames
        # The outermost operation below Python is the one that Python called.
        operations = (frame.function for frame in reversed(native) if frame.function)
        stack = Stack(python, next(operations, "" if python else "native code"))
        if stack not in self._by_content:
            self._by_content[stack] = len(self.stacks)
            self.stacks.append(stack)
            self.sizes.append(set())
        return self._by_content[stack]

    def _read_frame(self, entry: Entry) -> Frame:
        line = entry.get("line")
        if type(line) is not int or not 0 < line < 1 << 31:
            line = 0
        file = get_str(entry, "filename", "a frame")
        self._frames[id(entry)] = self._parse(file, line, get_str(entry, "name", "a frame"))
        return self._frames[id(entry)]


def _parse_frame(file: str, line: int, name: str) -> Frame:
    if _is_python(file, line, name):
        return Frame(file, line, name)
    match = _OPERATION.search(name.partition("(")[0])
    return Frame("", 0, match[match.lastindex or 0] if match else "")


def _is_python(file: str, line: int, name: str) -> bool:
    """PyTorch does not mark native frames, and their files have too many suffixes to list."""
    if _PYTHON_FILE.fullmatch(file) or name == "<module>":
        return True
    if not line or "::" in name or _NATIVE_WITHOUT_SUFFIX.fullmatch(file):
        return False
    # Scripts and notebooks' cells may have no suffix. A Windows path takes either kind of slash.
    return file.startswith("<") or not PureWindowsPath(file).suffix
