"""Runs transformers in float32, and keeps the output of each operation that the engine has too."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import StoredWeights

Location = tuple[int | None, str]  # A layer, or None outside the layers, and an operation.
Activations = dict[Location, Tensor]  # Each is [tokens, features].

_ATTENTION_NAME = "minivllm_verify"


def run_reference(checkpoint: Checkpoint, tokens: list[int], window: int | None) -> Activations:
    """`window` is the user's --sliding-window, which the model's config does not have."""
    spec = checkpoint.spec
    names = spec.names
    activations: Activations = {}

    def save(location: Location, value: Tensor | tuple[Tensor, ...]) -> None:
        tensor = value[0] if isinstance(value, tuple) else value
        # Q, K and V may come from three modules, whose outputs are joined.
        earlier = activations.get(location, torch.empty(len(tokens), 0))
        activations[location] = torch.cat([earlier, tensor.reshape(len(tokens), -1)], dim=1)

    def attend(module: Any, query: Tensor, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        # OPT scales its queries before attention, and the engine scales them in it.
        scale = options["scaling"] / spec.attention_scale if spec.family == "opt" else 1
        save((module.layer_idx, "rope"), query.transpose(1, 2) * scale)
        if window:
            mask = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool)
            mask = mask.tril().triu(1 - window)
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    model = _load_model(checkpoint, attend)
    modules = {names.without_root(name): module for name, module in model.named_modules()}

    def save_input(module: str, location: Location) -> None:
        modules[module].register_forward_pre_hook(lambda _, inputs: save(location, inputs))

    def save_output(module: str, location: Location) -> None:
        modules[module].register_forward_hook(lambda _, __, output: save(location, output))

    save_input(names.layer.format(0).rstrip("."), (None, "embed"))
    for layer in range(spec.num_layers):
        prefix = names.layer.format(layer)
        for name in names.qkv:
            save_output(prefix + name, (layer, "qkv"))
        save_input(prefix + names.attention_out, (layer, "attention"))
        save_output(prefix + names.attention_out, (layer, "attention_out"))
        if spec.experts:
            save_output(prefix + "mlp", (layer, "experts"))
        else:
            save_input(prefix + names.mlp_out, (layer, "mlp_in"))
            save_output(prefix + names.mlp_out, (layer, "mlp_out"))
        for norm in ("attention_norm", "attention_out_norm", "mlp_norm", "mlp_out_norm"):
            if name := getattr(names, norm):
                save_output(prefix + name, (layer, norm))
        save_output(prefix.rstrip("."), (layer, "output"))
    save_output(names.final_norm, (None, "final_norm"))
    activations[None, "logits"] = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return activations


def _load_model(checkpoint: Checkpoint, attend: Callable[..., Any]) -> Any:
    transformers.AttentionInterface.register(_ATTENTION_NAME, attend)
    AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)
    transformers.logging.disable_progress_bar()
    checkpoint.weight_files()  # This downloads any that are missing.
    if checkpoint.gguf:
        config = transformers.AutoConfig.for_model(**deepcopy(checkpoint.config))
    else:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    options = {"config": config, "dtype": torch.float32, "attn_implementation": _ATTENTION_NAME}
    if "vision_config" in checkpoint.config:
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    else:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not (checkpoint.stored_scheme or checkpoint.gguf):
        return model_class.from_pretrained(checkpoint.folder, **options)
    vars(config).pop("quantization_config", None)
    return model_class.from_pretrained(None, state_dict=_dequantise(checkpoint), **options)


def _dequantise(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """transformers needs another package for each quantised format, so our loader reads them."""
    spec = checkpoint.spec
    names = spec.names
    weights = StoredWeights(checkpoint)
    tables = dict.fromkeys([names.embedding, names.head], (spec.vocab_size, spec.hidden_size))
    shapes = tables | {
        names.layer.format(layer) + module: (rows, matrix.inputs)
        for layer in range(spec.num_layers)
        for matrix in spec.layers[layer].matrices.values()
        for module, rows in matrix.modules.items()
    }
    state_dict = {}
    for name, key in weights.keys().items():
        module, _, suffix = name.rpartition(".")
        is_matrix = suffix in ("weight", "qweight", "weight_packed") and module in shapes
        if is_matrix and (matrix := weights.quantised(module, *shapes[module])):
            weight = matrix.dequantize()
            is_transposed = names.transposed and module not in tables
            state_dict[key.removesuffix(suffix) + "weight"] = weight.T if is_transposed else weight
        elif suffix in ("weight", "bias"):
            state_dict[key] = weights.tensor(name).float()
    return state_dict
