"""The text of the lines in a snapshot's stacks, and which of their functions only allocate."""

import ast
import builtins
import os
import re
import sys
import tokenize
import warnings
from collections import defaultdict
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple

from minivllm.snapshots.holders_roots import OUR_FOLDER, is_stdlib, is_users_file

MAX_STACKS = 20_000
MAX_LINE = 200
# Calls that make memory from a size alone.
_FACTORY = re.compile(
    r"(new_)?(empty|zeros|ones|full|rand|randn|randint|arange|eye)(_like|_strided)?|frombuffer"
)
# A pool or an arena does more than that, and says what it is by its name.
_ALLOCATOR = re.compile(r"_*(empty|(reserve|m?alloc|allocate)(_\w+)?|\w*arena)")
# Methods that give the same values back, or fill them in place.
_PASSES_ON = re.compile(r"view|reshape|to|cpu|cuda|float|half|contiguous|pin_memory|[a-z]\w*_")


class _File(NamedTuple):
    lines: list[str]
    # For each function that does nothing but return what it calls, the names of those calls.
    wrappers: dict[str, set[str]]


def read_source(snapshot: dict[str, Any]) -> list[dict[str, Any]]:
    """An entry for each file, but none for those of torch or of Python itself."""
    blocks = (block for segment in snapshot["segments"] for block in segment["blocks"])
    events = (islice(reversed(trace), MAX_STACKS) for trace in snapshot["device_traces"])
    stacks = {id(one["frames"]): one["frames"] for one in chain(blocks, *events) if "frames" in one}
    lines: dict[str, set[int]] = defaultdict(set)
    functions: dict[str, set[str]] = defaultdict(set)
    for frame in chain.from_iterable(islice(stacks.values(), MAX_STACKS)):
        lines[frame["filename"]].add(frame["line"])
        functions[frame["filename"]].add(frame["name"])
    files = {name: file for name in lines if (file := _read(name))}
    helpers = _helpers(files, functions)
    return [
        {
            "filename": name,
            "lines": {
                line: file.lines[line - 1].strip()[:MAX_LINE]
                for line in sorted(lines[name])
                if 0 < line <= len(file.lines)
            },
            "helpers": sorted(function for path, function in helpers if path == name),
        }
        for name, file in files.items()
    ]


def _helpers(files: dict[str, _File], functions: dict[str, set[str]]) -> set[tuple[str, str]]:
    """A helper returns only what factories and other helpers make."""
    seen = [(path, name) for path in files for name in functions[path]]
    helpers = {(path, name) for path, name in seen if _ALLOCATOR.fullmatch(name)}
    while True:
        names = {name for _, name in helpers}
        more = {
            (path, name)
            for path, name in seen
            if (calls := files[path].wrappers.get(name))
            and all(call in names or _FACTORY.fullmatch(call) for call in calls)
        }
        if more <= helpers:
            return helpers
        helpers |= more


@cache  # The first reading is the nearest to the code that runs, if the file is edited meanwhile.
def _read(path: str) -> _File | None:
    torch_folders = [one + os.sep for one in getattr(sys.modules.get("torch"), "__path__", ())]
    is_hidden = path.startswith((*torch_folders, OUR_FOLDER)) or is_stdlib(path)
    if is_hidden or not os.path.isfile(path):
        return None
    try:
        with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
            text = file.read()
            tree = ast.parse(text if is_users_file(path) else "")  # Libraries are slow to parse.
    except (OSError, SyntaxError, ValueError, RecursionError):  # Native frames name C++ files.
        return None
    calls: dict[str, list[set[str]]] = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            calls[node.name].append(_returned_calls(node))
    # A frame has only a name, which the methods of several classes may share.
    wrappers = {name: set().union(*each) for name, each in calls.items() if all(each)}
    return _File(text.split("\n"), wrappers)


def _returned_calls(function: ast.FunctionDef) -> set[str]:
    """Empty if the function computes, loops, or keeps anything."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    calls = set()
    made: dict[str | None, bool] = {}  # Whether each variable has only the results of calls.
    for node in nodes:
        match node:
            case ast.For() | ast.While() | ast.Global() | ast.Nonlocal() | ast.AugAssign():
                return set()
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return set()
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                made[name] = made.get(name, True) and _is_made(value, made)
            case ast.Call(func=ast.Name(id=name)) if not hasattr(builtins, name):
                calls.add(name)
            case ast.Call(func=ast.Attribute(attr=name)) if not _PASSES_ON.fullmatch(name):
                calls.add(name)
    returned = [node.value for node in nodes if isinstance(node, ast.Return)]
    return calls if returned and all(_is_made(value, made) for value in returned) else set()


def _is_made(value: ast.expr | None, made: dict[str | None, bool]) -> bool:
    match value:
        case ast.Call(func=ast.Attribute(value=inner, attr=name)) if _PASSES_ON.fullmatch(name):
            return _is_made(inner, made)
        case ast.Subscript(value=inner):
            return _is_made(inner, made)
        case ast.Name(id=name):
            return made.get(name, False)
    return isinstance(value, ast.Call)
