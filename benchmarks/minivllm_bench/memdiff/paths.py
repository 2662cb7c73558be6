"""Whose code a file is, and a name for it that does not depend on the machine."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

MAX_PATH_DEPTH = 32  # Only this many trailing components of a path are compared.

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)", re.S)
_TORCH = re.compile(
    r".*/(torch/(?:(?:_\w+|amp|autograd|cuda|distributed|fx|nn|optim|utils)/.+"
    r"|(?:_\w+|functional|serialization)\.py))"
)
_STDLIB = re.compile(
    r".*(?:/lib(?:64)?/python3[.\d]*t?|(?i:python|conda|envs/)[^/]*/Lib)/(.+)", re.S
)
_GENERATED = re.compile(r"<frozen .*|<eval_with_key>.*|.*/torchinductor_[^/]*/.*", re.S)
_LAUNCHER = re.compile(r".*/(?:bin|Scripts)/([^/.]+)")


class Owner(IntEnum):
    """Whose code a frame runs. A site is the innermost frame among those of the lowest value."""

    USER = 0
    LIBRARY = 1
    FRAMEWORK = 2  # torch, Python itself, and generated code.


class SourceFile(NamedTuple):
    path: str  # With forward slashes. An installed file's starts at its package.
    owner: Owner


def classify_file(file: str, own_code: Sequence[str]) -> SourceFile:
    """A path that holds any text of `own_code` is the user's, wherever it is installed."""
    path = posixpath.normpath(file.replace("\\", "/"))
    is_own = any(text.replace("\\", "/") in path for text in own_code)
    if match := _INSTALLED.fullmatch(path):
        owner = Owner.FRAMEWORK if match[1].startswith("torch/") else Owner.LIBRARY
        return SourceFile(match[1], Owner.USER if is_own else owner)
    if not is_own:
        for pattern in (_TORCH, _STDLIB, _LAUNCHER):
            if match := pattern.fullmatch(path):
                return SourceFile(match[1], Owner.FRAMEWORK)
        if _GENERATED.fullmatch(path):
            return SourceFile(posixpath.basename(path), Owner.FRAMEWORK)
    return SourceFile(path, Owner.USER)


def match_files(old: dict[str, set[str]], new: dict[str, set[str]]) -> dict[str, str]:
    """Which new path each old one is, given the functions seen in each.

    The longest shared suffix wins, so two checkouts match wherever they lie.
    """
    matched = {path: path for path in old.keys() & new.keys()}
    for depth in range(MAX_PATH_DEPTH, 0, -1):
        old_paths = _by_unique_suffix(old.keys() - matched.keys(), depth)
        new_paths = _by_unique_suffix(new.keys() - matched.values(), depth)
        for suffix in old_paths.keys() & new_paths.keys():
            # A file's name alone counts only if the two files also share a function.
            if depth > 1 or old[old_paths[suffix]] & new[new_paths[suffix]]:
                matched[old_paths[suffix]] = new_paths[suffix]
    return matched


def _by_unique_suffix(paths: set[str], depth: int) -> dict[tuple[str, ...], str]:
    """Paths by their last `depth` components, where no other path ends in the same."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for path in paths:
        groups.setdefault(tuple(path.split("/")[-depth:]), []).append(path)
    return {key: group[0] for key, group in groups.items() if len(key) == depth and len(group) == 1}


def shared_folder(paths: Iterable[str]) -> str:
    """The start that all absolute paths share, to be left out of their names."""
    absolute = [path for path in paths if re.match(r"/|\w:/", path)]
    folder = posixpath.commonprefix(absolute).rpartition("/")[0]
    return folder + "/" if folder else ""
