"""Finds the snapshots that a command line names."""

import re
from collections.abc import Sequence
from pathlib import Path

from minivllm.errors import InputError

SUFFIXES = (".pkl", ".pickle", ".pkl.gz", ".pickle.gz")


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
