"""Rounds each matrix to every block type that it can take, for `--method mixed` to choose from."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minivllm.loader.loader import Loader
from minivllm.model.layer_spec import Matrix
from minivllm.quantize.block_rounding import damped_feedback, round_to_blocks
from minivllm.quantize.calibration import collect_hessians
from minivllm.quantize.gptq import no_feedback
from minivllm.quantize.options import MatrixId, matrices_by_id
from minivllm.quantize.patches import Patch, split_modules
from minivllm.utils.progress import ProgressCallback
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix

# The narrowest come first. K-quants are more accurate for their size, but need rows of 256.
_K_QUANTS = ("Q4_K", "Q5_K", "Q6_K", "Q8_0")
_PLAIN_QUANTS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


@dataclass
class Candidates:
    """One matrix. Fused modules share a type, so that one kernel runs them."""

    layer: int | None  # None for the embeddings and the head.
    name: str
    prefix: str  # Of its modules' names.
    shape: Matrix
    is_skipped: bool = False
    rounded: dict[str, BlockMatrix] = field(default_factory=dict)  # By type, as is the next.
    errors: dict[str, float] = field(default_factory=dict)  # Squared, of the matrix's outputs.

    @property
    def types(self) -> list[str | None]:
        """None stands for the matrix unquantised."""
        for types in () if self.is_skipped else (_K_QUANTS, _PLAIN_QUANTS):
            if self.shape.inputs % BLOCK_TYPES[types[0]].size == 0:
                return [*types, None]
        return [None]

    def nbytes(self, type: str | None, dtype: torch.dtype) -> int:
        if type is None:
            return self.shape.entries * dtype.itemsize
        return self.shape.entries // BLOCK_TYPES[type].size * BLOCK_TYPES[type].nbytes

    def patch(self, type: str | None) -> Patch:
        return Patch(split_modules(self.rounded[type], self.prefix, self.shape) if type else {})

    def round(self, weight: Tensor, hessian: Tensor | None) -> None:
        """If `hessian` has three dimensions, each expert has its own."""
        hessians = [None] if hessian is None else list(hessian.view(-1, *hessian.shape[-2:]))
        chunks: dict[str, list[Tensor]] = {type: [] for type in self.types if type}
        for rows, own in zip(weight.chunk(len(hessians)), hessians, strict=True) if chunks else ():
            feedback = no_feedback(rows) if own is None else damped_feedback(own)
            for type in chunks:
                matrix, error = round_to_blocks(rows, feedback, type)
                chunks[type].append(matrix.data.cpu())
                self.errors[type] = self.errors.get(type, 0) + error
        for type, data in chunks.items():
            self.rounded[type] = BlockMatrix(type, torch.cat(data), self.shape.inputs)


def list_matrices(
    loader: Loader, skipped: Collection[MatrixId], skipped_words: Collection[str]
) -> list[Candidates]:
    spec, names = loader.spec, loader.spec.names
    matrices = [
        Candidates(index, name, names.layer.format(index), shape, (index, name) in skipped)
        for (index, name), shape in matrices_by_id(spec).items()
    ]
    # A tied head is the embedding, under either name.
    tables = {"head": [names.embedding, names.head]}
    if not loader.is_tied():
        tables = {"embedding": [names.embedding], "head": [names.head]}
    widths = dict.fromkeys(tables, spec.embedding_width)
    if spec.per_layer_size:
        tables["per_layer_embedding"] = [names.per_layer_embedding]
        widths["per_layer_embedding"] = spec.num_layers * spec.per_layer_size
    for name, modules in tables.items():
        shape = Matrix({modules[0]: spec.vocab_size}, widths[name], has_bias=False)
        is_skipped = any(module in skipped_words for module in modules)
        matrices.append(Candidates(None, name, "", shape, is_skipped))
    return matrices


def round_matrices(
    loader: Loader, sequences: list[list[int]], matrices: list[Candidates], report: ProgressCallback
) -> None:
    spec, device = loader.spec, loader.ops.device
    head_hessian = torch.zeros(spec.embedding_width, spec.embedding_width, device=device)
    for index, (layer, hessians) in enumerate(collect_hessians(loader, sequences, head_hessian)):
        for matrix in matrices:
            if matrix.layer == index:
                matrix.round(layer.linears[matrix.name].weight, hessians[matrix.name])
        report(index + 1, spec.num_layers + 1)
    for matrix in matrices:
        if matrix.layer is None:
            [(module, rows)] = matrix.shape.modules.items()
            weight = loader.weights.read(module + ".weight", rows, matrix.shape.inputs).to(device)
            # An embedding's rows are read whole, so no column can make up for another.
            matrix.round(weight, head_hessian if matrix.name == "head" else None)
