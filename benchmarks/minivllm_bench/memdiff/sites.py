"""Finds each stack's site, with the file names and line numbers of the last snapshot."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from minivllm_bench.memdiff.lines import LineSignature, match_lines
from minivllm_bench.memdiff.paths import Owner, classify_file, match_files, shared_folder
from minivllm_bench.memdiff.snapshot import Frame, Snapshot, Stack

GROUPINGS = ("line", "function", "file", "stack")


class Location(NamedTuple):
    """A frame, written the same in every snapshot. What a grouping ignores is None."""

    file: str | None
    line: int | None
    function: str | None
    is_old_line: bool = False  # The line is gone, and other code has its number now.

    def __str__(self) -> str:
        if self.file is None:
            return f"({self.function or 'no frames'})"
        where = self.file if self.line is None else f"{self.file}:{self.line}"
        mark = "(old line)" if self.is_old_line else None
        return " ".join(filter(None, (where, self.function, mark)))


class LocatedStack(NamedTuple):
    site: Location  # The innermost frame of the user's own code, or the nearest to that.
    frames: tuple[Location, ...]  # Outermost first.
    source: str = ""  # The text of the site's line, if the snapshot has it.

    def grouped(self, group_by: str) -> "LocatedStack":
        """Without what the grouping ignores, so that the stacks of one group are equal."""
        if group_by == "stack":
            return LocatedStack(self.site, self.frames)
        if group_by == "line" or self.site.file is None:
            return LocatedStack(self.site, ())
        function = self.site.function if group_by == "function" else None
        return LocatedStack(Location(self.site.file, None, function), ())


StacksBySnapshot = list[list[LocatedStack]]  # Indexed by snapshot, and then by stack id.


class _Program:
    """What one snapshot shows of the code that ran."""

    def __init__(self, snapshot: Snapshot, own_code: Sequence[str]) -> None:
        self.stacks = snapshot.stacks
        self.files = {file: classify_file(file, own_code) for file in snapshot.files}
        source = snapshot.metadata["source"] if snapshot.metadata else []
        self.text = {file["filename"]: file["lines"] for file in source}
        self.helpers = {  # Functions that only allocate, after their paths.
            (self.files[file["filename"]].path, function)
            for file in source
            if file["filename"] in self.files
            for function in file["helpers"]
        }
        self.root = shared_folder(file.path for file in self.files.values())
        self.functions: dict[str, set[str]] = defaultdict(set)  # By path.
        self.lines: dict[tuple[str, str], dict[int, LineSignature]] = {}  # By path and function.
        for stack, sizes in zip(snapshot.stacks, snapshot.sizes, strict=True):
            callee = stack.operation
            for file, line, function in stack.frames:
                path = self.files[file].path
                if function not in self.functions[path]:
                    self.functions[path].add(function)
                    self.lines[path, function] = defaultdict(LineSignature)
                self.lines[path, function][line].add(sizes, callee)
                callee = function


def locate_stacks(snapshots: Sequence[Snapshot], own_code: Sequence[str]) -> StacksBySnapshot:
    programs = [_Program(snapshot, own_code) for snapshot in snapshots]
    last = programs[-1]
    matches = [match_files(program.functions, last.functions) for program in programs]
    # An older snapshot may name no helpers, and must still have the same sites.
    helpers = {
        (last_paths.get(path, path), function)
        for program, last_paths in zip(programs, matches, strict=True)
        for path, function in program.helpers
    }
    return [
        _locate(one, last, paths, helpers) for one, paths in zip(programs, matches, strict=True)
    ]


def _locate(
    program: _Program, last: _Program, last_paths: dict[str, str], helpers: set[tuple[str, str]]
) -> list[LocatedStack]:
    @cache
    def rank(frame: Frame) -> tuple[Owner, bool]:
        path, owner = program.files[frame.file]
        return owner, (last_paths.get(path, path), frame.function) in helpers

    @cache
    def moved_lines(path: str, function: str) -> dict[int, int]:
        last_lines = last.lines.get((last_paths[path], function), {})
        return match_lines(program.lines[path, function], last_lines)

    @cache
    def locate_frame(frame: Frame) -> Location:
        file, line, function = frame
        path = program.files[file].path
        if path not in last_paths:
            return Location(path.removeprefix(program.root), line, function)
        name = last_paths[path].removeprefix(last.root)
        if line in moved_lines(path, function):
            return Location(name, moved_lines(path, function)[line], function)
        is_taken = line in last.lines.get((last_paths[path], function), ())
        return Location(name, line, function, is_old_line=is_taken)

    def locate_stack(stack: Stack) -> LocatedStack:
        if not stack.frames:
            site = Location(None, None, stack.operation or None)
            return LocatedStack(site, (site,))
        innermost = min(stack.frames, key=rank)
        source = program.text.get(innermost.file, {}).get(innermost.line, "")
        frames = tuple(map(locate_frame, stack.frames[::-1]))
        return LocatedStack(locate_frame(innermost), frames, source)

    return list(map(locate_stack, program.stacks))
