"""The calibration text, and the Hessian of each matrix's inputs on that text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from minivllm.cache_spec import StateSpec
from minivllm.core.step import Span, StateTables
from minivllm.errors import InputError
from minivllm.loader.loader import Loader
from minivllm.model.decoder import Decoder
from minivllm.model.layer import Layer
from minivllm.model.mixers import Cache
from minivllm.model.spec import ModelSpec
from minivllm.quantize.options import MIN_CALIBRATION_TOKENS, QuantizeOptions
from minivllm.runtime.inputs import InputBuffer
from minivllm.text.corpus import encode_start, read_corpus
from minivllm.text.tokenizer import Tokenizer
from minivllm_kernels.operands import Batch, Linear, StateCache
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import ceil_div

SEQ_LEN = 512
NUM_HELD_OUT = 2
_BLOCK_SIZE = 16


class CalibrationSet(NamedTuple):
    train: list[list[int]]
    held_out: list[list[int]]  # The KL is measured on these, since `train` would flatter it.


def read_calibration_set(
    options: QuantizeOptions, spec: ModelSpec, tokenizer: Tokenizer | None
) -> CalibrationSet:
    max_tokens = options.num_tokens + NUM_HELD_OUT * SEQ_LEN
    if options.calibration:
        tokens = read_corpus(Path(options.calibration), tokenizer, spec.vocab_size, max_tokens)
    else:  # The start of each topic of Python's manual has more variety than a few whole topics.
        starts = (topic[: 8 * max_tokens // len(topics)] for topic in topics.values())
        tokens = encode_start("\n".join(starts), tokenizer, max_tokens)
    if len(tokens) < MIN_CALIBRATION_TOKENS:
        raise InputError(
            f"{options.calibration} has {len(tokens)} tokens. Give at least "
            f"{MIN_CALIBRATION_TOKENS}; {QuantizeOptions().num_tokens:,} are better."
        )
    size = min(SEQ_LEN, spec.max_positions, len(tokens) // (2 * NUM_HELD_OUT))
    sequences = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]
    held_out = [sequences.pop(len(sequences) // 2), sequences.pop()]
    return CalibrationSet(sequences, held_out)


@dataclass
class Activations:
    """One sequence's hidden states between two layers."""

    decoder: Decoder  # Its layers are not used.
    cache_dtype: torch.dtype
    batches: list[Batch]  # For attention, and for recurrent layers.
    hidden: Tensor
    per_layer_inputs: Tensor | None
    next_layer: int = 0
    shared_kv: dict[int, Cache] = field(default_factory=dict)  # What later layers will read.

    @classmethod
    def embed(cls, decoder: Decoder, tokens: list[int], cache_dtype: torch.dtype) -> Activations:
        blocks = tuple(range(ceil_div(len(tokens), _BLOCK_SIZE)))
        span = Span(0, 0, tuple(tokens), (blocks,), states=StateTables((0,), (0,), ()))
        device = decoder.ops.device
        inputs = InputBuffer(device, _BLOCK_SIZE, len(tokens), 1, len(blocks), blocks_per_state=1)
        batches = inputs.load([span])
        hidden = decoder.embed(batches[0])
        per_layer_inputs = decoder.per_layer_inputs(hidden, batches[0])
        return cls(decoder, cache_dtype, batches, hidden, per_layer_inputs)

    def after(self, *layers: Layer) -> Activations:
        """Runs the next layers, and leaves these states as they are."""
        spec, hidden, shared_kv = self.decoder.spec, self.hidden.clone(), dict(self.shared_kv)
        for index, layer in enumerate(layers, self.next_layer):
            source = spec.kv_sources.get(index)
            cache = self._empty_cache(index) if source is None else shared_kv[source]
            if index in spec.kv_sources.values():
                shared_kv[index] = cache
            decoder = replace(self.decoder, layers=[layer] * spec.num_layers)
            batch = self.batches[isinstance(cache, StateCache)]
            attended = layer.mixer.forward(decoder.ops, hidden, cache, batch)
            hidden = decoder.after_attention(layer, hidden, attended)
            decoder.finish_layer(layer, hidden, self.per_layer_inputs, index)
        next_layer = self.next_layer + len(layers)
        return replace(self, hidden=hidden, next_layer=next_layer, shared_kv=shared_kv)

    def _empty_cache(self, layer: int) -> Cache:
        ops, cache = self.decoder.ops, self.decoder.spec.layers[layer].cache
        if isinstance(cache, StateSpec):
            return StateCache(torch.empty(1, cache.floats, device=ops.device), first_page=0)
        num_blocks = ceil_div(len(self.hidden), _BLOCK_SIZE)
        return ops.allocate_cache(1, num_blocks, _BLOCK_SIZE, cache.heads, self.cache_dtype)[0]


class _HessianBackend(ReferenceBackend):
    hessians: dict[int, Tensor]  # By the id of the Linear.

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        if id(linear) in self.hessians:  # A matrix that stays unquantised has none.
            self.hessians[id(linear)].addmm_(x.T, x)
        return super().project(x, linear, add_to)

    def grouped_matmul(self, x: Tensor, linear: Linear, starts: Tensor) -> Tensor:
        hessians = self.hessians[id(linear)].view(linear.experts, linear.inputs, -1)
        for hessian, (start, end) in zip(hessians, pairwise(starts.tolist()), strict=True):
            hessian.addmm_(x[start:end].T, x[start:end])
        return super().grouped_matmul(x, linear, starts)


def collect_hessians(
    loader: Loader, sequences: list[list[int]], head_hessian: Tensor | None = None
) -> Iterator[tuple[Layer, dict[str, Tensor]]]:
    """Yields each layer in float32, and H = XᵀX for the inputs X of each of its matrices.

    A change D to a matrix costs the squared error trace(D H Dᵀ). Every layer gets the unquantised
    model's inputs, so any layer can later be left unquantised without harming the others.
    Each expert has its own. After the last layer, the head's is added to `head_hessian`.
    """
    ops = _HessianBackend(loader.ops.device, loader.ops.threads)
    ops.hessians = {}
    loader = replace(loader, ops=ops, dtype=torch.float32)
    decoder = loader.without_layers()
    states = [Activations.embed(decoder, tokens, torch.float32) for tokens in sequences]
    for index, layer in enumerate(loader.layers(range(loader.spec.num_layers), SEQ_LEN)):
        hessians = {
            name: torch.zeros(
                linear.experts, linear.inputs, linear.inputs, device=ops.device
            ).squeeze(0)
            for name, linear in layer.linears.items()
        }
        ops.hessians = {id(linear): hessians[name] for name, linear in layer.linears.items()}
        states = [state.after(layer) for state in states]
        if not all(hessian.isfinite().all() for hessian in hessians.values()):
            raise InputError(f"Layer {index}'s inputs are not finite. Run `minivllm verify`.")
        yield layer, hessians
    if head_hessian is not None:
        one_row = replace(decoder.head, weight=decoder.head.weight[:1])  # Only its inputs matter.
        ops.hessians = {id(one_row): head_hessian}
        for state in states:
            replace(decoder, head=one_row).logits(state.hidden)
        if not head_hessian.isfinite().all():
            raise InputError("The head's inputs are not finite. Run `minivllm verify`.")
