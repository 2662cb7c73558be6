"""The decoder on one shard: the same layers, with communication wherever a result is shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm.model.mixers import Cache
from minivllm.model.shard import Shard
from minivllm.worker.communicator import Communicator
from minivllm_kernels.operands import Batch, Norm


@dataclass(frozen=True)
class ShardDecoder(Decoder):
    shard: Shard
    communicator: Communicator
    dtype: torch.dtype  # The type of activations.

    @property
    def needs_all_reduce(self) -> bool:
        return self.shard.layout.tensor > 1

    def forward(
        self,
        batches: Sequence[Batch],
        caches: Sequence[Cache],
        rows: list[int] | None = None,
        embeddings: Tensor | None = None,
    ) -> Tensor:
        if self.shard.is_last:
            return super().forward(batches, caches, rows, embeddings)
        hidden = super().forward(batches, caches, None, embeddings)
        self._between_kernels(self.communicator.send_to_next_stage, hidden)
        return hidden

    def embed(self, batch: Batch) -> Tensor:
        if not self.shard.is_first:
            hidden = self.ops.empty(len(batch.token_ids), self.spec.hidden_size, self.dtype)
            self._between_kernels(self.communicator.receive_from_previous_stage, hidden)
            return hidden
        if not self.needs_all_reduce:
            return super().embed(batch)
        # Each rank embeds the tokens in its part of the vocabulary, and only one adds positions.
        local_ids = torch.empty_like(batch.token_ids)
        self._between_kernels(self._to_local_ids, batch.token_ids, local_ids)
        decoder = replace(self, position_embedding=None) if self.shard.tensor_rank else self
        hidden = Decoder.embed(decoder, replace(batch, token_ids=local_ids))
        self._between_kernels(self.communicator.all_reduce, hidden)
        return hidden

    def finish_update(self, update: Tensor, norm: Norm | None) -> Tensor:
        if self.needs_all_reduce:
            self._between_kernels(self.communicator.all_reduce, update)
        return super().finish_update(update, norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank of the last stage gets all the logits. Earlier stages return junk."""
        if not self.shard.is_last:
            return hidden
        local_logits = super().logits(hidden)
        if not self.needs_all_reduce:
            return local_logits
        logits = self.ops.empty(len(hidden), self.shard.whole.vocab_size, torch.float32)
        self._between_kernels(self._gather_logits, local_logits, logits)
        return logits

    def _to_local_ids(self, ids: Tensor, local_ids: Tensor) -> None:
        """Another rank's token gets the row of zeros that follows this rank's vocabulary."""
        vocabulary = self.shard.vocabulary
        is_local = (ids >= vocabulary.start) & (ids < vocabulary.stop)
        local_ids.copy_((ids - vocabulary.start).where(is_local, len(vocabulary)))

    def _gather_logits(self, local_logits: Tensor, logits: Tensor) -> None:
        targets = logits.split(len(self.shard.vocabulary), dim=1)
        for target, source in zip(
            targets, self.communicator.all_gather(local_logits), strict=False
        ):
            target.copy_(source[:, : target.shape[1]])

    def _between_kernels(self, function: Callable[..., None], *tensors: Tensor) -> None:
        # The function keeps views: the tensors themselves would stop a CPU graph reusing buffers.
        self.ops.between_kernels(partial(function, *(tensor[:] for tensor in tensors)))
