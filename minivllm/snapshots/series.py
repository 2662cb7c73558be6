"""The files of one recording: numbered so that they sort, and bounded in number and size."""

import fcntl
import os
from pathlib import Path
from typing import NamedTuple

from minivllm.errors import InputError
from minivllm.utils.files import check_writable, write_atomically


class _File(NamedTuple):
    number: int
    path: Path
    size: int


def prepare_folder(folder: Path) -> None:
    """`memdiff` takes a whole folder as one series, so it must hold no other run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {folder}: {error.strerror}.") from error
    if _has_snapshots(folder) or any(folder.glob("process-*")):
        raise InputError(f"{folder} holds snapshots already. Move them, or name another folder.")
    check_writable(folder / "snapshot.pkl")


def _has_snapshots(folder: Path) -> bool:
    return any(folder.glob("*.pkl*")) or any(folder.glob("*.pickle*"))


class Series:
    def __init__(self, folder: Path, max_files: int, max_bytes: int) -> None:
        """The first process takes the folder, and each other gets one of its own inside it."""
        self.folder = folder if _claim(folder) else folder / f"process-{os.getpid()}"
        self.files: list[_File] = []
        self._max_files = max_files
        self._max_bytes = max_bytes
        self._count = 0

    def add(self, label: str, data: bytes) -> Path:
        path = self.folder / f"{self._count:06}-{label}.pkl"
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
        self.files.append(_File(self._count, path, len(data)))
        self._count += 1
        while len(self.files) > 2 and self._is_full():
            self.remove(min(range(1, len(self.files) - 1), key=self._worth))
        return path

    def remove(self, index: int) -> None:
        self.files.pop(index).path.unlink(missing_ok=True)

    def _is_full(self) -> bool:
        size = sum(file.size for file in self.files)
        return len(self.files) > self._max_files or size > self._max_bytes

    def _worth(self, index: int) -> tuple[bool, int]:
        """What remains is spread over the run. Snapshots of an event outlast routine ones."""
        before, file, after = self.files[index - 1 : index + 2]
        return file.path.stem.endswith(("signal", "out-of-memory")), after.number - before.number


def _claim(folder: Path) -> bool:
    try:
        # The lock lasts as long as the process, so its descriptor is never closed.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some network file systems have no locks.
        pass
    return not _has_snapshots(folder)
