"""Runs transformers in float32, and keeps the output of each operation that the engine has too."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.model.spec import ModelSpec
from minivllm_bench.diagnostics.verify.dequantised import dequantised_state_dict
from minivllm_kernels.reference import ACTIVATIONS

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
        if window or names.sinks:
            causal = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool).tril()
            mask = (causal if mask is None else mask).triu(1 - (window or len(tokens)))
        forward = sdpa_attention_forward
        if names.sinks:  # Only the family's own attention has them, and its mask is added.
            forward = vars(inspect.getmodule(module))["eager_attention_forward"]
            mask = mask.float().log()
        output = forward(module, query, key, value, mask, **options)
        if not spec.latent:  # There, the engine's queries and outputs are in the latent's space.
            # OPT scales its queries before attention, and the engine scales them in it.
            scale = options["scaling"] / spec.attention_scale if spec.family == "opt" else 1
            save((module.layer_idx, "rope"), query.transpose(1, 2) * scale)
            save((module.layer_idx, "attention"), output)
        return output

    model = _load_model(checkpoint, attend)
    modules = {names.without_root(name): module for name, module in model.named_modules()}

    def save_input(module: str, location: Location, argument: int = 0) -> None:
        modules[module].register_forward_pre_hook(lambda _, args: save(location, args[argument]))

    def save_output(module: str, location: Location) -> None:
        modules[module].register_forward_hook(lambda _, __, output: save(location, output))

    save_input(names.layer.format(0).rstrip("."), (None, "embed"))
    for layer in range(spec.num_layers):
        prefix = names.layer.format(layer)
        for operation, module in _ends_at_input(spec, layer).items():
            save_input(prefix + module, (layer, operation))
        for operation, own in _ends_at_output(spec, layer).items():
            for module in filter(None, own):
                save_output(prefix + module, (layer, operation))
        if spec.per_layer_size:
            save_input(prefix.rstrip("."), (None, "per_layer_embed"), argument=1)
        save_output(prefix.rstrip("."), (layer, "output"))
    if not spec.post_norm:
        save_output(names.final_norm, (None, "final_norm"))
    if spec.embedding_width != spec.hidden_size:
        save_output(names.project_out, (None, "project_out"))
    activations[None, "logits"] = model(torch.tensor([tokens]), use_cache=False).logits[0]

    for layer in range(spec.num_layers):  # These two are no module's output.
        if (projected := activations.get((layer, "recurrent_in"))) is not None:
            conv = modules[names.layer.format(layer) + names.conv]
            activations[layer, "convolution"] = _convolve(spec, conv, projected)
        if (gate := activations.get((layer, "shared_expert_gate"))) is not None:
            shared = activations[layer, "shared_expert_out"]
            activations[layer, "shared_expert_gate"] = gate.sigmoid() * shared
    return activations


def _ends_at_input(spec: ModelSpec, index: int) -> dict[str, str]:
    """The operations of a layer whose result is a module's input."""
    names, layer = spec.names, spec.layers[index]
    ends = {}
    if not layer.heads and names.delta_norm:
        ends = {"gated_delta_rule": names.delta_norm, "gated_norm": names.recurrent_out}
    elif not layer.heads:
        ends = {"output_gate": names.recurrent_out}
    elif spec.latent or spec.attention_gates:
        ends = {"latent_attention" if spec.latent else "output_gate": names.attention_out}
    if not layer.experts:
        [ends["mlp_in"]] = layer.matrices["mlp_out"].modules
    elif layer.experts.shared_size:
        ends["shared_expert_in"] = names.shared_out
    return ends


def _ends_at_output(spec: ModelSpec, index: int) -> dict[str, list[str]]:
    """Those whose result is the joined outputs of some modules. An empty name stands for none."""
    names, layer = spec.names, spec.layers[index]
    renamed = {"shared_out": "shared_expert_out"}
    renamed |= {"qkv": "kv_down"} if spec.latent else {}
    renamed |= {} if layer.heads else {"attention_out": "recurrent_out"}
    ends = {
        renamed.get(role, role): list(matrix.modules)
        for role, matrix in layer.matrices.items()
        if role not in ("mlp_in", "shared_in")
    }
    own = ["attention_norm", "attention_out_norm", "mlp_norm", "mlp_out_norm"]
    own += ["per_layer_out_norm"] if spec.per_layer_size else []
    own += ["query_norm"] if "query_down" in ends else []
    if not layer.heads:
        ends["delta_gates"] = list(names.delta_gates)
    if layer.experts:
        del ends["mlp_out"]
        own += ["experts_norm", "experts_out_norm"]
        # Mixtral's files call the MLP otherwise than transformers does.
        ends["experts"] = [names.mlp_out.partition(".{}")[0].replace("block_sparse_moe", "mlp")]
    if layer.experts and layer.experts.shared_size:
        ends["shared_expert_gate"] = [names.shared_gate]
        ends["shared_expert_norm"] = [names.shared_out_norm]
    return ends | {name: [getattr(names, name)] for name in own}


def _convolve(spec: ModelSpec, conv: Any, projected: Tensor) -> Tensor:
    """transformers takes this module's weights to a function, which differs between versions."""
    assert spec.recurrent
    channels, has_delta_rule = spec.recurrent.channels, bool(spec.recurrent.delta)
    x = projected[:, :channels]
    if not has_delta_rule:
        x = x * projected[:, -channels:]
    padded = F.pad(x.T, (spec.recurrent.taps - 1, 0))
    output = F.conv1d(padded, conv.weight, conv.bias, groups=channels).T
    return ACTIVATIONS[spec.activation](output) if has_delta_rule else output


def _load_model(checkpoint: Checkpoint, attend: Callable[..., Any]) -> Any:
    if checkpoint.spec.family not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no {checkpoint.spec.family} to compare "
            "with. Upgrade transformers, if a later version has it."
        )
    transformers.AttentionInterface.register(_ATTENTION_NAME, attend)
    AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)
    transformers.logging.disable_progress_bar()
    checkpoint.weight_files()  # This downloads any that are missing.
    if checkpoint.gguf:
        config = transformers.AutoConfig.for_model(**deepcopy(checkpoint.config))
    else:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    options = {"config": config, "dtype": torch.float32, "attn_implementation": _ATTENTION_NAME}
    if "text_config" in checkpoint.config:
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    else:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not (checkpoint.stored_scheme or checkpoint.gguf):
        return model_class.from_pretrained(checkpoint.folder, **options)
    vars(config).pop("quantization_config", None)
    transformers.logging.set_verbosity_error()  # It would list unused scales, or a missing tower.
    state_dict = dequantised_state_dict(checkpoint)
    return model_class.from_pretrained(None, state_dict=state_dict, **options)
