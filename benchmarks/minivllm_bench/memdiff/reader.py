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
from typing import Any, BinaryIO, NoReturn

import psutil

from minivllm.errors import InputError
from minivllm.utils.files import GZIP_MAGIC, ZIP_MAGIC
from minivllm.utils.progress import ProgressCallback, silent
from minivllm.utils.units import format_size
from minivllm_bench.memdiff.parse import parse
from minivllm_bench.memdiff.snapshot import Snapshot

MAX_SNAPSHOT_BYTES = 8 << 30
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


def read_snapshot(path: Path, report: ProgressCallback = silent) -> Snapshot:
    """`report` gets the bytes read so far, and the size of the file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a plain file. Name a snapshot on disk.")
        with path.open("rb") as file:
            return _read_in_child(file, path, report)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_in_child(file: Any, path: Path, report: ProgressCallback) -> Snapshot:
    size = path.stat().st_size
    start = file.peek(32)
    _check_format(path, size, start)
    is_gzip = start.startswith(GZIP_MAGIC)
    source = gzip.GzipFile(fileobj=file) if is_gzip else file
    unpacked_size = size * GZIP_RATIO if is_gzip else size
    memory = BASE_MEMORY + MEMORY_PER_BYTE * unpacked_size
    seconds = BASE_SECONDS + unpacked_size // BYTES_PER_SECOND
    max_rss = psutil.Process().memory_info().rss + memory
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child_main, args=(source, str(path), memory, seconds, sender))
    child.start()
    sender.close()
    try:
        while not receiver.poll(0.05):
            report(file.raw.tell(), size)  # The child moves the same file offset.
            # macOS does not enforce a limit on address space.
            if psutil.Process(child.pid).memory_info().rss > max_rss:
                raise _too_costly(path)
        result = receiver.recv()
    except (EOFError, psutil.NoSuchProcess):
        child.join()
        if child.exitcode == -signal.SIGKILL:
            raise MemoryError(f"The system ran out of memory while reading {path}.") from None
        raise _too_costly(path) from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if isinstance(result, InputError):
        raise result
    return result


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
        sender.send(_too_costly(name))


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
