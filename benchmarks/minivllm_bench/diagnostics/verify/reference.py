"""What transformers computes in float32, at each point that the engine can be compared at."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import StoredWeights

Point = tuple[int | None, str]  # A layer, or None outside them, and what was computed there.

_ATTENTION = "minivllm_verify"


@dataclass(frozen=True)
class Reference:
    values: dict[Point, Tensor]  # Each is [tokens, features].
    logits: Tensor


def run_reference(checkpoint: Checkpoint, tokens: list[int], window: int | None) -> Reference:
    """`window` is one that the user asked for, which transformers knows nothing of."""
    spec, names = checkpoint.spec, checkpoint.spec.names
    values: dict[Point, Tensor] = {}

    def note(point: Point, value: Any) -> None:
        value = value[0] if isinstance(value, tuple) else value
        rows = value.reshape(len(tokens), -1).clone()
        # Q, K and V may come from three modules.
        values[point] = torch.cat([values[point], rows], 1) if point in values else rows

    def attend(
        module: Any, queries: Tensor, keys: Any, values: Any, mask: Any, **options: Any
    ) -> Any:
        gain = (
            options["scaling"] / spec.attention_scale if spec.family == "opt" else 1
        )  # It scales first.
        note((module.layer_idx, "rope"), queries.transpose(1, 2) * gain)
        if window:
            mask = (
                torch.ones(len(tokens), len(tokens), dtype=torch.bool)
                .tril()
                .triu(1 - window)[None, None]
            )
        return sdpa_attention_forward(module, queries, keys, values, mask, **options)

    model = _load(checkpoint, attend)
    modules = {names.without_root(name): module for name, module in model.named_modules()}

    def watch(name: str, layer: int | None, before: str | None, after: str | None) -> None:
        if before:
            modules[name].register_forward_pre_hook(lambda _, inputs: note((layer, before), inputs))
        if after:
            modules[name].register_forward_hook(lambda _, __, output: note((layer, after), output))

    for index in range(spec.num_layers):
        prefix = names.layer.format(index)
        watch(prefix.rstrip("."), index, "input", "output")
        watch(prefix + names.attention_norm, index, None, "attention_norm")
        for name in names.qkv:
            watch(prefix + name, index, None, "qkv")
        watch(prefix + names.attention_out, index, "attention", "attention_out")
        watch(prefix + names.mlp_norm, index, None, "mlp_norm")
        if spec.experts:
            watch(prefix + "mlp", index, None, "experts")
        else:
            watch(prefix + names.mlp_out, index, "mlp_in", "mlp_out")
        for place in ("attention_out_norm", "mlp_out_norm") if names.mlp_out_norm else ():
            watch(prefix + getattr(names, place), index, None, place)
    watch(names.final_norm, None, None, "final_norm")
    logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return Reference(
        values | {(None, "embed"): values[0, "input"], (None, "logits"): logits}, logits
    )


def _load(checkpoint: Checkpoint, attend: Callable[..., Any]) -> Any:
    transformers.AttentionInterface.register(_ATTENTION, attend)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    transformers.logging.disable_progress_bar()
    checkpoint.weight_files()
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    options = {"config": config, "dtype": torch.float32, "attn_implementation": _ATTENTION}
    classes = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if "vision_config" in checkpoint.config
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    model_class = classes[type(config)]
    if not checkpoint.stored_scheme:
        return model_class.from_pretrained(checkpoint.folder, **options)
    config.__dict__.pop("quantization_config", None)
    return model_class.from_pretrained(None, state_dict=_expanded(checkpoint), **options)


def _expanded(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """transformers needs another package for each layout, so our reader widens the codes for it."""
    spec, names, weights = checkpoint.spec, checkpoint.spec.names, StoredWeights(checkpoint)
    table = spec.vocab_size, spec.hidden_size
    shapes = {names.embedding: table, names.head: table} | {
        names.layer.format(index) + module: (rows, matrix.inputs)
        for index in range(spec.num_layers)
        for matrix in spec.matrices.values()
        for module, rows in matrix.modules.items()
    }
    state = {}
    for name, key in weights.keys().items():
        module, _, part = name.rpartition(".")
        is_matrix = part in ("weight", "qweight", "weight_packed") and module in shapes
        if is_matrix and (matrix := weights.quantised(module, *shapes[module])):
            transposed = names.transposed and module not in (names.embedding, names.head)
            wide = matrix.expand()
            state[key.removesuffix(part) + "weight"] = wide.T if transposed else wide
        elif part in ("weight", "bias"):
            state[key] = weights.tensor(name).float()
    return state
