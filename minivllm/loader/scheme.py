"""How a model's weights are quantised: in its checkpoint, or as it loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from minivllm.errors import InputError
from minivllm.model.settings import Config
from minivllm.model.spec import ModelSpec
from minivllm.utils.options import check, integer, number
from minivllm_kernels.shapes import Format

ONLINE_FORMATS: tuple[Format, ...] = ("int8", "int4", "fp8")  # These need no quantised checkpoint.
GROUP_SIZES = (128, 64, 32)
MXFP4_ITEMSIZE = 17 / 32
BYTES_PER_GROUP = 4  # A scale and its zero point.


@dataclass(frozen=True)
class Scheme:
    method: str  # The value of --quantization.
    format: Format
    group: int | None = None  # Inputs that share a scale; None for a whole row.
    layout: str | None = None  # One of those in layouts.py; None if we quantise at load.
    block_rows: int = 1  # Outputs that share a scale.
    skip_embeddings: bool = False
    block_types: tuple[str, ...] = field(default=(), repr=False)  # ggml's, the commonest first.
    # The share of a GGUF file's weights that stay in blocks, and the mean bytes that one takes.
    block_share: float = field(default=0, repr=False)
    block_itemsize: float = field(default=0, repr=False)

    @property
    def bits(self) -> int:
        return 4 if self.format == "int4" else 8

    @property
    def embedding_format(self) -> Format | None:
        """The format of the embedding and the output head, which 4 bits would harm most."""
        if self.layout or self.skip_embeddings:
            return None
        return "fp8" if self.format == "fp8" else "int8"


MIXED = Scheme("mixed", "int4", group=32, layout="blocks")  # Made by `quantize --method mixed`.
MIXED_VERSION = 1


def weight_bytes(spec: ModelSpec, itemsize: int, scheme: Scheme | None) -> int:
    """An estimate from the spec alone. A checkpoint with unquantised layers takes more."""
    if scheme is None:
        return spec.parameters * itemsize
    if share := scheme.block_share:
        return round(spec.parameters * (share * scheme.block_itemsize + (1 - share) * itemsize))
    if scheme.layout == "mxfp4":
        matrices = (matrix for layer in spec.layers for matrix in layer.matrices.values())
        in_experts = sum(matrix.entries for matrix in matrices if matrix.experts > 1)
        return round(in_experts * MXFP4_ITEMSIZE + (spec.parameters - in_experts) * itemsize)
    bytes_per_weight = scheme.bits / 8 + BYTES_PER_GROUP / (scheme.group or spec.hidden_size)
    embedding_itemsize = 1 if scheme.embedding_format else itemsize
    embedding_bytes = (spec.parameters - spec.layer_parameters) * embedding_itemsize
    return round(spec.layer_parameters * bytes_per_weight + embedding_bytes)


def default_group_size(spec: ModelSpec) -> int:
    """The largest of GROUP_SIZES that divides every matrix's inputs, or else the smallest."""
    widths = {matrix.inputs for layer in spec.layers for matrix in layer.matrices.values()}
    for size in GROUP_SIZES:
        if all(width % size == 0 for width in widths):
            return size
    return GROUP_SIZES[-1]


def choose_scheme(
    spec: ModelSpec, stored: Scheme | None, requested: str | None, group_size: int | None
) -> Scheme | None:
    """Reconciles the checkpoint's scheme with --quantization and --group-size."""
    if stored:
        if requested not in (None, stored.method) or group_size not in (None, stored.group):
            raise InputError(
                f"The checkpoint is already quantised with {stored.method}. "
                "Drop --quantization and --group-size, or use the 16-bit original."
            )
        return stored
    if requested in ONLINE_FORMATS:
        if requested == "int4" and not group_size:
            group_size = default_group_size(spec)
        return Scheme(requested, requested, group_size, skip_embeddings=spec.fragile_head)
    if requested == "gguf":
        raise InputError(
            "The model is not a quantised GGUF file. Name one, or drop --quantization."
        )
    if requested:
        raise InputError(
            f"The checkpoint is not quantised with {requested}. Make one with `minivllm quantize`, "
            f"or quantise as it loads with --quantization {', '.join(ONLINE_FORMATS)}."
        )
    if group_size:
        raise InputError("--group-size needs --quantization.")
    return None


def read_scheme(config: Any) -> Scheme | None:
    """Reads config.json's `quantization_config`."""
    if not config:
        return None
    if not isinstance(config, Mapping):
        raise InputError("quantization_config should be a JSON object.")
    return _READERS[_expect(config, "quant_method", list(_READERS))](config)


def _expect(
    config: Config, key: str, supported: list[Any], default: Any = None, alias: str = ""
) -> Any:
    """Returns a setting if its value is supported. Some quantisers write it under `alias`."""
    if alias and config.get(key) is None and config.get(alias) is not None:
        key = alias
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise InputError(
            f"Quantisation with {key} {value!r} is not supported: only "
            f"{', '.join(map(str, supported))}. Use the 16-bit original."
        )
    return value


def _group_size(size: Any) -> int | None:
    return None if size in (None, -1) else int(check("group_size", size, integer(1)))


def _block_shape(shape: Any) -> tuple[int, int | None]:
    """The outputs and the inputs that share a scale."""
    if not shape:
        return 1, None
    if not isinstance(shape, list) or len(shape) != 2:
        raise InputError(f"A block of scales has two sides, not {shape!r}.")
    return _group_size(shape[0]) or 1, _group_size(shape[1])


def _awq(config: Config) -> Scheme:
    _expect(config, "bits", [4], default=4, alias="w_bit")
    _expect(config, "version", ["gemm"], default="gemm", alias="format")
    _expect(config, "zero_point", [True], default=True)
    if config.get("backend") == "llm-awq":
        raise InputError("AWQ with backend 'llm-awq' is not supported: only AutoAWQ's layout.")
    group_size = _group_size(config.get("group_size", config.get("q_group_size", 128)))
    return Scheme("awq", "int4", group_size, layout="awq")


def _gptq(config: Config) -> Scheme:
    format: Format = "int4" if _expect(config, "bits", [4, 8]) == 4 else "int8"
    layouts = ["gptq", "gptq_v2"]
    layout = _expect(config, "checkpoint_format", layouts, default="gptq", alias="format")
    _expect(config, "is_marlin_format", [False], default=False)
    _expect(config, "pack_dtype", ["int32"], default="int32")
    _expect(config, "rotation", [None])
    # A rule that starts with "-:" only leaves modules unquantised.
    if any(not rule.startswith("-:") for rule in config.get("dynamic") or ()):
        raise InputError("GPTQ with `dynamic` settings for some layers is not supported.")
    return Scheme("gptq", format, _group_size(config.get("group_size")), layout)


def _fp8(config: Config) -> Scheme:
    _expect(config, "fmt", ["e4m3"], default="e4m3")
    block_rows, group_size = _block_shape(config.get("weight_block_size"))
    return Scheme("fp8", "fp8", group_size, "scaled", block_rows)


def _compressed_tensors(config: Config) -> Scheme:
    formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
    layout = "packed" if _expect(config, "format", formats) == "pack-quantized" else "scaled"
    _expect(config.get("sparsity_config") or {}, "format", ["dense"], default="dense")
    if config.get("transform_config"):
        raise InputError("compressed-tensors with a transform_config is not supported.")
    groups = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
    if not groups or any(group != groups[0] for group in groups):
        raise InputError("compressed-tensors is supported only with one scheme for all weights.")
    weights = groups[0]
    is_float = _expect(weights, "type", ["int", "float"], default="int") == "float"
    bits = _expect(weights, "num_bits", [4, 8] if layout == "packed" else [8], default=8)
    _expect(weights, "strategy", ["tensor", "channel", "group", "block"], default="channel")
    block_rows, block_columns = _block_shape(weights.get("block_structure"))
    group_size = block_columns or _group_size(weights.get("group_size"))
    int_format: Format = "int4" if bits == 4 else "int8"
    format = "fp8" if is_float else int_format
    return Scheme("compressed-tensors", format, group_size, layout, block_rows)


def _mixed(config: Config) -> Scheme:
    if config.get("version") != MIXED_VERSION:
        raise InputError(
            f"Its quantisation has version {config.get('version')!r}, and this minivllm reads "
            f"version {MIXED_VERSION}. Upgrade minivllm."
        )
    bits = check("bits_per_weight", config.get("bits_per_weight"), number(0, above=True))
    types = tuple(config.get("types") or ())
    return replace(MIXED, block_types=types, block_share=1, block_itemsize=bits / 8)


_READERS: dict[str, Callable[[Config], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "mxfp4": lambda config: Scheme("mxfp4", "int4", 32, layout="mxfp4", block_types=("MXFP4",)),
    "compressed-tensors": _compressed_tensors,
    "minivllm": _mixed,
}
