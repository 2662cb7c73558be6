"""Wraps a decoder and its back end, and compares each operation's output with transformers'."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm.model.layer import Layer
from minivllm.model.mixers import Attention, GatedDeltaNet, LatentAttention
from minivllm_bench.diagnostics.verify.reference import Activations, Location
from minivllm_kernels.operands import QKV, Batch, KVCache, Linear, Norm
from minivllm_kernels.shapes import Activation


class ComparedOps:
    """With `isolate`, each output is replaced by the expected one, so errors do not accumulate."""

    def __init__(
        self, decoder: Decoder, expected: Activations, skipped: Collection[str], isolate: bool
    ) -> None:
        self.rows = slice(0)  # The positions of this step's tokens.
        self.layer: int | None = None
        self.total_errors: dict[Location, float] = defaultdict(float)  # In the order of running.
        self._ops = decoder.ops
        self._expected = expected
        self._skipped = skipped
        self._isolate = isolate
        self._has_post_norms = decoder.spec.post_norm
        # An operation is recognised by the id of its weights.
        outside: dict[str, object] = {
            "final_norm": decoder.final_norm,
            "project_out": decoder.project_out,
        }
        self._names = {
            id(weights): name
            for by_name in (outside, *map(_weights_by_operation, decoder.layers))
            for name, weights in by_name.items()
        }
        # A mixer's last step has no weights, so it is compared as it enters the next matrix.
        self._input_names = {id(one.attention_out): _last_step(one) for one in decoder.layers}

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        # The fused operation returns only its queries, so its norm and matmul also run alone.
        self.project(self.add_norm(hidden, None, qkv.norm) if qkv.norm else hidden, qkv.linear)
        return self.compare("rope", self._ops.norm_qkv(hidden, qkv, cache, batch))

    def rope_cache(self, *args: Any) -> Tensor:
        return self.compare("rope", self._ops.rope_cache(*args))

    def attention(self, *args: Any) -> Tensor:
        return self.compare("attention", self._ops.attention(*args))

    def attention_with_sinks(self, *args: Any) -> Tensor:
        return self.compare("attention", self._ops.attention_with_sinks(*args))

    def causal_conv(self, *args: Any) -> Tensor:
        return self.compare("convolution", self._ops.causal_conv(*args))

    def gated_delta_rule(self, *args: Any) -> Tensor:
        return self.compare("gated_delta_rule", self._ops.gated_delta_rule(*args))

    def experts(self, *args: Any) -> Tensor:
        return self.compare("experts", self._ops.experts(*args))

    def multiply(self, x: Tensor, gates: Tensor, activation: Activation | None = None) -> Tensor:
        name = "shared_expert_gate" if gates.shape[-1] == 1 else None
        return self.compare(name, self._ops.multiply(x, gates, activation))

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return self.compare(self._names.get(id(norm)), self._ops.add_norm(hidden, update, norm))

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        output = self._ops.project_activate(x, linear, activation)
        return self.compare(self._names.get(id(linear)), output)

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        self.compare(self._input_names.get(id(linear)), x)
        output = self.compare(self._names.get(id(linear)), self._ops.project(x, linear))
        if add_to is not None and self._has_post_norms:  # They must not get the matrix's error.
            return add_to.add_(output)
        return output if add_to is None else self._ops.project(x, linear, add_to)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def compare(self, operation: str | None, output: Tensor) -> Tensor:
        """A token's error is the norm of its difference, over the norm of its expected value.

        It passes over what transformers never computes, such as latent attention's queries.
        """
        location = self.layer, operation or ""
        if location in self._expected and operation not in self._skipped:
            expected = self._expected[location][self.rows].to(output.device)
            errors = (output.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
            self.total_errors[location] += float(errors.sum())
            if self._isolate:
                output.copy_(expected)
        return output


@dataclass(frozen=True)
class ComparedDecoder(Decoder):
    """Compares the residual stream between layers, and tells the operations their layer."""

    ops: Any  # A `ComparedOps`.

    def embed(self, batch: Batch) -> Any:
        return self.ops.compare("embed", super().embed(batch))

    def per_layer_inputs(self, embeddings: Tensor, batch: Batch) -> Tensor | None:
        inputs = super().per_layer_inputs(embeddings, batch)
        self.ops.compare("per_layer_embed", inputs)
        self.ops.layer = 0
        return inputs

    def finish_layer(
        self, layer: Layer, hidden: Tensor, own_inputs: Tensor | None, index: int
    ) -> None:
        super().finish_layer(layer, hidden, own_inputs, index)
        self.ops.compare("output", hidden)
        self.ops.layer = index + 1 if index + 1 < len(self.layers) else None

    def logits(self, hidden: Tensor) -> Any:
        return self.ops.compare("logits", super().logits(hidden))


def _weights_by_operation(layer: Layer) -> dict[str, object]:
    """Of two names for the same weights, the later one counts."""
    mixer = layer.mixer
    weights: dict[str, object] = vars(layer) | layer.linears
    if isinstance(mixer, Attention | LatentAttention):
        weights["attention_norm"] = mixer.qkv.norm
    else:
        weights |= {"attention_norm": mixer.norm, "recurrent_out": layer.attention_out}
    if isinstance(mixer, LatentAttention):
        weights |= {"query_norm": mixer.query_norm, "kv_down": mixer.qkv.linear}
    if isinstance(mixer, GatedDeltaNet):
        weights["delta_gates"] = mixer.gates
    if layer.post_norms:
        weights["attention_norm"], weights["mlp_norm"] = layer.post_norms
    if shared := layer.shared:
        weights |= {"shared_expert_in": shared.mlp_in, "shared_expert_out": shared.mlp_out}
        weights["shared_expert_norm"] = shared.out_norm
    if norms := layer.expert_norms:
        weights |= {"experts_norm": norms.inputs, "experts_out_norm": norms.outputs}
    if layer.per_layer:
        weights["per_layer_out_norm"] = layer.per_layer.norm
    return weights


def _last_step(layer: Layer) -> str:
    if isinstance(layer.mixer, LatentAttention):
        return "latent_attention"
    return "gated_norm" if isinstance(layer.mixer, GatedDeltaNet) else "output_gate"
