"""Where the search for holders starts: the globals of modules, and the locals of running frames."""

import inspect
import os
import re
import sys
import threading
from collections.abc import Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from minivllm.snapshots.stacks import OUR_FOLDER

_STDLIB = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_OUR_PACKAGES = {"minivllm" + end for end in ("", "_kernels", "_bench", "_reports", "_cli")}
_module_dict = vars(ModuleType)["__dict__"].__get__  # `vars` would wake a lazy module.


class Namespace(NamedTuple):
    variables: dict[str, Any]
    where: str  # Such as "train.py", or "main in train.py".
    is_users: bool
    is_ours: bool  # What the recorder holds is not the program's.


def is_stdlib(file: str) -> bool:
    return file.startswith((_STDLIB, "<frozen ")) and not _INSTALLED.search(file)


@cache
def is_users_file(file: str) -> bool:
    return bool(file) and not is_stdlib(file) and not _INSTALLED.search(file)


def namespaces(ended_frames: list[FrameType]) -> list[Namespace]:
    """Globals come before locals, which come and go."""
    modules = [module for module in sys.modules.copy().values() if _is_module(module)]
    frames = [frame for top in sys._current_frames().values() for frame in _outermost_first(top)]
    frames += ended_frames
    scopes = [*(frame.f_globals for frame in frames), *map(_module_dict, modules)]
    found = [_globals(scope) for scope in {id(scope): scope for scope in scopes}.values()]
    for frame in frames:
        file = frame.f_code.co_filename
        where = f"{frame.f_code.co_name} in {os.path.basename(file)}"
        found.append(Namespace(read_locals(frame), where, is_users_file(file), False))
    return found


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _outermost_first(frame: FrameType | None) -> Iterator[FrameType]:
    frames = []
    while frame:
        # Our own frames would hold this list, and so the program's variables, in a cycle.
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            frames.append(frame)
        frame = frame.f_back
    return reversed(frames)


def _globals(scope: dict[str, Any]) -> Namespace:
    file, name = (dict.get(scope, key) for key in ("__file__", "__name__"))
    loader = dict.get(scope, "__loader__")
    if type(loader) is SourceFileLoader:  # A script loses its `__file__` as it ends.
        file = loader.path
    file = file if type(file) is str else ""
    return Namespace(scope, *_describe_module(file, name if type(name) is str else "?"))


@cache  # There are thousands, in every snapshot.
def _describe_module(file: str, name: str) -> tuple[str, bool, bool]:
    is_library = name.partition(".")[0] in _OUR_PACKAGES or not is_users_file(file)
    is_users = name == "__main__" or (file.endswith(".py") and not is_library)
    is_named_by_file = is_users and file and not file.endswith("__init__.py")
    where = os.path.basename(file) if is_named_by_file else name
    return where, is_users, file.startswith(OUR_FOLDER)


def read_locals(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables, which leaves nothing behind in its frame."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # The body of a module or a class.
        return {}
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this dict, and so each value, until it returns. The dict
    # must stay if the program has it from `locals()`, or if a debugger will write it back.
    hooks = sys.gettrace(), sys.getprofile(), threading.gettrace(), threading.getprofile()
    is_traced = frame.f_trace is not None or any(hook is not None for hook in hooks)
    if type(variables) is dict and sys.getrefcount(variables) <= 3 and not is_traced:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy
