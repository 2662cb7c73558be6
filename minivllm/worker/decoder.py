"""The decoder on one shard: the same layers, with an exchange wherever a result is shared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial

import torch
from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm.model.shard import Shard
from minivllm.worker.communicator import Links
from minivllm_kernels.interface import Batch, KVCache, Norm


@dataclass(frozen=True)
class ShardDecoder(Decoder):
    shard: Shard
    links: Links
    dtype: torch.dtype  # Of activations.

    @classmethod
    def around(
        cls, decoder: Decoder, shard: Shard, links: Links, dtype: torch.dtype
    ) -> ShardDecoder:
        parts = {field.name: getattr(decoder, field.name) for field in fields(Decoder)}
        return cls(**parts, shard=shard, links=links, dtype=decoder.ops.activation_dtype(dtype))

    @property
    def sums_are_partial(self) -> bool:
        return self.shard.layout.tensor > 1

    def forward(
        self,
        batch: Batch,
        caches: list[KVCache],
        rows: list[int] | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        if self.shard.is_last:
            return super().forward(batch, caches, rows, hidden)
        hidden = super().forward(batch, caches, None, hidden)
        self._exchange(self.links.send_on, hidden)
        return hidden

    def embed(self, batch: Batch) -> Tensor:
        if not self.shard.is_first:
            hidden = self.ops.empty(len(batch.token_ids), self.spec.hidden_size, self.dtype)
            self._exchange(self.links.receive, hidden)
            return hidden
        if not self.sums_are_partial:
            return super().embed(batch)
        own_ids = torch.empty_like(batch.token_ids)
        self._exchange(self._localise, batch.token_ids, own_ids)
        # Only the first rank adds the positions' embeddings.
        adding = self if self.shard.part == 0 else replace(self, position_embedding=None)
        hidden = Decoder.embed(adding, replace(batch, token_ids=own_ids))
        self._exchange(self.links.add_up, hidden)
        return hidden

    def finish(self, update: Tensor, norm: Norm | None) -> Tensor:
        if self.sums_are_partial:
            self._exchange(self.links.add_up, update)
        return super().finish(update, norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank of the last stage gets them all, and draws the same token. Others get junk."""
        if not self.shard.is_last:
            return hidden
        own = super().logits(hidden)
        if not self.sums_are_partial:
            return own
        logits = self.ops.empty(len(own), self.shard.whole.vocab_size, torch.float32)
        self._exchange(self._join, own, logits)
        return logits

    def _localise(self, ids: Tensor, own_ids: Tensor) -> None:
        held = self.shard.vocabulary
        own_ids.copy_((ids - held.start).where((ids >= held.start) & (ids < held.stop), len(held)))

    def _join(self, own: Tensor, logits: Tensor) -> None:
        places = logits.split(len(self.shard.vocabulary), dim=1)
        for place, part in zip(places, self.links.gather(own), strict=False):
            place.copy_(part[:, : place.shape[1]])

    def _exchange(self, work: Callable[..., None], *tensors: Tensor) -> None:
        # Other tensors on the same memory: holding these would keep a tape from lending it again.
        self.ops.between_kernels(partial(work, *(tensor[:] for tensor in tensors)))
