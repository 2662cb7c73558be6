"""`--method mixed`: each matrix gets a ggml block type by its sensitivity, within a budget."""

import math
from dataclasses import replace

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
from minivllm.records.record import Record
from minivllm.utils.progress import progress
from minivllm.utils.units import format_size

SENSITIVITY_TOKENS = 256
_HEADER_BYTES = 100  # A tensor's entry in a safetensors header takes at most this and its key.


def quantise_mixed(
    loader: Loader, cache_dtype: torch.dtype, text: CalibrationSet, options: QuantizeOptions
) -> tuple[Patch, Divergence, Record]:
    """Returns the patch, its divergence on the held-out text, and its part of the record."""
    matrices = list_matrices(loader, options.skipped(loader.spec), options.skip_words)
    max_bytes = _bytes_for_matrices(loader, matrices, options)
    with progress("Rounding each layer to every type", unit="layers") as report:
        round_matrices(loader, text.train, matrices, report)
    kls = _sensitivities(loader, text.held_out[0][:SENSITIVITY_TOKENS], matrices)
    costs = [_costs(matrix, kl, loader.dtype) for matrix, kl in zip(matrices, kls, strict=True)]
    plans = list(upgrades(costs, max_bytes))

    def patch(step: int) -> Patch:
        chosen = zip(matrices, plans[step], strict=True)
        return merge(matrix.patch(matrix.types[index]) for matrix, index in chosen)

    evaluator = Evaluator(loader, cache_dtype, text.held_out)
    step = len(plans) - 1
    if options.max_kl:
        step = evaluator.first_within(options.max_kl, len(plans), patch)
    divergence = evaluator.patched(patch(step))
    if options.max_kl and divergence.mean_kl > options.max_kl:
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


def _bytes_for_matrices(
    loader: Loader, matrices: list[Candidates], options: QuantizeOptions
) -> float:
    """The budget, less all else that the files will hold. It is checked before the long work."""
    weights = loader.weights
    assert isinstance(weights, StoredWeights)
    if not any(matrix.types[0] for matrix in matrices):
        raise InputError("mixed needs rows that divide into blocks of 32. Use --method int8.")
    modules = {m.prefix + module for m in matrices for module in m.shape.modules}
    modules.add(loader.spec.names.head)  # A tied one is not written.
    others = 0
    for name, key in weights.keys().items():
        others += _HEADER_BYTES + len(key)
        if name.removesuffix(".weight") not in modules:
            tensor = weights.tensor(name)
            others += (
                tensor.to(loader.dtype).nbytes if tensor.is_floating_point() else tensor.nbytes
            )
    least = others + sum(matrix.nbytes(matrix.types[0], loader.dtype) for matrix in matrices)
    max_bytes = options.max_bytes(loader.spec.parameters)
    if max_bytes < least:
        bits = math.ceil(800 * least / loader.spec.parameters) / 100
        raise InputError(
            f"The weights need at least {format_size(least)}, which is {bits:g} bits a weight. "
            "Raise --bits-per-weight or --max-size."
        )
    return max_bytes - others


def _sensitivities(loader: Loader, tokens: list[int], matrices: list[Candidates]) -> list[float]:
    """For each matrix, the KL with only that matrix quantised, to its narrowest type."""
    # Rounded activations would add an error of their own, which no wider type removes.
    cache_dtype = loader.dtype
    if "float32" in loader.ops.capabilities.arithmetic:
        loader = replace(loader, ops=loader.ops.with_arithmetic("float32", loader.dtype))
        cache_dtype = torch.float32
    evaluator = Evaluator(loader, cache_dtype, [tokens])
    patches = ((matrix.layer, matrix.patch(matrix.types[0])) for matrix in matrices)
    kls = []
    with progress("Measuring each matrix's sensitivity", unit="matrices") as report:
        for kl in evaluator.sensitivities(patches):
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
