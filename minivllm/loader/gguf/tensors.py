"""Reads a GGUF file's tensors as transformers has them, one at a time."""

import logging
import math
from functools import cache

import gguf
import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.gguf.model import FLOAT_TYPES, GgufModel, Source
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.quantised import Region
from minivllm_kernels.shapes import DeltaHeads

logger = logging.getLogger(__name__)


class GgufTensors:
    def __init__(self, model: GgufModel) -> None:
        self.path = model.file.path
        self._model = model
        delta = model.spec.recurrent.delta if model.spec.recurrent else None
        # Value heads are out of order only where several share a key head.
        self._delta = delta if delta and delta.value_heads > delta.key_heads else None

    def entries(self) -> dict[str, tuple[torch.dtype | None, int]]:
        dtype = getattr(torch, self._model.config["dtype"])
        return {key: (dtype, math.prod(one.shape)) for key, one in self._model.sources.items()}

    def tensor(self, key: str) -> Tensor:
        """Any type but the three of floats comes as float32."""
        source = self._model.sources[key]
        spec = self._model.spec
        tensor = self._in_our_order(source, self._floats(source))
        if source.values:
            values = self._floats(Source(source.values, "attn_v_b"))
            return torch.cat([tensor.mT, values], dim=1).flatten(0, 1)
        match source.module:
            case "ssm_a":  # The converter stored -exp(A_log).
                return tensor.neg().log()
            case "ssm_conv1d" | "shortconv.conv" if tensor.ndim == 2:
                return tensor[:, None]
            case "ffn_gate_inp_shexp":
                return tensor.view(1, -1)
            case "ssm_out" if (perm := self._tiled_columns(source)) is not None:
                return tensor[:, perm.argsort()]
        if spec.norm_offset and source.module.endswith("norm") and source.module != "ssm_norm":
            return tensor.float() - spec.norm_offset  # The converter added it.
        is_transposed = spec.names.transposed and source.tensor.name.startswith("blk.")
        return tensor.t() if is_transposed else tensor

    def blocks(self, key: str, shape: tuple[int, int], region: Region | None) -> BlockMatrix | None:
        """Returns None for a matrix that cannot stay in its blocks, which `tensor` then gives."""
        source = self._model.sources[key]
        type = source.tensor.type
        if type not in BLOCK_TYPES or source.shape != shape or source.values:
            return None
        size = BLOCK_TYPES[type].size
        matrix = BlockMatrix(type, self._in_our_order(source, self._bytes(source)), shape[1])
        rows, columns = region or Region([range(shape[0])], range(shape[1]))
        if (perm := self._tiled_columns(source)) is not None:
            # A block may span two heads, so the inputs are reordered and not the columns.
            is_held = (columns.start <= perm) & (perm < columns.stop)
            kept = is_held.view(-1, size).all(1)
            if kept.sum() * size == len(columns):
                data = matrix.take(rows, range(shape[1])).data.unflatten(1, (len(kept), -1))
                own_perm = perm[is_held] - columns.start
                return BlockMatrix(type, data[:, kept].flatten(1), len(columns), own_perm)
        elif not (columns.start % size or columns.stop % size):
            return matrix.take(rows, columns)
        _warn_of_cut(source.module)
        return None

    def _floats(self, source: Source) -> Tensor:
        data, type = self._bytes(source), source.tensor.type
        if type in FLOAT_TYPES:
            return data.view(getattr(torch, FLOAT_TYPES[type]))
        return self._dequantise(source, data)

    def _bytes(self, source: Source) -> Tensor:
        data = torch.from_numpy(source.tensor.mapped())
        data = data if source.expert is None else data[source.expert]
        if not source.rows:
            return data
        rows = data.view(source.tensor.shape[0], -1) if len(source.shape) == 1 else data
        rows = rows[source.rows.start : source.rows.stop]
        return rows.flatten() if len(source.shape) == 1 else rows

    def _dequantise(self, source: Source, data: Tensor) -> Tensor:
        type = gguf.GGMLQuantizationType[source.tensor.type]
        try:
            return torch.from_numpy(gguf.dequantize(data.numpy(), type))
        except NotImplementedError:
            raise InputError(
                f"{source.tensor.name} in {self.path} is {type.name}, which the gguf package "
                "cannot decode. Choose another type, such as Q4_K_M."
            ) from None

    def _in_our_order(self, source: Source, rows: Tensor) -> Tensor:
        """Blocks move with their rows."""
        delta = self._delta
        if delta and (span := _value_rows(delta).get(source.module)) and span.stop == len(rows):
            grouped = span.start + _tiled_order(delta, len(span)).argsort()
            return rows[torch.cat([torch.arange(span.start), grouped])]
        size = self._model.spec.heads.size
        is_rotated = self._model.architecture.interleaved and source.module in ("attn_q", "attn_k")
        if not is_rotated or len(rows) % size:
            return rows
        # Our RoPE pairs row i of a head with row i + size / 2.
        return rows.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)

    def _tiled_columns(self, source: Source) -> Tensor | None:
        """The input that each column of a delta rule's output projection takes."""
        delta = self._delta
        if not delta or source.module != "ssm_out" or source.shape[1:] != (delta.value_width,):
            return None
        return _tiled_order(delta, delta.value_width).int()


def _value_rows(delta: DeltaHeads) -> dict[str, range]:
    """The rows that belong to the value heads, in each module that has some."""
    return {
        **dict.fromkeys(("attn_qkv", "ssm_conv1d"), range(2 * delta.key_width, delta.qkv_width)),
        **dict.fromkeys(
            ("ssm_a", "ssm_dt.bias", "ssm_alpha", "ssm_beta"), range(delta.value_heads)
        ),
        "attn_gate": range(delta.value_width),
    }


def _tiled_order(delta: DeltaHeads, width: int) -> Tensor:
    """Our index of each of the file's. There, value heads take the key heads in turn."""
    grouped = torch.arange(width).view(delta.key_heads, -1, width // delta.value_heads)
    return grouped.transpose(0, 1).flatten()


@cache
def _warn_of_cut(module: str) -> None:
    logger.warning(
        "Tensor parallelism would cut the blocks of %s, so it is widened to --dtype, and takes "
        "more memory. Pipeline parallelism would not.",
        module,
    )
