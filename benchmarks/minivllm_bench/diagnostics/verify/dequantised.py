"""A quantised checkpoint's weights as floats, under the keys that transformers expects.

transformers needs another package for each quantised format, so our loader reads them.
"""

from collections import defaultdict

import torch
from torch import Tensor

from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.fused_experts import locate_expert
from minivllm.loader.weights import StoredWeights
from minivllm.model.spec import ModelSpec


def dequantised_state_dict(checkpoint: Checkpoint) -> dict[str, Tensor]:
    names = checkpoint.spec.names
    weights = StoredWeights(checkpoint)
    keys = weights.keys()
    first_layer = names.layer.format(0)
    root = next(keys[name].removesuffix(name) for name in keys if name.startswith(first_layer))
    # A module's tensors share its key, whatever the format calls them.
    module_keys = {name.rpartition(".")[0]: key.rpartition(".")[0] for name, key in keys.items()}
    state_dict, quantised = {}, set()
    experts: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for module, shape in _shapes(checkpoint.spec).items():
        matrix = weights.quantised(module, *shape)
        expert = locate_expert(module, names.interleaved_experts)
        # GGUF's experts come apart, and transformers takes those of some families only fused.
        if not (matrix or (expert and checkpoint.gguf)):
            continue
        quantised.add(module)
        weight = matrix.dequantize() if matrix else weights.read(module + ".weight", *shape).float()
        if expert:
            if weights.holds(bias := module + ".bias"):
                experts[expert.tensor + "_bias"][expert.expert].append(weights.tensor(bias).float())
            quantised |= {expert.tensor + "_blocks", expert.tensor + "_scales"}
            experts[expert.tensor][expert.expert].append(weight)
        else:
            is_transposed = names.transposed and module not in (names.embedding, names.head)
            state_dict[module_keys[module] + ".weight"] = weight.T if is_transposed else weight
    for name in list(experts):
        fused = [_fuse(rows, names.interleaved_experts) for rows in experts.pop(name).values()]
        state_dict[root + name] = torch.stack(fused)
    for name, key in keys.items():
        module, _, suffix = name.rpartition(".")
        if suffix == "bias" or not quantised & {name, module}:
            state_dict[key] = weights.tensor(name).float()
    return state_dict


def _fuse(matrices: list[Tensor], interleaved: bool) -> Tensor:
    """The inverse of `FusedExpert.take`, for one expert's gate and up, or its down."""
    return torch.stack(matrices, dim=1).flatten(0, 1).t() if interleaved else torch.cat(matrices)


def _shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Every module that a checkpoint may have quantised."""
    names, hidden, width = spec.names, spec.hidden_size, spec.embedding_width
    shapes = dict.fromkeys([names.embedding, names.head], (spec.vocab_size, width))
    if width != hidden:
        shapes |= {names.project_in: (hidden, width), names.project_out: (width, hidden)}
    if size := spec.num_layers * spec.per_layer_size:
        shapes[names.per_layer_embedding] = spec.vocab_size, size
        shapes[names.per_layer_projection] = size, hidden
    for index, layer in enumerate(spec.layers):
        own = {
            module: (rows, matrix.inputs)
            for matrix in layer.matrices.values()
            for module, rows in matrix.modules.items()
        }
        if layer.experts:
            own |= {names.router: (layer.experts.count, hidden), names.shared_gate: (1, hidden)}
        if latent := spec.latent:
            rows = spec.heads.query * (latent.plain_size + latent.value_size)
            own[names.kv_up] = rows, latent.kv_rank
        if spec.recurrent and spec.recurrent.delta and not layer.heads:
            own |= dict.fromkeys(names.delta_gates, (spec.recurrent.delta.value_heads, hidden))
        shapes |= {names.layer.format(index) + name: own[name] for name in own if name}
    return shapes
