"""`--method mixed`: each matrix gets a ggml block type by its sensitivity, within a budget."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from minivllm.errors import InputError
from minivllm.loader.loader import Loader
from minivllm.loader.weights import StoredWeights
from minivllm.quantize.allocation import Cost, upgrades
from minivllm.quantize.calibration import CalibrationSet
from minivllm.quantize.candidates import Candidates, list_matrices, round_matrices
from minivllm.quantize.divergence import Divergence
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.patches import Patch, merge
from minivllm.quantize.sensitivity import Evaluator
from minivllm.quantize.writer import written_keys
from minivllm.records.record import Record
from minivllm.utils.progress import progress
from minivllm.utils.units import format_size

SENSITIVITY_TOKENS = 320  # They run once for each matrix.
_HEADER_BYTES = 100  # A tensor's entry in a safetensors header takes at most this and its key.


class Budget(NamedTuple):
    matrices: list[Candidates]
    max_bytes: float  # For those matrices.
    max_kl: float | None


def quantise_mixed(
    loader: Loader, cache_dtype: torch.dtype, text: CalibrationSet, budget: Budget
) -> tuple[Patch, Divergence, Record]:
    """Returns the patch, its divergence on the held-out text, and its part of the record."""
    matrices, max_bytes, max_kl = budget
    with progress("Rounding each layer to every type", unit="layers") as report:
        round_matrices(loader, text.train, matrices, report)
    kls = _sensitivities(loader, text.held_out, matrices)
    costs = [_costs(matrix, kl, loader.dtype) for matrix, kl in zip(matrices, kls, strict=True)]
    plans = list(upgrades(costs, max_bytes))

    def patch(step: int) -> Patch:
        chosen = zip(matrices, plans[step], strict=True)
        return merge(matrix.patch(matrix.types[index]) for matrix, index in chosen)

    evaluator = Evaluator(loader, cache_dtype, text.held_out)
    step = len(plans) - 1
    if max_kl:
        step = evaluator.first_within(max_kl, len(plans), patch)
    divergence = evaluator.patched(patch(step))
    if max_kl and divergence.mean_kl > max_kl:
        raise InputError(
            f"The least KL in that size is {divergence.mean_kl:.3g}. Raise --max-kl or the size."
        )
    rows = [
        {"layer": matrix.layer, "matrix": matrix.name, "type": matrix.types[index]}
        | {"bytes": own[index].nbytes, "kl": own[index].kl}
        for matrix, own, index in zip(matrices, costs, plans[step], strict=True)
    ]
    layers = [_layer_row(layer, rows) for layer in range(loader.spec.num_layers)]
    return patch(step), divergence, {"layers": layers, "matrices": rows}


def check_budget(loader: Loader, options: QuantizeOptions) -> Budget:
    """Subtracts all else that the files will hold, and refuses too small a size."""
    matrices = list_matrices(loader, options.skipped(loader.spec), options.skip_words)
    weights = loader.weights
    assert isinstance(weights, StoredWeights)
    if not any(matrix.types[0] for matrix in matrices):
        raise InputError("mixed needs rows that divide into blocks of 32. Use --method int8.")
    modules = {m.prefix + module for m in matrices for module in m.shape.modules}
    modules.add(loader.spec.names.head)  # A tied one is not written.
    others = 0
    for name, key in written_keys(loader.spec, weights, modules, text_only=True).items():
        others += _HEADER_BYTES + len(key)
        if name.removesuffix(".weight") not in modules:
            tensor = weights.tensor(name)
            dtype = loader.dtype if tensor.is_floating_point() else tensor.dtype
            others += tensor.numel() * dtype.itemsize
    least = others + sum(matrix.nbytes(matrix.types[0], loader.dtype) for matrix in matrices)
    max_bytes = options.max_bytes(loader.spec.parameters)
    if max_bytes < least:
        bits = math.ceil(800 * least / loader.spec.parameters) / 100
        raise InputError(
            f"The weights need at least {format_size(least)}, which is {bits:g} bits a weight. "
            "Raise --bits-per-weight or --max-size."
        )
    most = others + sum(matrix.nbytes(None, loader.dtype) for matrix in matrices)
    if max_bytes >= most and not options.max_kl:
        raise InputError(
            f"Unquantised, the weights take only {format_size(most)}. "
            "Lower --bits-per-weight or --max-size."
        )
    return Budget(matrices, max_bytes - others, options.max_kl)


def _sensitivities(
    loader: Loader, held_out: list[list[int]], matrices: list[Candidates]
) -> list[float]:
    """For each matrix, the KL with only that matrix quantised, to its narrowest type."""
    # Rounded activations would add an error of their own, which no wider type removes.
    cache_dtype = loader.dtype
    if "float32" in loader.ops.capabilities.arithmetic:
        loader = replace(loader, ops=loader.ops.with_arithmetic("float32", loader.dtype))
        cache_dtype = torch.float32
    length = SENSITIVITY_TOKENS // len(held_out)
    evaluator = Evaluator(loader, cache_dtype, [tokens[:length] for tokens in held_out])
    patches = ((matrix.layer, matrix.patch(matrix.types[0])) for matrix in matrices)
    kls = []
    with progress("Measuring each matrix's sensitivity", unit="matrices") as report:
        for kl in evaluator.sensitivities(patches, len(held_out)):
            kls.append(kl)
            report(len(kls), len(matrices))
    return kls


def _costs(matrix: Candidates, kl: float, dtype: torch.dtype) -> list[Cost]:
    """A small KL is proportional to the squared error of the matrix's outputs."""
    errors = [matrix.errors[type] if type else 0 for type in matrix.types]
    return [
        Cost(matrix.nbytes(type, dtype), kl * error / (errors[0] or 1))
        for type, error in zip(matrix.types, errors, strict=True)
    ]


def _layer_row(layer: int, matrices: list[Record]) -> Record:
    own = [matrix for matrix in matrices if matrix["layer"] == layer]
    state = "quantised" if any(matrix["type"] for matrix in own) else "kept wide"
    return {"layer": layer, "kl": sum(matrix["kl"] for matrix in own), "state": state}
