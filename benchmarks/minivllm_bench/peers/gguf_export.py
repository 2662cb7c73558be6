"""Writes a model for llama.cpp, from the weights that our own loader reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.weights import DTYPES, DummyWeights, StoredWeights
from minivllm.model.decoder import Decoder
from minivllm.model.rope import frequencies
from minivllm.model.spec import ModelSpec
from minivllm.utils.progress import silent
from minivllm_bench.driver.adapter import RpcHandler
from minivllm_kernels.interface import Linear, Norm
from minivllm_kernels.reference import ReferenceBackend

FAMILIES = ("llama", "qwen2", "qwen3", "gpt2")


class Exporter(RpcHandler):
    def convert(self, folder: str, dummy: bool, dtype: str, bits: int | None, out: str) -> None:
        checkpoint, cpu = Checkpoint(folder), torch.device("cpu")
        spec = checkpoint.spec
        if spec.family not in FAMILIES or spec.windows:
            raise ValueError(f"Only {', '.join(FAMILIES)}, with no window, are converted for it.")
        weights = DummyWeights(DTYPES[dtype], 0, cpu) if dummy else StoredWeights(checkpoint)
        decoder = Loader(spec, weights, ReferenceBackend(cpu, 1), DTYPES[dtype]).load(2, silent)
        plain = ["float32"] if dtype == "float32" else ["bfloat16", "float16"]
        for width in [f"Q{bits}_0"] if bits else plain:
            _write(decoder, width, Path(out, f"{width}.gguf"))


def _write(decoder: Decoder, width: str, path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, decoder.spec.family, use_temp_file=True)
    _describe(writer, decoder.spec)
    for name, tensor in _tensors(decoder):
        # llama.cpp wants vectors, and the position table, in float32.
        is_matrix = tensor.ndim == 2 and "position" not in name
        tensor = tensor.to(DTYPES.get(width, torch.float32) if is_matrix else torch.float32)
        if is_matrix and width not in DTYPES and tensor.shape[1] % 32 == 0:
            # As with us, the embedding and the output head keep 8 bits.
            kind = gguf.GGMLQuantizationType[width if name.startswith("blk.") else "Q8_0"]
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


def _describe(writer: Any, spec: ModelSpec) -> None:
    writer.add_tokenizer_model("none")  # It is given token ids.
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.mlp_size)
    writer.add_block_count(spec.num_layers)
    writer.add_head_count(spec.heads.query)
    writer.add_head_count_kv(spec.heads.kv)
    writer.add_key_length(spec.heads.size)
    writer.add_value_length(spec.heads.size)
    (writer.add_layer_norm_eps if spec.layer_norm else writer.add_layer_norm_rms_eps)(spec.norm_eps)
    if spec.rope:
        writer.add_rope_dimension_count(spec.heads.size)
        writer.add_rope_freq_base(spec.rope.theta)


def _tensors(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    spec, heads = decoder.spec, decoder.spec.heads
    yield from _whole("token_embd", decoder.embedding)
    yield from _whole("position_embd", decoder.position_embedding)
    yield from _whole("output_norm", decoder.final_norm)
    yield from _whole("output", None if decoder.head is decoder.embedding else decoder.head)
    if spec.rope and spec.rope.kind != "default":
        yield from _rope_factors(decoder)
    for index, layer in enumerate(decoder.layers):
        parts = {
            "attn_norm": layer.qkv.norm,
            "attn_q_norm": layer.qkv.query_norm,
            "attn_k_norm": layer.qkv.key_norm,
            "attn_output": layer.attention_out,
            "ffn_norm": layer.mlp_norm,
            "ffn_down": layer.mlp_out,
        }
        if spec.family == "gpt2":
            parts |= {"attn_qkv": layer.qkv.linear, "ffn_up": layer.mlp_in}
        else:
            rows = [count * heads.size for count in (heads.query, heads.kv, heads.kv)]
            for kind, tensor in _whole("", layer.qkv.linear):
                for letter, piece in zip("qkv", tensor.split(rows), strict=True):
                    if (
                        spec.family == "llama" and letter != "v"
                    ):  # It rotates neighbouring features.
                        piece = (
                            piece.unflatten(0, (-1, 2, heads.size // 2))
                            .transpose(1, 2)
                            .flatten(0, 2)
                        )
                    yield f"blk.{index}.attn_{letter}{kind}", piece
            for kind, tensor in _whole("", layer.mlp_in):
                yield from zip(
                    (f"blk.{index}.ffn_{name}{kind}" for name in ("gate", "up")),
                    tensor.chunk(2),
                    strict=True,
                )
        for name, part in parts.items():
            yield from _whole(f"blk.{index}.{name}", part)


def _whole(name: str, part: Linear | Norm | None) -> Iterator[tuple[str, Tensor]]:
    if part:
        yield f"{name}.weight", part.weight
        if part.bias is not None:
            yield f"{name}.bias", part.bias


def _rope_factors(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    """How much each frequency is slowed, which is all that linear and llama3 scaling do."""
    spec = decoder.spec
    assert spec.rope
    if spec.family != "llama" or spec.rope.kind == "yarn":
        raise ValueError(f"There is no export of {spec.family} with {spec.rope.kind} RoPE scaling.")
    plain = replace(spec.rope, kind="default")
    yield (
        "rope_freqs.weight",
        frequencies(plain, spec.heads.size) / frequencies(spec.rope, spec.heads.size),
    )
