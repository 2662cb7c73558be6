"""Turns spans into a Batch, through one buffer that every step reuses."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch

from minivllm.core.step import Span
from minivllm_kernels.interface import NO_SLOT, Batch


class InputBuffer:
    """A batch's tensors lie end to end, so a step makes one copy to the device.

    The block tables come last. Batches of one shape therefore have the same addresses, which is
    what a captured graph needs.
    """

    def __init__(
        self, device: torch.device, block_size: int, max_tokens: int, max_seqs: int, max_table: int
    ) -> None:
        capacity = 3 * max_tokens + (3 + max_table) * max_seqs + 1
        on_gpu = device.type == "cuda"
        self._block_size = block_size
        self._host = torch.empty(capacity, dtype=torch.int32, pin_memory=on_gpu)
        self._device = (
            self._host if device.type == "cpu" else torch.empty_like(self._host, device=device)
        )
        self._host_values = self._host.numpy().data
        self._copied = torch.cuda.Event() if on_gpu else None

    def load(self, spans: Sequence[Span], padding: int = 0) -> Batch:
        sizes = self.fill(spans, padding)
        tensors = self._device.split([*sizes, len(self._device) - sum(sizes)])
        longer = (index for index, span in enumerate(spans) if len(span.tokens) > 1)
        return Batch(*tensors, num_single=next(longer, len(spans) + padding))  # type: ignore[misc]

    def fill(self, spans: Sequence[Span], padding: int = 0) -> list[int]:
        """Writes the spans, then `padding` one-token sequences that read and write no block.

        Returns the size of each tensor but the last.
        """
        size = self._block_size
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        blocks: list[int] = []
        for span in spans:
            places = range(span.start, span.end)
            tokens += span.tokens
            positions += places
            slots += [span.blocks[place // size] * size + place % size for place in places]
            blocks += span.blocks

        zeros = [0] * padding
        lengths = [len(span.tokens) for span in spans] + [1] * padding
        sections = [
            tokens + zeros,
            positions + zeros,
            slots + [NO_SLOT] * padding,
            [0, *accumulate(lengths)],
            [span.end for span in spans] + zeros,
            [0, *accumulate(len(span.blocks) for span in spans)][:-1] + zeros,
            blocks,
        ]
        self._upload(sections)
        return [len(section) for section in sections[:-1]]

    def _upload(self, sections: list[list[int]]) -> None:
        values = array("i")
        for section in sections:
            values.fromlist(section)
        used = len(values)
        if self._copied:
            # A step that samples nothing never waits for the device, so its copy may be in flight.
            self._copied.synchronize()
        self._host_values[:used] = values
        if self._device is not self._host:
            self._device[:used].copy_(self._host[:used], non_blocking=self._copied is not None)
        if self._copied:
            self._copied.record()
