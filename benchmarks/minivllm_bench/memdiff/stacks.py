"""Gives each distinct call stack a number, and drops the native frames that say nothing."""

import re
from typing import Any

from minivllm_bench.memdiff.fields import Entry, entries, text
from minivllm_bench.memdiff.snapshot import NO_FRAMES, Frame, Stack

MAX_DEPTH = 128  # Of Python frames.
SIZES_KEPT = 8
ONLY_NATIVE = "native code"

_NATIVE_FILE = re.compile(r"\?*|.*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inc|rs|S|so[.\d]*|dll|pyd)", re.S)
_OPERATION = re.compile(r"at::_ops::(\w+)::call|^aten::(\w+)|::(\w+Backward\d*|AccumulateGrad)::")


class StackTable:
    """Real files share frame objects between stacks, so identity is tried before content."""

    def __init__(self) -> None:
        self.stacks = [Stack((), "")]
        self.sizes: list[set[int]] = [set()]
        self._by_content = {self.stacks[0]: NO_FRAMES}
        self._by_list: dict[int, int] = {}
        self._by_members: dict[tuple[int, ...], int] = {}
        self._frames: dict[int, Frame] = {}
        self._parsed: dict[tuple[str, int, str], Frame] = {}

    def number(self, frames: Any, size: int) -> int:
        if not frames:
            return NO_FRAMES
        number = self._by_list.get(id(frames))
        if number is None:
            members = tuple(map(id, frames)) if type(frames) is list else ()
            number = self._by_members.get(members)
            if number is None:
                number = self._add(entries(frames, "frames"))
                if members:
                    self._by_members[members] = number
            self._by_list[id(frames)] = number
        if len(self.sizes[number]) < SIZES_KEPT:
            self.sizes[number].add(size)
        return number

    def _add(self, listed: list[Entry]) -> int:
        frames = [self._frames.get(id(entry)) or self._frame(entry) for entry in listed]
        python = tuple(frame for frame in frames if frame.file)[:MAX_DEPTH]
        # The outermost operation below Python is the one that Python called.
        below = frames[: frames.index(python[0])] if python else frames
        named = [frame.function for frame in below if frame.function]
        stack = Stack(python, named[-1] if named else "" if python else ONLY_NATIVE)
        if stack not in self._by_content:
            self._by_content[stack] = len(self.stacks)
            self.stacks.append(stack)
            self.sizes.append(set())
        return self._by_content[stack]

    def _frame(self, entry: Entry) -> Frame:
        line = entry.get("line")
        line = line if type(line) is int and 0 < line < 1 << 31 else 0
        raw = text(entry, "filename", "a frame"), line, text(entry, "name", "a frame")
        if raw not in self._parsed:
            self._parsed[raw] = _parse(*raw)
        self._frames[id(entry)] = frame = self._parsed[raw]
        return frame


def _parse(file: str, line: int, name: str) -> Frame:
    if not _NATIVE_FILE.fullmatch(file):
        return Frame(file, line, name)
    match = _OPERATION.search(name.partition("(")[0])
    return Frame("", 0, match[match.lastindex or 0] if match else "")
