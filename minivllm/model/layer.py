"""One layer's weights, as a back end packed them."""

from dataclasses import dataclass

from minivllm.model.mixers import Attention, GatedDeltaNet, LatentAttention, Mixer
from minivllm_kernels.operands import QKV, Linear, Norm, Router


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token goes through, beside the experts that it chooses."""

    mlp_in: Linear
    mlp_out: Linear
    gate: Linear | None  # Its one output weighs the MLP's, through a sigmoid.
    out_norm: Norm | None


@dataclass(frozen=True)
class ExpertNorms:
    """In Gemma 4, the router and the experts each norm the residual stream for themselves."""

    router: Norm
    inputs: Norm
    outputs: Norm


@dataclass(frozen=True)
class PerLayerGate:
    """Lets the layer's own embedding of the token into the residual stream."""

    gate: Linear
    out: Linear
    norm: Norm


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    attention_out: Linear  # The output projection of any mixer.
    attention_out_norm: Norm | None
    mlp_norm: Norm | None
    router: Router | None  # If it is set, `mlp_in` and `mlp_out` hold every expert's matrices.
    mlp_in: Linear
    mlp_out: Linear
    mlp_out_norm: Norm | None
    shared: SharedExpert | None = None
    expert_norms: ExpertNorms | None = None
    per_layer: PerLayerGate | None = None
    post_norms: tuple[Norm, Norm] | None = None  # Of the residual stream, after each half.
    output_scale: float = 1

    @property
    def qkv(self) -> QKV:
        assert isinstance(self.mixer, Attention)
        return self.mixer.qkv

    @property
    def linears(self) -> dict[str, Linear]:
        """The layer's matrices, under the keys of `LayerSpec.matrices`."""
        linears = self.mixer.linears | {"attention_out": self.attention_out}
        linears |= {"mlp_in": self.mlp_in, "mlp_out": self.mlp_out}
        if self.shared:
            linears |= {"shared_in": self.shared.mlp_in, "shared_out": self.shared.mlp_out}
        if self.per_layer:
            linears |= {"per_layer_in": self.per_layer.gate, "per_layer_out": self.per_layer.out}
        return linears

    @property
    def unquantised_linears(self) -> list[Linear]:
        """The mixer's other matrices."""
        if isinstance(self.mixer, LatentAttention):
            return [self.mixer.key_up, self.mixer.value_up]
        return [self.mixer.gates] if isinstance(self.mixer, GatedDeltaNet) else []
