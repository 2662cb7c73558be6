"""How a model's weights are quantised: by its checkpoint, or as it loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from minivllm.errors import InputError
from minivllm.model.spec import ModelSpec
from minivllm.utils.options import check, integer
from minivllm_kernels.shapes import Format

Settings = Mapping[str, Any]

AT_LOAD: tuple[Format, ...] = ("int8", "int4", "fp8")
GROUP_SIZES = (128, 64, 32)
GROUP_BYTES = 4  # A scale and its zero point.


@dataclass(frozen=True)
class Scheme:
    method: str  # The value of --quantization.
    format: Format
    group: int | None = None  # Inputs that share a scale; None for a whole row.
    layout: str | None = None  # Of the checkpoint's tensors; None if we round as we load.
    block_rows: int = 1  # Outputs that share a scale.
    spares_tables: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.format == "int4" else 8

    @property
    def table_format(self) -> Format | None:
        """For the embedding and the output head, which 4 bits would harm most."""
        if self.layout or self.spares_tables:
            return None
        return "fp8" if self.format == "fp8" else "int8"


def weight_bytes(spec: ModelSpec, itemsize: int, scheme: Scheme | None) -> int:
    """Before the weights are read. A checkpoint that keeps some layers wide takes more."""
    if scheme is None:
        return spec.parameters * itemsize
    entry = scheme.bits / 8 + GROUP_BYTES / (scheme.group or spec.hidden_size)
    tables = (spec.parameters - spec.layer_parameters) * (1 if scheme.table_format else itemsize)
    return round(spec.layer_parameters * entry + tables)


def default_group(spec: ModelSpec) -> int:
    """The largest that leaves no group short."""
    widths = [matrix.inputs for matrix in spec.matrices.values()]
    fitting = (size for size in GROUP_SIZES if not any(width % size for width in widths))
    return next(fitting, GROUP_SIZES[-1])


def choose_scheme(
    spec: ModelSpec, stored: Scheme | None, asked: str | None, group: int | None
) -> Scheme | None:
    if stored:
        if asked not in (None, stored.method) or group not in (None, stored.group):
            raise InputError(
                f"The checkpoint is already quantised with {stored.method}. "
                "Drop --quantization and --group-size, or use the 16-bit original."
            )
        return stored
    for format in AT_LOAD:
        if asked == format:
            size = group or (default_group(spec) if asked == "int4" else None)
            return Scheme(format, format, size, spares_tables=spec.fragile_head)
    if asked:
        raise InputError(
            f"The checkpoint is not quantised with {asked}. Make one with `minivllm quantize`, "
            f"or round as it loads with --quantization {', '.join(AT_LOAD)}."
        )
    if group:
        raise InputError("--group-size needs --quantization.")
    return None


def read_scheme(settings: Any) -> Scheme | None:
    """From config.json's `quantization_config`."""
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise InputError("quantization_config should be a JSON object.")
    return _METHODS[_expect(settings, "quant_method", None, *_METHODS)](settings)


def _expect(settings: Settings, keys: str, default: Any, *known: Any) -> Any:
    """The first of these keys that is set: quantisers have renamed them over time."""
    key = next((one for one in keys.split() if settings.get(one) is not None), keys.split()[0])
    value = default if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        raise InputError(
            f"Quantisation with {key} {value!r} is not supported: only "
            f"{', '.join(map(str, known))}. Use the 16-bit original."
        )
    return value


def _group(size: Any) -> int | None:
    return None if size in (None, -1) else int(check("group_size", size, integer(1)))


def _blocks(shape: Any) -> tuple[int, int | None]:
    if not shape:
        return 1, None
    if not isinstance(shape, list) or len(shape) != 2:
        raise InputError(f"A block of scales has two sides, not {shape!r}.")
    return _group(shape[0]) or 1, _group(shape[1])


def _awq(settings: Settings) -> Scheme:
    _expect(settings, "bits w_bit", 4, 4)
    _expect(settings, "version format", "gemm", "gemm")
    _expect(settings, "zero_point", True, True)
    if settings.get("backend") == "llm-awq":
        raise InputError("AWQ with backend 'llm-awq' is not supported: only AutoAWQ's layout.")
    group = _group(settings.get("group_size", settings.get("q_group_size", 128)))
    return Scheme("awq", "int4", group, "awq")


def _gptq(settings: Settings) -> Scheme:
    bits = _expect(settings, "bits", None, 4, 8)
    layout = _expect(settings, "checkpoint_format format", "gptq", "gptq", "gptq_v2")
    _expect(settings, "is_marlin_format", False, False)
    _expect(settings, "pack_dtype", "int32", "int32")
    _expect(settings, "rotation", None, None)
    if any(not rule.startswith("-:") for rule in settings.get("dynamic") or ()):
        raise InputError("GPTQ with `dynamic` settings for some layers is not supported.")
    return Scheme(
        "gptq", "int4" if bits == 4 else "int8", _group(settings.get("group_size")), layout
    )


def _fp8(settings: Settings) -> Scheme:
    _expect(settings, "fmt", "e4m3", "e4m3")
    rows, group = _blocks(settings.get("weight_block_size"))
    return Scheme("fp8", "fp8", group, "scaled", rows)


def _compressed_tensors(settings: Settings) -> Scheme:
    layouts = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    packed = _expect(settings, "format", None, *layouts) == layouts[0]
    _expect(settings.get("sparsity_config") or {}, "format", "dense", "dense")
    if settings.get("transform_config"):
        raise InputError("compressed-tensors with a transform_config is not supported.")
    groups = [one.get("weights") or {} for one in (settings.get("config_groups") or {}).values()]
    if not groups or any(one != groups[0] for one in groups):
        raise InputError("compressed-tensors is supported only with one scheme for all weights.")
    weights = groups[0]
    is_float = _expect(weights, "type", "int", "int", "float") == "float"
    bits = _expect(weights, "num_bits", 8, *([4, 8] if packed else [8]))
    _expect(weights, "strategy", "channel", "tensor", "channel", "group", "block")
    rows, block = _blocks(weights.get("block_structure"))
    format: Format = "fp8" if is_float else "int4" if bits == 4 else "int8"
    group = block or _group(weights.get("group_size"))
    return Scheme("compressed-tensors", format, group, "packed" if packed else "scaled", rows)


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}
