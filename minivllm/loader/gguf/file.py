"""A GGUF file's header: its metadata, and where its tensors are."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_VERSION, GGUFReader, GGUFValueType

from minivllm.errors import InputError
from minivllm.loader.gguf.locate import shard_names
from minivllm.utils.files import refuse_lfs_pointer

_ARRAY_HEADER = struct.Struct("<IQ")  # The items' type, and their number.
_STRING_LENGTH = struct.Struct("<Q")
_FETCH_AGAIN = "Delete it and fetch it again."
_REQUIRED: Any = object()


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    type: str  # Such as F16 or Q4_K.
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.
    offset: int
    nbytes: int

    def mapped(self) -> np.ndarray:
        """uint8 [..., bytes of a row]. Its pages count as resident only while the array lives."""
        data = np.memmap(self.path, np.uint8, "c", self.offset, self.nbytes)
        return np.asarray(data).reshape(*self.shape[:-1], -1)


class GgufFile:
    """A model in one file, or in the shards that follow `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._metadata, self.tensors = _read_header(path)
        self.paths = [path.with_name(name) for name in shard_names(path.name)]
        if (count := self.get("split.count", 1) or 1) != len(self.paths):
            raise InputError(
                f"{path} is one of {count} shards. Keep them together, "
                f"under names that end as in -00001-of-{count:05}.gguf."
            )
        for shard in self.paths[1:]:
            if not shard.is_file():
                raise InputError(f"The shard {shard} is missing. Fetch all {count} of them.")
            self.tensors |= _read_header(shard)[1]
        if self.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise InputError(f"The shards of {path} do not belong together. Fetch them again.")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._metadata.get(key, default)
        if value is _REQUIRED:
            raise InputError(f"{self.path} lacks the key {key}. Convert the model again.")
        return value.read() if isinstance(value, _Array) else value


@dataclass(frozen=True)
class _Array:
    """An array stays in the file until it is asked for, since a vocabulary is large."""

    path: Path
    offset: int
    nbytes: int

    def read(self) -> list[Any]:
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset).tobytes()
        type, count = _ARRAY_HEADER.unpack_from(data)
        if type != GGUFValueType.STRING:
            dtype = GGUFReader.gguf_scalar_to_np[type]
            return list(np.frombuffer(data, dtype, count, _ARRAY_HEADER.size).tolist())
        spans = _string_spans(data, _ARRAY_HEADER.size, count)
        return [data[start:end].decode(errors="replace") for start, end in spans]


class _Reader(GGUFReader):  # type: ignore[misc]
    """The package makes objects for each item of an array, which takes seconds for a vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        type, count = _ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
        end = int(orig_offs) + _ARRAY_HEADER.size
        if type == GGUFValueType.STRING:
            for _, end in _string_spans(self.data.data, end, count):  # noqa: B007, B020
                pass
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[type]).itemsize
        return end - orig_offs, [np.array([orig_offs, end - orig_offs])], [0], [GGUFValueType.ARRAY]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)


def _string_spans(data: Any, offset: int, count: int) -> Iterator[tuple[int, int]]:
    for _ in range(count):
        start = offset + 8
        offset = start + _STRING_LENGTH.unpack_from(data, offset)[0]
        yield start, offset


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    _check_version(path)
    try:
        reader = _Reader(path)
        if not all(tensor.n_bytes and len(tensor.shape) for tensor in reader.tensors):
            raise ValueError("a tensor is empty")
        metadata = {
            key: _Array(path, *field.parts[-1].tolist())
            if field.types == [GGUFValueType.ARRAY]
            else field.contents()
            for key, field in reader.fields.items()
        }
    except (EOFError, struct.error):
        size = path.stat().st_size
        raise InputError(f"{path} is cut short, at {size:,} bytes. {_FETCH_AGAIN}") from None
    except (ValueError, LookupError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            raise InputError(
                f"{path} has a tensor type that is too new for the gguf package. "
                "Run `pip install -U gguf`, or choose another type, such as Q4_K_M."
            ) from error
        raise InputError(f"{path} is damaged ({str(error)[:80]}). {_FETCH_AGAIN}") from error
    return metadata, {
        tensor.name: StoredTensor(
            path,
            tensor.name,
            tensor.tensor_type.name,
            tuple(tensor.shape.tolist()[::-1]),
            tensor.data_offset,
            tensor.n_bytes,
        )
        for tensor in reader.tensors
    }


def _check_version(path: Path) -> None:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        magic, version_bytes = file.read(4), file.read(4)
    if len(version_bytes) < 4 and b"GGUF".startswith(magic):
        raise InputError(f"{path} is empty or cut short. {_FETCH_AGAIN}")
    if magic in (b"lmgg", b"fmgg", b"tjgg"):
        raise InputError(f"{path} is in the GGML format that came before GGUF. Get a newer file.")
    if magic != b"GGUF":
        raise InputError(
            f"{path} is not a GGUF file. Name one, or the folder that holds config.json."
        )
    version = int.from_bytes(version_bytes, "little")
    if version and version % 2**16 == 0:
        raise InputError(f"{path} is big-endian. Run `gguf-convert-endian FILE little` on it.")
    if version < 2:
        raise InputError(f"{path} is GGUF version {version}, which is too old. Get a newer file.")
    if version > GGUF_VERSION:
        raise InputError(
            f"{path} is GGUF version {version}, which is too new: the gguf package reads up to "
            f"{GGUF_VERSION}. Run `pip install -U gguf minivllm`."
        )
