"""Builds each kind of mixer from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.cache_spec import CacheSpec
from minivllm.loader.packing import Packer
from minivllm.model.layer_spec import LatentSpec, LayerSpec, Matrix, RecurrentSpec
from minivllm.model.mixers import Attention, GatedDeltaNet, LatentAttention, Mixer, ShortConv
from minivllm.model.rope import query_scales
from minivllm_kernels.operands import QKV, Conv, DeltaRule, Linear, Norm

LATENT_NORM_EPS = 1e-6  # transformers does not give these norms the config's.


@dataclass(frozen=True)
class MixerLoader:
    packer: Packer
    prefix: str
    linears: Mapping[str, Linear]  # Those of `LayerSpec.matrices`, already packed.

    def load(self, index: int, rope: Tensor | None) -> Mixer:
        spec = self.packer.spec
        layer = spec.layers[index]
        if not isinstance(layer.cache, CacheSpec):
            assert spec.recurrent
            return self._recurrent(spec.recurrent)
        if spec.latent:
            return self._latent(spec.latent, layer, layer.cache.window, rope)
        return self._attention(layer, layer.cache, rope, has_keys=index not in spec.kv_sources)

    def _attention(
        self, layer: LayerSpec, cache: CacheSpec, rope: Tensor | None, has_keys: bool
    ) -> Attention:
        spec, ops = self.packer.spec, self.packer.ops
        names, heads = spec.names, cache.heads

        def head_norm(name: str, num_heads: int) -> Norm:
            return self._norm(name, heads.size * (num_heads if spec.qk_norm_across_heads else 1))

        has_norm = names.attention_norm and not spec.post_norm
        value_norm = ops.pack_norm(torch.ones(heads.size), None, spec.norm_eps)
        scales = query_scales(layer.rope, len(rope)) if layer.rope and rope is not None else None
        qkv = QKV(
            norm=self._norm(names.attention_norm, spec.hidden_size) if has_norm else None,
            linear=self.linears["qkv"],
            query_norm=head_norm(names.query_norm, heads.query) if spec.qk_norm else None,
            key_norm=head_norm(names.key_norm, heads.kv) if spec.qk_norm and has_keys else None,
            rope=rope,
            value_norm=value_norm if spec.value_norm else None,
            interleaved=bool(layer.rope and layer.rope.interleaved),
            query_scales=None if scales is None else scales.to(ops.device),
            has_gates=spec.attention_gates,
        )
        sinks = self.packer.floats(self.prefix + names.sinks, heads.query) if names.sinks else None
        return Attention(qkv, spec.attention_scale, cache.window, sinks)

    def _latent(
        self, latent: LatentSpec, layer: LayerSpec, window: int | None, rope: Tensor | None
    ) -> LatentAttention:
        spec, names = self.packer.spec, self.packer.spec.names
        qkv = QKV(
            norm=self._norm(names.attention_norm, spec.hidden_size),
            linear=self.linears["qkv"],
            query_norm=None,
            key_norm=self._norm(names.key_norm, latent.kv_rank, LATENT_NORM_EPS),
            rope=rope,
            interleaved=bool(layer.rope and layer.rope.interleaved),
        )
        rank = latent.query_rank
        return LatentAttention(
            qkv,
            spec.attention_scale,
            window,
            self.linears.get("query_down"),
            self._norm(names.query_norm, rank, LATENT_NORM_EPS) if rank else None,
            self.linears["query"],
            *self._absorbed(latent),
        )

    def _absorbed(self, latent: LatentSpec) -> list[Linear]:
        """Each head's W_k, transposed, and its W_v. Transposing would break quantised groups."""
        packer = self.packer
        num_heads = packer.spec.heads.query
        sizes = [latent.plain_size, latent.value_size]
        module = self.prefix + packer.spec.names.kv_up
        stored = packer.matrix(module, num_heads * sum(sizes), latent.kv_rank)
        weight = stored if isinstance(stored, Tensor) else stored.dequantize().to(packer.dtype)
        keys, values = weight.unflatten(0, (num_heads, -1)).split(sizes, dim=1)
        identity = torch.eye(latent.rope_size, dtype=weight.dtype, device=weight.device)
        key_up = torch.cat([torch.block_diag(head.T, identity) for head in keys])
        value_up = F.pad(values, (0, latent.rope_size)).flatten(0, 1)
        return [packer.ops.pack_linear(up, None, experts=num_heads) for up in (key_up, value_up)]

    def _recurrent(self, recurrent: RecurrentSpec) -> GatedDeltaNet | ShortConv:
        packer, prefix = self.packer, self.prefix
        spec, names = packer.spec, packer.spec.names
        norm = self._norm(names.attention_norm, spec.hidden_size)
        linear = self.linears["recurrent_in"]
        channels, shape = recurrent.channels, recurrent.delta
        weight = packer.floats(f"{prefix}{names.conv}.weight", channels, 1, recurrent.taps)
        bias = packer.floats(f"{prefix}{names.conv}.bias", channels) if recurrent.bias else None
        conv = Conv(weight[:, 0].T.contiguous(), bias, spec.activation if shape else None)
        if shape is None:
            return ShortConv(norm, linear, conv)

        rates = packer.floats(prefix + names.decay_log_rates, shape.value_heads).exp()
        biases = packer.floats(prefix + names.decay_biases, shape.value_heads)
        modules = dict.fromkeys(names.delta_gates, shape.value_heads)
        gates = packer.linear(prefix, Matrix(modules, spec.hidden_size, False), may_round=False)
        # This norm's weight has no offset, unlike the others in its model.
        head_weight = packer.floats(f"{prefix}{names.delta_norm}.weight", shape.value_size)
        head_norm = packer.ops.pack_norm(head_weight, None, spec.norm_eps)
        rule = DeltaRule(shape, rates, biases, recurrent.conv_floats)
        return GatedDeltaNet(norm, linear, gates, conv, rule, head_norm)

    def _norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        return self.packer.norm(self.prefix + name, width, eps)
