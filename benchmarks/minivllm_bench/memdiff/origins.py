"""Whose code a file is, and a name for it that does not depend on the machine."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

MOST_FOLDERS = 32  # That are compared, from the file's end of a path.

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)", re.S)
_TORCH = re.compile(
    r".*/(torch/(?:(?:_\w+|amp|autograd|cuda|distributed|fx|nn|optim|utils)/.+"
    r"|(?:_\w+|functional|serialization)\.py))"
)
_STANDARD = re.compile(
    r".*(?:/lib(?:64)?/python3[.\d]*t?|(?i:python|conda|envs/)[^/]*/Lib)/(.+)", re.S
)
_GENERATED = re.compile(r"<frozen .*|<eval_with_key>.*|.*/torchinductor_[^/]*/.*", re.S)
_LAUNCHER = re.compile(r".*/(?:bin|Scripts)/([^/.]+)")


class Owner(IntEnum):
    """A site is the innermost frame of the lowest of these."""

    USER = 0
    LIBRARY = 1
    FRAMEWORK = 2  # torch, Python itself, and generated code.


class Origin(NamedTuple):
    path: str  # With forward slashes. Not the user's: from the package's folder on.
    owner: Owner


def origin_of(file: str, own_code: Sequence[str]) -> Origin:
    """A path that holds any text of `own_code` is the user's, wherever it is installed."""
    path = posixpath.normpath(file.replace("\\", "/"))
    claimed = any(part.replace("\\", "/") in path for part in own_code)
    if match := _INSTALLED.fullmatch(path):
        library = Owner.FRAMEWORK if match[1].startswith("torch/") else Owner.LIBRARY
        return Origin(match[1], Owner.USER if claimed else library)
    if not claimed:
        if (
            match := _TORCH.fullmatch(path)
            or _STANDARD.fullmatch(path)
            or _LAUNCHER.fullmatch(path)
        ):
            return Origin(match[1], Owner.FRAMEWORK)
        if _GENERATED.fullmatch(path):
            return Origin(posixpath.basename(path), Owner.FRAMEWORK)
    return Origin(path, Owner.USER)


def match_files(old: dict[str, set[str]], new: dict[str, set[str]]) -> dict[str, str]:
    """Which new path each old one is, given the functions seen in each.

    The longest shared ending wins, so two checkouts match wherever they lie.
    """
    matched = {path: path for path in old.keys() & new.keys()}
    rest = [{path: path.split("/") for path in side if path not in matched} for side in (old, new)]
    for depth in range(MOST_FOLDERS, 0, -1):
        olds, news = (_by_ending(side, depth) for side in rest)
        for ending in olds.keys() & news.keys():
            [a, *more], [b, *others] = olds[ending], news[ending]
            if not more and not others and (depth > 1 or old[a] & new[b]):
                matched[a] = b
                del rest[0][a], rest[1][b]
    return matched


def _by_ending(paths: dict[str, list[str]], depth: int) -> dict[tuple[str, ...], list[str]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for path, parts in paths.items():
        if len(parts) >= depth:
            groups.setdefault(tuple(parts[-depth:]), []).append(path)
    return groups


def shared_folder(paths: Iterable[str]) -> str:
    """The start that all absolute paths share, to be left out of their names."""
    absolute = [path for path in paths if re.match(r"/|\w:/", path)]
    folder = posixpath.commonprefix(absolute).rpartition("/")[0]
    return folder + "/" if folder else ""
