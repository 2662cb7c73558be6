"""Writes a model for llama.cpp, from the weights that our own loader reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.weights import DTYPES, DummyWeights, StoredWeights
from minivllm.model.decoder import Decoder
from minivllm.model.mixers import Attention
from minivllm.model.rope import frequencies
from minivllm.model.spec import ModelSpec
from minivllm.utils.progress import silent
from minivllm_bench.driver.adapter import RpcHandler
from minivllm_kernels.operands import Linear, Norm
from minivllm_kernels.reference import ReferenceBackend

FAMILIES = ("llama", "qwen2", "qwen3", "gpt2")


class GgufExporter(RpcHandler):
    def convert(self, folder: str, dummy: bool, dtype: str, bits: int | None, out: str) -> None:
        checkpoint = Checkpoint(folder)
        cpu = torch.device("cpu")
        spec = checkpoint.spec
        if spec.family not in FAMILIES or spec.windows:
            raise InputError(
                f"This {spec.family} model is not converted for llama.cpp: only "
                f"{', '.join(FAMILIES)} are, with no sliding window. Give --model a GGUF file."
            )
        weights = DummyWeights(DTYPES[dtype], 0, cpu) if dummy else StoredWeights(checkpoint)
        decoder = Loader(spec, weights, ReferenceBackend(cpu, 1), DTYPES[dtype]).load(2, silent)
        float_types = ["float32"] if dtype == "float32" else ["bfloat16", "float16"]
        for weight_type in [f"Q{bits}_0"] if bits else float_types:
            _write(decoder, weight_type, Path(out, f"{weight_type}.gguf"))


def _write(decoder: Decoder, weight_type: str, path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, decoder.spec.family, use_temp_file=True)
    _write_metadata(writer, decoder.spec)
    for name, tensor in _tensors(decoder):
        # llama.cpp wants vectors, and the position table, in float32.
        is_matrix = tensor.ndim == 2 and "position" not in name
        tensor = tensor.to(DTYPES.get(weight_type, torch.float32) if is_matrix else torch.float32)
        if is_matrix and weight_type not in DTYPES and tensor.shape[1] % 32 == 0:
            # As with us, the embedding and the output head keep 8 bits.
            kind = gguf.GGMLQuantizationType[weight_type if name.startswith("blk.") else "Q8_0"]
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
        elif tensor.dtype == torch.bfloat16:
            raw = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_metadata(writer: Any, spec: ModelSpec) -> None:
    writer.add_tokenizer_model("none")  # The benchmark passes token ids.
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.mlp_size)
    writer.add_block_count(spec.num_layers)
    writer.add_head_count(spec.heads.query)
    writer.add_head_count_kv(spec.heads.kv)
    writer.add_key_length(spec.heads.size)
    writer.add_value_length(spec.heads.size)
    add_norm_eps = writer.add_layer_norm_eps if spec.layer_norm else writer.add_layer_norm_rms_eps
    add_norm_eps(spec.norm_eps)
    if spec.rope:
        writer.add_rope_dimension_count(spec.heads.size)
        writer.add_rope_freq_base(spec.rope.theta)


def _tensors(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    spec = decoder.spec
    yield from _parameters("token_embd", decoder.embedding)
    yield from _parameters("position_embd", decoder.position_embedding)
    yield from _parameters("output_norm", decoder.final_norm)
    yield from _parameters("output", None if decoder.head is decoder.embedding else decoder.head)
    if spec.rope and spec.rope.kind != "default":
        yield "rope_freqs.weight", _rope_factors(spec)
    for index, layer in enumerate(decoder.layers):
        assert isinstance(layer.mixer, Attention)
        qkv = layer.mixer.qkv
        modules = {
            "attn_norm": qkv.norm,
            "attn_q_norm": qkv.query_norm,
            "attn_k_norm": qkv.key_norm,
            "attn_output": layer.attention_out,
            "ffn_norm": layer.mlp_norm,
            "ffn_down": layer.mlp_out,
        }
        if spec.family == "gpt2":
            modules |= {"attn_qkv": qkv.linear, "ffn_up": layer.mlp_in}
        else:  # We fuse these matrices, and llama.cpp stores them apart.
            for suffix, tensor in _parameters("", qkv.linear):
                for letter, piece in zip("qkv", _split_qkv(tensor, spec), strict=True):
                    yield f"blk.{index}.attn_{letter}{suffix}", piece
            for suffix, tensor in _parameters("", layer.mlp_in):
                gate, up = tensor.chunk(2)
                yield f"blk.{index}.ffn_gate{suffix}", gate
                yield f"blk.{index}.ffn_up{suffix}", up
        for name, module in modules.items():
            yield from _parameters(f"blk.{index}.{name}", module)


def _split_qkv(fused: Tensor, spec: ModelSpec) -> list[Tensor]:
    heads = spec.heads
    q, k, v = fused.split([count * heads.size for count in (heads.query, heads.kv, heads.kv)])

    def interleave(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, 2, heads.size // 2)).transpose(1, 2).flatten(0, 2)

    # For Llama, llama.cpp's RoPE pairs neighbouring features, where ours pairs a head's halves.
    return [interleave(q), interleave(k), v] if spec.family == "llama" else [q, k, v]


def _parameters(name: str, module: Linear | Norm | None) -> Iterator[tuple[str, Tensor]]:
    if module:
        yield f"{name}.weight", module.weight
        if module.bias is not None:
            yield f"{name}.bias", module.bias


def _rope_factors(spec: ModelSpec) -> Tensor:
    """How much each frequency is slowed, which is all that linear and llama3 scaling do."""
    assert spec.rope
    if spec.family != "llama" or spec.rope.kind not in ("linear", "llama3"):
        raise InputError(f"There is no export of {spec.family} with {spec.rope.kind} RoPE scaling.")
    unscaled = replace(spec.rope, kind="default")
    return frequencies(unscaled, spec.heads.size) / frequencies(spec.rope, spec.heads.size)
