"""Reads a snapshot file that anyone may have written.

Refusing every class keeps a pickle from running code, but not from being costly: ten bytes can
ask for gigabytes, and nested tuples can take years to hash or overflow the C stack. So the file
is read in a child process, whose memory and time are limited in proportion to the file's size.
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
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import psutil

from minivllm.errors import InputError
from minivllm.utils.progress import Report, silent
from minivllm.utils.units import format_size
from minivllm_bench.memdiff.parse import parse
from minivllm_bench.memdiff.snapshot import Snapshot

MAX_SNAPSHOT_BYTES = 8 << 30
BASE_MEMORY, MEMORY_PER_BYTE = 128 << 20, 40
BASE_SECONDS, BYTES_PER_SECOND = 3, 1 << 20
GZIP_RATIO = 30

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a file of torch.save",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"{": "JSON",
    b"[": "JSON",
    b"<": "HTML or XML",
}


class _Allowance(NamedTuple):
    memory: int
    seconds: int


def read_snapshot(path: Path, report: Report = silent) -> Snapshot:
    """`report` gets the bytes read so far, and the size of the file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a plain file. Name a snapshot on disk.")
        with path.open("rb") as file:
            return _read_in_child(file, path, report)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_in_child(file: Any, path: Path, report: Report) -> Snapshot:
    size, start = path.stat().st_size, file.peek(32)
    _check_format(path, size, start)
    unpacked = size * (GZIP_RATIO if start.startswith(_GZIP) else 1)
    allowance = _Allowance(
        BASE_MEMORY + MEMORY_PER_BYTE * unpacked, BASE_SECONDS + unpacked // BYTES_PER_SECOND
    )
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    source = gzip.GzipFile(fileobj=file) if start.startswith(_GZIP) else file
    child = context.Process(target=_serve, args=(source, str(path), allowance, sender))
    most_resident = psutil.Process().memory_info().rss + allowance.memory
    child.start()
    sender.close()
    try:
        while not receiver.poll(0.05):
            report(file.raw.tell(), size)  # The child moves the same file offset.
            # macOS does not enforce a limit on address space.
            if psutil.Process(child.pid).memory_info().rss > most_resident:
                raise _too_costly(str(path))
        result = receiver.recv()
    except (EOFError, psutil.NoSuchProcess):
        child.join()
        if child.exitcode == -signal.SIGKILL:
            raise MemoryError(f"The system ran out of memory while reading {path}.") from None
        raise _too_costly(str(path)) from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if isinstance(result, ValueError):
        raise result
    return result


def _check_format(path: Path, size: int, start: bytes) -> None:
    if size == 0:
        raise InputError(f"{path} is empty. The run that was to write it may have failed.")
    if size > MAX_SNAPSHOT_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {format_size(MAX_SNAPSHOT_BYTES)}. "
            "Record fewer events."
        )
    for mark, what in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise InputError(f"{path} is not a memory snapshot. It looks like {what}.")


def _too_costly(name: str) -> InputError:
    return InputError(
        f"{name} is damaged: it takes more memory or time than any snapshot of its size."
    )


def _serve(file: BinaryIO, name: str, allowance: _Allowance, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    gc.disable()  # It would walk millions of new objects again and again.
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_CPU, allowance.seconds)
    _lower(resource.RLIMIT_AS, psutil.Process().memory_info().vms + allowance.memory)
    try:
        root = _unpickle(file, name)
        sender.send(parse(root, name))
    except ValueError as error:
        sender.send(InputError(str(error)))
    except MemoryError:
        sender.send(_too_costly(name))


def _lower(limit: int, value: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # It is already lower, or not supported.
        resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))


class _RefusedClass(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _RefusedClass(f"{module}.{name}"[:100])


def _unpickle(file: BinaryIO, name: str) -> Any:
    try:
        root = _PlainUnpickler(file).load()
        while isinstance(file, gzip.GzipFile) and file.read(1 << 20):
            pass  # Its checksum is at its end.
        return root
    except _RefusedClass as error:
        raise InputError(
            f"{name} is not a memory snapshot: it names {str(error)!r}, and a snapshot holds only "
            "plain data. Nothing in it was run."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly any class.
        cut = isinstance(error, EOFError) or "truncated" in str(error)
        if cut or isinstance(error, zlib.error | gzip.BadGzipFile):
            raise InputError(f"{name} is cut short or damaged. Write or copy it again.") from None
        raise InputError(
            f"{name} is not a memory snapshot: it is not a pickle, or is a damaged one."
        ) from None
