"""Finds the snapshots that a command line names, and checks the ends of a recording."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from minivllm.errors import InputError
from minivllm_bench.memdiff.snapshot import Snapshot

SUFFIXES = (".pkl", ".pickle", ".pkl.gz", ".pickle.gz")
MIN_FREED_BYTES = 1 << 20


def snapshot_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the snapshots in it."""
    files = [file for path in paths for file in (_in_folder(path) if path.is_dir() else [path])]
    if len(files) < 2:
        found = f"{paths[0]} holds only one snapshot. " if paths and paths[0].is_dir() else ""
        raise InputError(
            f"{found}Give two or more snapshots, as in: minivllm memdiff a.pkl b.pkl, "
            "or a folder of them."
        )
    return files


def _in_folder(folder: Path) -> list[Path]:
    try:
        files = [path for path in folder.iterdir() if _is_snapshot(path)]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    if not files:
        raise InputError(
            f"{folder} holds no snapshots: no name in it ends in {', '.join(SUFFIXES)}. "
            "Name the files, or make some with minivllm record."
        )
    return sorted(files, key=_natural_order)


def _is_snapshot(path: Path) -> bool:
    """A hidden file may be one that is still being written."""
    name = path.name.lower()
    return name.endswith(SUFFIXES) and not name.startswith(".") and not path.is_dir()


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """step9 comes before step10."""
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def recording_warnings(snapshots: Sequence[Snapshot], allocated: Sequence[int]) -> Iterator[str]:
    """Says when the ends of a series from `minivllm record` are not the moments to compare."""
    first, last = snapshots[0], snapshots[-1]
    if _trigger(first) == "start":
        yield f"{first.name} is from before the program's first line, so start-up counts as growth."
    elif _trigger(first) == "time" and _step(first) == 0 < _step(last):
        yield f"{first.name} is from before the first step, so start-up counts as growth."
    most = max(range(len(snapshots)), key=allocated.__getitem__)
    if _trigger(last) == "exit" and allocated[most] >= 2 * allocated[-1] + MIN_FREED_BYTES:
        freed = f"Most memory was freed before {last.name}, as when a function returns."
        if most:
            pair = shlex.join([first.name, snapshots[most].name])
            yield f"{freed} To see what grew until then, run: minivllm memdiff {pair}"
        else:
            yield f"{freed} To see what grew until then, record with --every-steps or --every."


def _trigger(snapshot: Snapshot) -> object:
    return (snapshot.metadata or {}).get("trigger")


def _step(snapshot: Snapshot) -> int:
    step = (snapshot.metadata or {}).get("step")
    return step if type(step) is int else 0
