"""Reading text as people save it, and writing files whole or not at all."""

import atexit
import fcntl
import gzip
import hashlib
import io
import logging
import math
import os
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from minivllm.errors import InputError
from minivllm.utils.units import format_size

logger = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs"
GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGIC = b"PK\x03\x04"

_WITHOUT_BOM = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", *_WITHOUT_BOM]  # In order of preference.
# A title may stand above the fence. After a quote, it could be part of a quoted prompt.
_OPENING_FENCE = re.compile(r'([^"\n]*+\n){0,50}? *(?P<fence>(?P<mark>`{3,}|~{3,})[\w \t-]*)\n')
_FENCE_LINE = re.compile(r"^ *(?:`{3,}|~{3,})[\w \t-]*$", re.MULTILINE)
_NOT_JSON_LINE = re.compile(r'^(?![ \t]*([{}\]"]|\[\s*[{\["])).+', re.MULTILINE)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Blames the file if memory runs out while it is read or parsed."""
    try:
        yield
    except MemoryError:
        problem = f"Out of memory while reading {name}."
        raise MemoryError(f"{problem} Shorten it, or free some memory.") from None


def read_text(path: Path, limit: int) -> str:
    """A file of at most `limit` bytes, unzipped and decoded, with plain newlines."""
    try:
        with path.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, str(path), limit)
            return read_stream(file, str(path), limit)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def without_fence(text: str) -> str:
    """Blanks the Markdown fences around data that was pasted, so that line numbers stay true."""
    opening = _OPENING_FENCE.match(text)
    if not opening:
        return text
    body = text[opening.end("fence") :]
    before, mark, after = body.rpartition(opening["mark"])
    if mark and before.rstrip(" ").endswith("\n"):
        body = before.rstrip(" ") + after
    return text[: opening.start("fence")] + body


def without_prose(text: str) -> str:
    """As `without_fence`, for JSON. Outside the fences, only what looks like JSON is kept."""
    if not _OPENING_FENCE.match(text):
        return text
    parts = _FENCE_LINE.split(text)
    parts[::2] = [_NOT_JSON_LINE.sub("", outside) for outside in parts[::2]]
    return "".join(parts)


def read_stream(stream: BinaryIO, name: str, limit: int) -> str:
    with reading(name):
        data = _read_bounded(stream, name, limit)
        if data.startswith(GZIP_MAGIC):
            try:
                data = _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name, limit)
            except (OSError, EOFError, zlib.error):
                raise InputError(f"{name} is a truncated or damaged gzip file.") from None
        if data.startswith(ZIP_MAGIC):
            raise InputError(f"{name} is a workbook or a zip archive. Save or extract it as text.")
        return _decode(data, name).replace("\r\n", "\n").replace("\r", "\n")


def _read_bounded(stream: BinaryIO | gzip.GzipFile, name: str, limit: int) -> bytearray:
    data = bytearray()
    while chunk := stream.read(1 << 20):
        data += chunk
        _check_size(len(data), name, limit)
    return data


def _check_size(size: int, name: str, limit: int) -> None:
    if size > limit:
        raise InputError(f"{name} is larger than the limit of {format_size(limit)}. Shorten it.")


def _decode(data: bytearray, name: str) -> str:
    from charset_normalizer import from_bytes

    # The library's score penalises symbols: its best() reads "Hi!\n" as two UTF-16 characters.
    # So the score sees only two bytes and rejects nothing, and our order ranks what decodes.
    matches = from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        threshold=math.inf,
        steps=1,
        chunk_size=2,
        preemptive_behaviour=False,  # A prompt may quote a web page's `charset=`.
    )
    readings = [reading for match in matches for reading in (match, *match.submatch)]
    for reading in sorted(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)):
        text = str(reading)
        # Most bytes are valid UTF-16 in either order. The right order starts with a Latin letter.
        if "\0" in text or (reading.encoding in _WITHOUT_BOM and text[0] > "\xff"):
            continue
        if reading.encoding == "cp1252":
            logger.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
        return text
    raise InputError(f"{name} is not a text file in Unicode or Windows-1252. Save it as UTF-8.")


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if start == _LFS_POINTER:
        raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")


def cache_folder(*names: str) -> Path:
    """A folder for files that can be computed again. It is created if it does not exist."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root.joinpath("minivllm", *names)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if not _is_read_only(folder):
            return folder
    return _temporary_copy(folder)


@cache
def _temporary_copy(folder: Path) -> Path:
    """Stands in for a read-only cache folder until the process ends."""
    copy = Path(tempfile.mkdtemp(prefix="minivllm-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    message = "Cannot write to %s, so %s stands in for this run. Set XDG_CACHE_HOME to keep it."
    logger.warning(message, folder, copy)
    with suppress(OSError):  # What cannot be read is a cache miss.
        for entry in folder.iterdir():
            if entry.is_dir():  # A converted model is large, and is never rewritten.
                (copy / entry.name).symlink_to(entry.resolve())
            else:
                shutil.copyfile(entry, copy / entry.name)
    return copy


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content, cached until the file changes."""
    status = path.stat()
    state = repr((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cached = cache_folder("digests") / hashlib.sha256(state.encode()).hexdigest()
    if not cached.is_file():
        with path.open("rb") as file:
            write_atomically(cached, hashlib.file_digest(file, "sha256").hexdigest())
    return cached.read_text()


def check_writable(path: Path) -> None:
    """Lets a command fail before its work, rather than when it writes the result."""
    target = path.resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    if _is_pipe_or_device(path):
        return
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is read-only. Choose another.")
    _refuse_read_only(path)


def _refuse_read_only(path: Path) -> None:
    """A rename asks only the folder's permission, so it would replace such a file."""
    if path.exists() and _is_read_only(path):
        raise InputError(f"Cannot write {path}: it is read-only. Name another, or chmod +w it.")


def _is_read_only(path: Path) -> bool:
    # The system lets root write anything, but a mode with no write bit is meant for root too.
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def _is_pipe_or_device(path: Path) -> bool:
    return path.exists() and not path.is_file()


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    target = path.resolve()
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        if _is_pipe_or_device(path):  # A rename would replace it with a plain file.
            path.write_bytes(data)
            return
        _refuse_read_only(path)
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def locked(path: Path, wait: bool = False, flag: str = "--output-json") -> Iterator[None]:
    """Keeps other commands from a file that this one reads and then writes again."""
    if _is_pipe_or_device(path):
        yield
        return
    # Each write replaces the file, so the lock is on another beside it.
    target = path.resolve()
    lock = target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.lock")
    with ExitStack() as stack:
        try:
            while True:
                file = stack.enter_context(lock.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                with suppress(FileNotFoundError):  # Its last holder may just have removed it.
                    if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                        break
                file.close()
            stack.callback(lock.unlink, missing_ok=True)
        except BlockingIOError:
            advice = f"Wait for it to end, or name another file with {flag}."
            raise InputError(f"Another command is using {path}. {advice}") from None
        except OSError as error:  # Some network file systems have no locks.
            logger.warning("Cannot lock %s (%s). Do not share it.", path, error.strerror)
        yield


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path` only if the block raises nothing."""
    target = path.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Name a new one.")
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.mkdir(parents=True)
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
