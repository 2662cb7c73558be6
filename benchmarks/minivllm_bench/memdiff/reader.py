"""Reads a snapshot file that anyone may have written.

Refusing every class keeps a pickle from running code, but not from being costly: ten bytes can
ask for gigabytes, and nested tuples can take years to hash or overflow the C stack. So the file
is read in a child process, whose memory and time are limited in proportion to the file's size.
Children that run side by side each get a share, so together they take no more memory than one may.
"""

import contextlib
import gc
import gzip
import multiprocessing
import pickle
import resource
import signal
import stat
import zlib
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil

from minivllm.errors import InputError
from minivllm.utils.files import GZIP_MAGIC, ZIP_MAGIC
from minivllm.utils.host import available_memory, usable_cores
from minivllm.utils.progress import ProgressCallback, silent
from minivllm.utils.units import format_size
from minivllm_bench.memdiff.parse import parse
from minivllm_bench.memdiff.snapshot import Snapshot

MAX_SNAPSHOT_BYTES = 8 << 30
MAX_CHILDREN = 2
# The child gets a base of memory and CPU time, and more for each byte of the file.
BASE_MEMORY = 128 << 20
MEMORY_PER_BYTE = 40
BASE_SECONDS = 3
BYTES_PER_SECOND = 1 << 20
GZIP_RATIO = 30  # A gzipped file is assumed to unpack to this many times its size.

_OTHER_FORMATS = {
    ZIP_MAGIC: "a zip archive or a file of torch.save",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"{": "JSON",
    b"[": "JSON",
    b"<": "HTML or XML",
}


def read_snapshot(path: Path) -> Snapshot:
    [snapshot] = read_snapshots([path])
    return snapshot


def read_snapshots(paths: Sequence[Path], report: ProgressCallback = silent) -> list[Snapshot]:
    """`report` gets the bytes read so far, and the size of all the files."""
    sizes = list(map(_size, paths))
    num_children = min(MAX_CHILDREN, len(paths), usable_cores())
    snapshots: list[Snapshot] = []
    children: deque[_Child] = deque()
    try:
        while (index := len(snapshots)) < len(paths):
            for path in paths[index + len(children) : index + num_children]:
                children.append(_Child(path, num_children))
            result = _first_result(children, report, sum(sizes[:index]), sum(sizes))
            if isinstance(result, MemoryError) and num_children > 1:
                # Its share was too small. From here on, each file has the whole allowance.
                num_children = 1
                while children:
                    children.pop().close()
                continue
            if isinstance(result, _OverAllowanceError):
                raise _too_costly(paths[index])
            if isinstance(result, Exception):
                raise result
            if 0 < index < len(paths) - 1:
                result.drop_detail()
            snapshots.append(result)
            children.popleft().close()
    finally:
        for child in children:
            child.close()
    return snapshots


def _size(path: Path) -> int:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a plain file. Name a snapshot on disk.")
        size = path.stat().st_size
        with path.open("rb") as file:
            _check_format(path, size, file.read(32))
    except OSError as error:
        raise _unreadable(path, error) from error
    return size


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}.")


class _OverAllowanceError(MemoryError):
    """A child went past its limit on memory."""


class _Child:
    """A process that reads one file, with one of `num_shares` equal shares of its memory."""

    def __init__(self, path: Path, num_shares: int) -> None:
        self._path = path
        try:
            self._file: Any = path.open("rb")
            size = path.stat().st_size
        except OSError as error:
            raise _unreadable(path, error) from error
        is_gzip = self._file.peek(2).startswith(GZIP_MAGIC)
        source = gzip.GzipFile(fileobj=self._file) if is_gzip else self._file
        unpacked_size = size * GZIP_RATIO if is_gzip else size
        memory = BASE_MEMORY + MEMORY_PER_BYTE * unpacked_size
        if num_shares > 1:  # Files that fit the machine one by one must not fill it together.
            memory = min(memory, available_memory() // 2) // num_shares
        seconds = BASE_SECONDS + unpacked_size // BYTES_PER_SECOND
        self._max_rss = psutil.Process().memory_info().rss + memory
        self._outgrew = False
        context = multiprocessing.get_context("fork")
        self.receiver, sender = context.Pipe(duplex=False)
        arguments = (source, str(path), memory, seconds, sender)
        self._process = context.Process(target=_child_main, args=arguments)
        self._process.start()
        sender.close()

    @property
    def bytes_read(self) -> int:
        return self._file.raw.tell()  # The child moves the same file offset.

    def check_memory(self) -> None:
        """macOS does not enforce a limit on address space."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(self._process.pid).memory_info().rss > self._max_rss:
                self._outgrew = True
                self._process.kill()

    def result(self) -> Snapshot | Exception:
        try:
            return self.receiver.recv()
        except (EOFError, OSError):  # It died before its reply, or in the middle.
            self._process.join()
        if self._process.exitcode == -signal.SIGXCPU:
            return _too_costly(self._path)
        if self._process.exitcode == -signal.SIGKILL and not self._outgrew:
            return MemoryError(f"The system ran out of memory while reading {self._path}.")
        return _OverAllowanceError()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.receiver.close()
        self._file.close()


def _first_result(
    children: Sequence[_Child], report: ProgressCallback, bytes_before: int, total: int
) -> Snapshot | Exception:
    while True:
        report(bytes_before + sum(child.bytes_read for child in children), total)
        for child in children:
            child.check_memory()
        if children[0].receiver.poll(0.05):
            return children[0].result()


def _check_format(path: Path, size: int, start: bytes) -> None:
    if size == 0:
        raise InputError(f"{path} is empty. The run that was to write it may have failed.")
    if size > MAX_SNAPSHOT_BYTES:
        limit = format_size(MAX_SNAPSHOT_BYTES)
        raise InputError(f"{path} is larger than the limit of {limit}. Record fewer events.")
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{path} is not a memory snapshot. It looks like {what}.")


def _too_costly(name: object) -> InputError:
    return InputError(f"{name} is damaged: it takes more memory or time than its size explains.")


def _child_main(file: BinaryIO, name: str, memory: int, seconds: int, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent kills this process.
    gc.disable()  # The collector would walk millions of new objects again and again.
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + memory,
    }
    for limit, value in limits.items():
        with contextlib.suppress(ValueError, OSError):  # The limit is lower already, or unknown.
            resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
    try:
        root = _unpickle(file, name)  # Kept alive, so that the reply does not wait for its freeing.
        sender.send(parse(root, name))
    except InputError as error:
        sender.send(error)
    except MemoryError:
        sender.send(_OverAllowanceError())


class _RefusedClassError(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _RefusedClassError(f"{module}.{name}"[:100])


def _unpickle(file: BinaryIO, name: str) -> Any:
    try:
        root = _PlainUnpickler(file).load()
        while isinstance(file, gzip.GzipFile) and file.read(1 << 20):
            pass  # gzip verifies its checksum only at the end of the file.
        return root
    except _RefusedClassError as error:
        raise InputError(
            f"{name} is not a memory snapshot: it names {str(error)!r}, and a snapshot holds only "
            "plain data. Nothing in it was run."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly any class.
        truncated = isinstance(error, EOFError) or "truncated" in str(error)
        if truncated or isinstance(error, zlib.error | gzip.BadGzipFile):
            raise InputError(f"{name} is cut short or damaged. Write or copy it again.") from None
        raise InputError(f"{name} is not a memory snapshot: it is no valid pickle.") from None
