"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import gzip
import hashlib
import io
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from minivllm.errors import InputError
from minivllm.utils.units import format_size

_GZIP, _ZIP = b"\x1f\x8b", b"PK\x03\x04"
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it goes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, limit: int, fallback: str | None = None) -> str:
    """A file of at most `limit` bytes, unzipped and decoded, with plain newlines.

    `fallback` is the encoding to take for a file that is not Unicode.
    """
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise _too_large(str(path), limit)
            return read_stream(file, str(path), limit, fallback)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_stream(stream: BinaryIO, name: str, limit: int, fallback: str | None = None) -> str:
    data = _read_bounded(stream, name, limit)
    if data.startswith(_GZIP):
        try:
            data = _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name, limit)
        except (OSError, EOFError, zlib.error):
            raise InputError(f"{name} is a truncated or damaged gzip file.") from None
    if data.startswith(_ZIP):
        raise InputError(f"{name} is a workbook or a zip archive. Save or extract it as text.")
    return _decode(data, name, fallback).replace("\r\n", "\n").replace("\r", "\n")


def _read_bounded(stream: BinaryIO | gzip.GzipFile, name: str, limit: int) -> bytearray:
    data = bytearray()
    while piece := stream.read(1 << 20):
        data += piece
        if len(data) > limit:
            raise _too_large(name, limit)
    return data


def _too_large(name: str, limit: int) -> InputError:
    return InputError(f"{name} is larger than the limit of {format_size(limit)}. Use a part of it.")


def _decode(data: bytearray, name: str, fallback: str | None) -> str:
    encoding = next((code for mark, code in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:2].count(0) == 1:  # UTF-16 without its mark.
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode(fallback or "latin-1", errors="replace")
        if fallback is None and "\0" not in text:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(f"{name}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{name} is not a text file.")
    return text


def cache_folder(*parts: str) -> Path:
    """A folder, made if need be, for what can be computed again."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root.joinpath("minivllm", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def file_digest(path: Path) -> str:
    """Of its content. A large file is read once for each state that it is seen in."""
    status = path.stat()
    state = repr((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    note = cache_folder("digests") / hashlib.sha256(state.encode()).hexdigest()
    if not note.is_file():
        with path.open("rb") as file:
            write_atomically(note, hashlib.file_digest(file, "sha256").hexdigest())
    return note.read_text()


def check_writable(path: Path) -> None:
    """Fail now, rather than after the work whose result was to go there."""
    target = path.resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    if _is_stream(path):
        return
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is read-only. Choose another.")


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        if _is_stream(path):  # A pipe or a device must be written, not replaced.
            path.write_bytes(data)
            return
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft, which becomes `path` only if the block ends well."""
    target = path.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Name a new one.")
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.mkdir(parents=True)
        yield draft
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
