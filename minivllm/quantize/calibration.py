"""The text to calibrate on, and what each matrix sees of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from minivllm.core.step import Span
from minivllm.errors import InputError
from minivllm.loader.loader import Loader
from minivllm.model.decoder import Decoder, Layer
from minivllm.model.spec import ModelSpec
from minivllm.quantize.options import QuantizeOptions
from minivllm.runtime.inputs import make_batch
from minivllm.text.corpus import encode_start, read_corpus
from minivllm.text.tokenizer import Tokenizer
from minivllm_kernels.interface import Backend, Batch, KVCache, Linear
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import ceil_div

WINDOW = 512  # Tokens in one sequence.
HELD_OUT_WINDOWS = 2
LEAST_TOKENS = 64
_BLOCK = 16


class CalibrationSet(NamedTuple):
    fitted: list[list[int]]
    held_out: list[list[int]]  # For measuring, which the fitted ones would flatter.


def read_samples(
    options: QuantizeOptions, spec: ModelSpec, tokenizer: Tokenizer | None
) -> CalibrationSet:
    wanted = options.calibration_tokens + HELD_OUT_WINDOWS * WINDOW
    if options.calibration:
        tokens = read_corpus(Path(options.calibration), tokenizer, spec.vocab_size, wanted)
    else:  # The start of each topic, for more variety than a few whole ones have.
        starts = (topic[: 8 * wanted // len(topics)] for topic in topics.values())
        tokens = encode_start("\n".join(starts), tokenizer, wanted)
    if len(tokens) < LEAST_TOKENS:
        raise InputError(
            f"{options.calibration} has {len(tokens)} tokens. Give at least {LEAST_TOKENS}; "
            f"{QuantizeOptions.calibration_tokens:,} are better."
        )
    size = min(WINDOW, spec.max_positions, len(tokens) // (2 * HELD_OUT_WINDOWS))
    windows = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]
    held_out = [windows.pop(len(windows) // 2), windows.pop()]
    return CalibrationSet(windows, held_out)


@dataclass
class Stream:
    """One sequence's residual stream, taken through layers one at a time."""

    decoder: Decoder  # Its own layers are not used.
    batch: Batch
    cache: KVCache
    hidden: Tensor

    @classmethod
    def start(cls, decoder: Decoder, tokens: list[int], cache: KVCache) -> Stream:
        blocks = tuple(range(ceil_div(len(tokens), _BLOCK)))
        batch = make_batch(decoder.ops.device, _BLOCK, [Span(0, 0, tuple(tokens), (blocks,))])
        return cls(decoder, batch, cache, decoder.embed(batch))

    def after(self, *layers: Layer) -> Stream:
        decoder, caches = replace(self.decoder, layers=list(layers)), [self.cache] * len(layers)
        return replace(
            self,
            hidden=decoder.forward([self.batch] * len(layers), caches, None, self.hidden.clone()),
        )


def shared_cache(ops: Backend, spec: ModelSpec, dtype: torch.dtype) -> KVCache:
    """A layer writes all of a sequence's KV before it reads any, so all can use one pool."""
    return ops.allocate_cache(1, WINDOW // _BLOCK, _BLOCK, spec.heads, dtype)[0]


class _Listener(ReferenceBackend):
    hessians: dict[int, Tensor]

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        self.hessians[id(linear)].addmm_(x.T, x)
        return super().project(x, linear, add_to)


def listen(loader: Loader, windows: list[list[int]]) -> Iterator[tuple[Layer, dict[str, Tensor]]]:
    """Each layer in float32, and for each of its matrices the sum of its inputs' outer products.

    With that Hessian H, a change D to a matrix costs the squared error trace(D H Dᵀ). Every layer
    gets the unquantised model's inputs, so any can later be kept wide without harming the others.
    """
    ops = _Listener(loader.ops.device, loader.ops.threads)
    loader = replace(loader, ops=ops, dtype=torch.float32)
    decoder, cache = loader.without_layers(), shared_cache(ops, loader.spec, torch.float32)
    streams = [Stream.start(decoder, tokens, cache) for tokens in windows]
    for index, layer in enumerate(loader.layers(range(loader.spec.num_layers), WINDOW)):
        hessians = {
            place: torch.zeros(linear.inputs, linear.inputs, device=ops.device)
            for place, linear in layer.linears.items()
        }
        ops.hessians = {id(linear): hessians[place] for place, linear in layer.linears.items()}
        streams = [stream.after(layer) for stream in streams]
        if not all(hessian.isfinite().all() for hessian in hessians.values()):
            raise InputError(
                f"Layer {index} gets values that are not finite. Run `minivllm verify`."
            )
        yield layer, hessians
