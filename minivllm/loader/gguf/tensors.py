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

logger = logging.getLogger(__name__)


class GgufTensors:
    def __init__(self, model: GgufModel) -> None:
        self.path = model.file.path
        self._model = model

    def entries(self) -> dict[str, tuple[torch.dtype | None, int]]:
        dtype = getattr(torch, self._model.config["dtype"])
        return {key: (dtype, math.prod(one.shape)) for key, one in self._model.sources.items()}

    def tensor(self, key: str) -> Tensor:
        """Any type but the three of floats comes as float32."""
        source = self._model.sources[key]
        type, spec = source.tensor.type, self._model.spec
        data = self._bytes(source)
        if type in FLOAT_TYPES:
            tensor = data.view(getattr(torch, FLOAT_TYPES[type]))
        else:
            tensor = self._dequantise(source, data)
        tensor = self._in_our_order(source, tensor)
        if spec.norm_offset and source.module.endswith("norm"):  # The converter added it.
            return tensor.float() - spec.norm_offset
        is_transposed = spec.names.transposed and source.tensor.name.startswith("blk.")
        return tensor.t() if is_transposed else tensor

    def blocks(self, key: str, shape: tuple[int, int], region: Region | None) -> BlockMatrix | None:
        """Returns None for a matrix that cannot stay in its blocks, which `tensor` then gives."""
        source = self._model.sources[key]
        type = source.tensor.type
        if type not in BLOCK_TYPES or source.shape != shape:
            return None
        size = BLOCK_TYPES[type].size
        if region and (region.columns.start % size or region.columns.stop % size):
            _warn_of_cut(source.module)
            return None
        matrix = BlockMatrix(type, self._in_our_order(source, self._bytes(source)), shape[1])
        return matrix.take(*region) if region else matrix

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
        """Our RoPE pairs row i of a head with row i + size / 2. Blocks move with their rows."""
        size = self._model.spec.heads.size
        is_rotated = self._model.architecture.interleaved and source.module in ("attn_q", "attn_k")
        if not is_rotated or len(rows) % size:
            return rows
        return rows.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)


@cache
def _warn_of_cut(module: str) -> None:
    logger.warning(
        "Tensor parallelism would cut the blocks of %s, so it is widened to --dtype, and takes "
        "more memory. Pipeline parallelism would not.",
        module,
    )
