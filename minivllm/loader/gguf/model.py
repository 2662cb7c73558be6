"""What a GGUF file says of its model: its config, its types, and its tensors' names."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import NamedTuple

from minivllm.errors import InputError
from minivllm.loader.gguf.architectures import ARCHITECTURES, Architecture
from minivllm.loader.gguf.file import GgufFile, StoredTensor
from minivllm.loader.gguf.settings import ROPE_TENSORS, Settings
from minivllm.loader.gguf.vocabulary import end_ids
from minivllm.loader.scheme import Scheme
from minivllm.model.families import read_spec
from minivllm.model.spec import PoolingMode
from minivllm.utils.units import format_size

logger = logging.getLogger(__name__)

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The back ends' BLOCK_TYPES, which cannot be imported without torch.
OWN_WIDTH = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4")
# Matrices that the loader does not round either.
_ALWAYS_F32 = ("ffn_gate_inp", "position_embd", "ssm_conv1d", "shortconv.conv")
# By llama.cpp's numbers. Its 0 is no pooling, and its 4 is a reranker's head.
_POOLING_MODES: dict[int, PoolingMode] = {1: "mean", 2: "cls", 3: "lasttoken"}
_SUFFIXES = (".weight", ".bias", "")
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)


class Source(NamedTuple):
    """Where one of transformers' tensors is."""

    tensor: StoredTensor
    module: str  # ggml's name, without the layer.
    expert: int | None = None  # A layer's experts are stacked in one tensor.
    rows: range | None = None  # If the tensor has those of other modules too.
    values: StoredTensor | None = None  # Latent attention's W_v, if `tensor` is only its W_k.

    @property
    def shape(self) -> tuple[int, ...]:
        if self.values:
            heads, value_size, rank = self.values.shape
            return heads * (self.tensor.shape[-1] + value_size), rank
        shape = self.tensor.shape if self.expert is None else self.tensor.shape[1:]
        return (len(self.rows), *shape[1:]) if self.rows else shape


class GgufModel:
    def __init__(self, path: Path) -> None:
        self.file = file = GgufFile(path)
        self.architecture = _architecture(file)
        settings = Settings(file)
        try:
            self._tensors = _without_mtp(settings)
            self._matrices = [
                tensor
                for name, tensor in self._tensors.items()
                if name.endswith(".weight") and len(tensor.shape) > 1
                if not any(module in name for module in _ALWAYS_F32)
            ]
            self.config = self.architecture.config(settings) | {"dtype": self._dtype()}
            self.spec = read_spec(self.config)
            self.pooling_mode = _pooling_mode(settings)
        except (AttributeError, TypeError, ValueError, ArithmeticError, IndexError) as error:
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
        numbers = re.findall(r"\.(\d+)\.", name)
        pattern = re.sub(r"\.\d+\.", ".{}.", name)
        for (stored, key), suffix in product(self.architecture.names.items(), _SUFFIXES):
            if self.spec.names.without_root(re.sub(r"{\w+}", "{}", key)) + suffix == pattern:
                name = (f"blk.{numbers[0]}." if numbers else "") + stored + suffix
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
        names = self.architecture.names
        for name, tensor in self._tensors.items():
            layer, module, suffix = _split(name)
            if name in ROPE_TENSORS or (module == "attn_v_b" and self.spec.latent):
                continue
            if module + suffix in names:
                module, suffix = module + suffix, ""
            parts = self._parts(module, layer)
            if not parts.keys() <= names.keys():
                raise InputError(
                    f"{self.file.path} has the tensor {name}, which is not supported in this "
                    "architecture. Convert the model again, or choose another."
                )
            values = self._values_beside(tensor) if module == "attn_k_b" else None
            for part, rows in parts.items():
                key = names[part] + suffix
                for expert in range(tensor.shape[0]) if "{expert}" in key else [None]:
                    source = Source(tensor, part, expert, rows, values)
                    yield key.format(layer=layer, expert=expert), source

    def _parts(self, module: str, layer: int | None) -> dict[str, range | None]:
        """The converter may stack modules that we read apart, as with --fuse-qkv."""
        spec = self.spec
        heads = spec.attention_layers[layer].heads if layer in spec.attention_layers else None
        delta = spec.recurrent.delta if spec.recurrent else None
        if module == "attn_qkv" and heads and len(spec.names.qkv) > 1:
            query = heads.query * heads.size * (2 if spec.attention_gates else 1)
            sizes = {"attn_q": query} | dict.fromkeys(("attn_k", "attn_v"), heads.kv * heads.size)
        elif module == "ffn_gate_up_exps":
            sizes = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), spec.mlp_size)
        elif module == "attn_qkv_gate" and delta:
            sizes = {"attn_qkv": delta.qkv_width, "attn_gate": delta.value_width}
        elif module == "ssm_beta_alpha" and delta:
            sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), delta.value_heads)
        else:
            return {module: None}
        bounds = pairwise(accumulate(sizes.values(), initial=0))
        return {part: range(*span) for part, span in zip(sizes, bounds, strict=True)}

    def _values_beside(self, keys: StoredTensor) -> StoredTensor:
        """The keys are [heads, latent, size], and the values [heads, size, latent]."""
        name = keys.name.replace("attn_k_b", "attn_v_b")
        values = self._tensors.get(name)
        if not values or len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
            raise InputError(
                f"{self.file.path} lacks a tensor {name} that fits {keys.name}. "
                "Convert the model again."
            )
        return values


def _split(name: str) -> tuple[int | None, str, str]:
    """A tensor's layer, its module, and its suffix."""
    match = _TENSOR_NAME.fullmatch(name)
    assert match
    return int(match[1]) if match[1] else None, match[2], match[3]


def _pooling_mode(settings: Settings) -> PoolingMode | None:
    """The converter takes it from the files of sentence-transformers."""
    number = settings.get("pooling_type", 0)
    if number not in _POOLING_MODES:
        settings.refuse("pooling_type", "Pooling by other than the mean, first or last token")
    return _POOLING_MODES.get(number)


def _without_mtp(settings: Settings) -> dict[str, StoredTensor]:
    mtp_layers = range(settings.num_layers, settings["block_count"])
    tensors = settings.file.tensors.items()
    return {name: tensor for name, tensor in tensors if (_split(name)[0] or 0) not in mtp_layers}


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
    if file.get("prism.hadamard.version", None) is not None:
        raise InputError(f"{file.path} has Hadamard-rotated weights. Choose a file without them.")
    return ARCHITECTURES[name]


def _count(tensors: list[StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
