"""The text of the lines in a snapshot's stacks, and which of their functions only allocate."""

import ast
import builtins
import inspect
import os
import re
import sys
import textwrap
import tokenize
import warnings
from collections import defaultdict
from functools import cache
from itertools import chain, islice
from typing import Any

from minivllm.snapshots.holders_roots import is_stdlib, is_users_file
from minivllm.snapshots.stacks import OUR_FOLDER

MAX_STACKS = 20_000
MAX_LINE = 200
MAX_HELPER_LINES = 30
# Calls that make memory from a size alone.
_FACTORY = re.compile(
    r"(new_)?(empty|zeros|ones|full|rand|randn|randint|arange|eye)(_like|_strided)?|frombuffer"
)
# A pool or an arena does more than that, and says what it is by its name.
_ALLOCATOR = re.compile(r"_*(empty|(reserve|m?alloc|allocate)(_\w+)?|\w*arena)")
# Methods that give the same values back, or fill them in place.
_PASSES_ON = re.compile(r"view|reshape|to|cpu|cuda|float|half|contiguous|pin_memory|[a-z]\w*_")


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
                line: file[line - 1].strip()[:MAX_LINE]
                for line in sorted(lines[name])
                if 0 < line <= len(file)
            },
            "helpers": sorted(function for path, function in helpers if path == name),
        }
        for name, file in files.items()
    ]


def _helpers(files: dict[str, list[str]], functions: dict[str, set[str]]) -> set[tuple[str, str]]:
    """A helper returns only what factories and other helpers make."""
    seen = [(path, name) for path in files for name in functions[path]]
    helpers = {(path, name) for path, name in seen if _ALLOCATOR.fullmatch(name)}
    while True:
        names = {name for _, name in helpers}
        more = {
            (path, name)
            for path, name in seen
            if (calls := _wrapped_calls(path, name))
            and all(call in names or _FACTORY.fullmatch(call) for call in calls)
        }
        if more <= helpers:
            return helpers
        helpers |= more


@cache  # The first reading is the nearest to the code that runs, if the file is edited meanwhile.
def _read(path: str) -> list[str] | None:
    torch_folders = [one + os.sep for one in getattr(sys.modules.get("torch"), "__path__", ())]
    is_hidden = path.startswith((*torch_folders, OUR_FOLDER)) or is_stdlib(path)
    if is_hidden or not os.path.isfile(path):
        return None
    try:
        with tokenize.open(path) as file:
            return file.read().split("\n")
    except (OSError, SyntaxError, ValueError):  # Native frames name files of any kind.
        return None


@cache
def _wrapped_calls(path: str, name: str) -> set[str]:
    """The names that a function calls, if it does nothing but return what they make."""
    lines = (_read(path) or []) if is_users_file(path) and name.isidentifier() else []
    start = re.compile(rf"\s*def {re.escape(name)}\(")
    # A frame has only a name, which the methods of several classes may share.
    each = [_returned_calls(lines[at:]) for at, line in enumerate(lines) if start.match(line)]
    return set().union(*each) if all(each) else set()


def _returned_calls(lines: list[str]) -> set[str]:
    """Empty if the function that starts here computes, loops, or keeps anything."""
    try:
        with warnings.catch_warnings(action="ignore"):
            text = "".join(inspect.getblock([line + "\n" for line in lines[:MAX_HELPER_LINES]]))
            function: Any = ast.parse(textwrap.dedent(text)).body[0]
    except (SyntaxError, ValueError, RecursionError, tokenize.TokenError):
        return set()
    if function.end_lineno >= MAX_HELPER_LINES:
        return set()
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
