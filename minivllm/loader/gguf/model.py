"""What a GGUF file says of its model: its config, its types, and its tensors' names."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from minivllm.errors import InputError
from minivllm.loader.gguf.architectures import ARCHITECTURES, ROPE_TENSORS, Architecture, Settings
from minivllm.loader.gguf.file import GgufFile, StoredTensor
from minivllm.loader.gguf.vocabulary import end_ids
from minivllm.loader.scheme import Scheme
from minivllm.model.families import read_spec
from minivllm.utils.units import format_size

logger = logging.getLogger(__name__)

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The back ends' BLOCK_TYPES, which cannot be imported without torch.
OWN_WIDTH = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4")
_ALWAYS_F32 = ("ffn_gate_inp", "position_embd")  # Matrices that the loader does not round either.
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(\.weight|\.bias)")


class Source(NamedTuple):
    """Where one of transformers' tensors is."""

    tensor: StoredTensor
    module: str  # ggml's name, without the layer.
    expert: int | None = None  # A layer's experts are stacked in one tensor.
    rows: range | None = None  # If the tensor has those of other modules too.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.tensor.shape if self.expert is None else self.tensor.shape[1:]
        return (len(self.rows), *shape[1:]) if self.rows else shape


class GgufModel:
    def __init__(self, path: Path) -> None:
        self.file = file = GgufFile(path)
        self.architecture = _architecture(file)
        self._matrices = [
            tensor
            for name, tensor in file.tensors.items()
            if name.endswith(".weight") and len(tensor.shape) > 1
            if not any(module in name for module in _ALWAYS_F32)
        ]
        try:
            self.config = self.architecture.config(Settings(file)) | {"dtype": self._dtype()}
            self.spec = read_spec(self.config)
        except (AttributeError, TypeError, ValueError, ArithmeticError) as error:
            named = str(error).startswith(str(path))
            raise InputError(str(error) if named else f"{path}: {error}") from error
        if self.scheme():  # This tells a model's files apart wherever the config is a cache's key.
            types = dict(Counter(tensor.type for tensor in self._matrices))
            self.config["quantization_config"] = {"quant_method": "gguf", "types": types}
        self.sources = dict(self._sources())  # By the keys of transformers' checkpoint.

    def scheme(self) -> Scheme | None:
        blocks = [tensor for tensor in self._matrices if tensor.type in OWN_WIDTH]
        if not blocks:
            return None
        count, nbytes = _count(blocks), sum(tensor.nbytes for tensor in blocks)
        return Scheme(
            "gguf",
            "int4" if nbytes < 0.8 * count else "int8",  # The nearer of ours, for estimates.
            group=32,
            layout="gguf",
            block_types=tuple(type for type, _ in Counter(t.type for t in blocks).most_common()),
            block_share=count / _count(self._matrices),
            block_itemsize=nbytes / count,
        )

    def end_ids(self) -> set[int]:
        return end_ids(self.file)

    def warn_of_widening(self, itemsize: int) -> None:
        tensors = [one for one in self._matrices if one.type not in (*OWN_WIDTH, *FLOAT_TYPES)]
        if tensors:
            logger.warning(
                "%s has %s weights, which are widened to %d bits: %s in memory, for %s in the "
                "file. Q4_K_M, Q5_K_M, Q6_K and Q8_0 run at their own width.",
                self.file.path.name,
                ", ".join(sorted({tensor.type for tensor in tensors})),
                8 * itemsize,
                format_size(_count(tensors) * itemsize),
                format_size(sum(tensor.nbytes for tensor in tensors)),
            )

    def lacks(self, name: str) -> InputError:
        """The error for one of transformers' tensors, under the name that the file would use."""
        module, _, suffix = name.rpartition(".")
        numbers = re.findall(r"\.(\d+)\.", module)
        pattern = re.sub(r"\.\d+\.", ".{}.", module)
        for stored, key in self.architecture.names.items():
            if self.spec.names.without_root(re.sub(r"{\w+}", "{}", key)) == pattern:
                name = f"blk.{numbers[0]}.{stored}.{suffix}" if numbers else f"{stored}.{suffix}"
        return InputError(f"{self.file.path} lacks the tensor {name}. Convert the model again.")

    def misshapen(self, key: str, shape: tuple[int, ...]) -> InputError:
        source = self.sources[key]
        return InputError(
            f"{source.tensor.name} in {self.file.path} has shape {source.shape}, and the file's "
            f"metadata implies {shape}. Convert the model again."
        )

    def _dtype(self) -> str:
        """The narrowest type that holds every matrix of floats exactly."""
        stored = {FLOAT_TYPES[one.type] for one in self._matrices if one.type in FLOAT_TYPES}
        return "float32" if len(stored) > 1 else next(iter(stored), self.architecture.dtype)

    def _sources(self) -> Iterator[tuple[str, Source]]:
        for name, tensor in self.file.tensors.items():
            if name in ROPE_TENSORS:
                continue
            match = _TENSOR_NAME.fullmatch(name)
            if not match or not (parts := self._parts(match[2])):
                raise InputError(
                    f"{self.file.path} has the tensor {name}, which is not supported in this "
                    "architecture. Convert the model again, or choose another."
                )
            for module, rows in parts.items():
                key = self.architecture.names[module] + match[3]
                for expert in range(tensor.shape[0]) if "{expert}" in key else [None]:
                    source = Source(tensor, module, expert, rows)
                    yield key.format(layer=match[1], expert=expert), source

    def _parts(self, module: str) -> dict[str, range | None]:
        """The converter's --fuse-qkv stacks modules that transformers keeps apart."""
        if module in self.architecture.names:
            return {module: None}
        if module != "attn_qkv":
            return {}
        heads = self.spec.heads
        k, v, end = accumulate(count * heads.size for count in (heads.query, heads.kv, heads.kv))
        return {"attn_q": range(k), "attn_k": range(k, v), "attn_v": range(v, end)}


def _architecture(file: GgufFile) -> Architecture:
    kind = file.get("general.type", "model")
    name = file.get("general.architecture", None)
    if kind == "adapter":
        raise InputError(
            f"{file.path} is a LoRA adapter. Merge it into its model with llama-export-lora."
        )
    if kind in ("mmproj", "clip-vision") or name == "clip":
        raise InputError(f"{file.path} is a vision projector (mmproj). Name the model's own file.")
    if kind == "imatrix" or not file.tensors:
        raise InputError(f"{file.path} holds no model's weights. Name the model's own file.")
    if name not in ARCHITECTURES:
        raise InputError(
            f"{file.path} has the architecture {name!r}, which is not supported in GGUF: only "
            f"{', '.join(ARCHITECTURES)}. Try the model's safetensors."
        )
    if not file.get(f"{name}.attention.causal", True):
        raise InputError(f"{file.path} does not generate text. Choose a causal model.")
    return ARCHITECTURES[name]


def _count(tensors: list[StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
