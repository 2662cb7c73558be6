"""Names the stacks of several snapshots in the terms of the last one."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from minivllm_bench.memdiff.lines import Clues, match_lines
from minivllm_bench.memdiff.origins import Origin, Owner, match_files, origin_of, shared_folder
from minivllm_bench.memdiff.snapshot import Frame, Snapshot, Stack

GROUPINGS = ("line", "function", "file", "stack")
NO_FRAMES_LABEL = "(no frames)"


class Place(NamedTuple):
    """A frame, the same in every snapshot. What a grouping ignores is None."""

    file: str | None
    line: int | None
    function: str | None
    gone: bool = False  # Its line is of an earlier snapshot, and is another's in the last.

    def __str__(self) -> str:
        if self.file is None:
            return f"({self.function})" if self.function else NO_FRAMES_LABEL
        where = self.file if self.line is None else f"{self.file}:{self.line}"
        return " ".join(filter(None, (where, self.function, "(old line)" * self.gone)))


class Named(NamedTuple):
    site: Place  # The innermost frame of the user's own code, or the nearest to that.
    stack: tuple[Place, ...]  # Outermost first.

    def key(self, group_by: str) -> tuple[Place, tuple[Place, ...]]:
        if group_by in ("line", "stack") or self.site.file is None:
            return self.site, self.stack if group_by == "stack" else ()
        return Place(self.site.file, None, self.site.function if group_by != "file" else None), ()


class _Code:
    """What one snapshot shows of the code that ran."""

    def __init__(self, snapshot: Snapshot, own_code: Sequence[str]) -> None:
        files = {frame.file for stack in snapshot.stacks for frame in stack.frames}
        self.origins: dict[str, Origin] = {file: origin_of(file, own_code) for file in files}
        self.root = shared_folder(origin.path for origin in self.origins.values())
        self.functions: dict[str, set[str]] = defaultdict(set)
        self.lines: dict[tuple[str, str], dict[int, Clues]] = defaultdict(
            lambda: defaultdict(Clues)
        )
        for stack, sizes in zip(snapshot.stacks, snapshot.sizes, strict=True):
            callee = stack.operation
            for file, line, function in stack.frames:
                path = self.origins[file].path
                self.functions[path].add(function)
                self.lines[path, function][line].add(sizes, callee)
                callee = function


def name_stacks(snapshots: Sequence[Snapshot], own_code: Sequence[str]) -> list[list[Named]]:
    codes = [_Code(snapshot, own_code) for snapshot in snapshots]
    return [
        _name(snapshot.stacks, code, codes[-1])
        for snapshot, code in zip(snapshots, codes, strict=True)
    ]


def _name(stacks: Sequence[Stack], code: _Code, last: _Code) -> list[Named]:
    files = match_files(code.functions, last.functions)

    @cache
    def moves(path: str, function: str) -> dict[int, int]:
        return match_lines(code.lines[path, function], last.lines.get((files[path], function), {}))

    @cache
    def place(frame: Frame) -> Place:
        path, line, function = code.origins[frame.file].path, frame.line, frame.function
        if path not in files:
            return Place(path.removeprefix(code.root), line, function)
        moved = moves(path, function).get(line)
        gone = moved is None and line in last.lines.get((files[path], function), ())
        name = files[path].removeprefix(last.root)
        return Place(name, line if moved is None else moved, function, gone)

    def owner(frame: Frame) -> Owner:
        return code.origins[frame.file].owner

    def named(stack: Stack) -> Named:
        if not stack.frames:
            only = Place(None, None, stack.operation or None)
            return Named(only, (only,))
        return Named(place(min(stack.frames, key=owner)), tuple(map(place, stack.frames[::-1])))

    return list(map(named, stacks))
