"""Turns spans into the flat tensors that kernels read, in one buffer that every step reuses."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from minivllm.core.step import Span, StateTables
from minivllm_kernels.operands import NO_SLOT, Batch


@dataclass
class InputBuffer:
    """All of a step's tensors lie end to end, so the step makes one copy to the device.

    The block tables come last, since only their length varies between batches of one shape. Such
    batches therefore have the same addresses, which is what a captured graph needs.
    """

    device: torch.device
    block_size: int
    max_tokens: int
    max_seqs: int
    max_table_len: int
    num_groups: int = 1
    blocks_per_state: int = 0
    causal: bool = True

    def __post_init__(self) -> None:
        per_group = self.max_tokens + (1 + self.max_table_len) * self.max_seqs
        capacity = 2 * self.max_tokens + 2 * self.max_seqs + 1 + self.num_groups * per_group
        if self.blocks_per_state:  # A sequence reads one state, and any token may save one.
            capacity += (self.max_tokens + self.max_seqs) * (1 + self.blocks_per_state)
        on_gpu = self.device.type == "cuda"
        self._host = torch.empty(capacity, dtype=torch.int32, pin_memory=on_gpu)
        self._host_values = self._host.numpy().data
        self._on_device = self._host.to(self.device)  # On a CPU, this is the same tensor.
        self._copy_done = torch.cuda.Event() if on_gpu else None

    def load(self, spans: Sequence[Span], padding: int = 0) -> list[Batch]:
        """A batch for each cache group, then one for states. Only slots and tables differ."""
        sizes = self.fill(spans, padding)
        tensors = self._on_device.split([*sizes, len(self._on_device) - sum(sizes)])
        token_ids, positions, query_starts, context_lens, *by_group, block_ids = tensors
        chunks = (index for index, span in enumerate(spans) if len(span.tokens) > 1)
        num_single = next(chunks, len(spans) + padding)
        return [
            Batch(
                token_ids,
                positions,
                slots,
                query_starts,
                context_lens,
                starts,
                block_ids,
                num_single,
                self.causal,
            )
            for slots, starts in zip(by_group[::2], by_group[1::2], strict=True)
        ]

    def fill(self, spans: Sequence[Span], padding: int = 0) -> list[int]:
        """Writes the spans, then `padding` sequences of one token that touch no block.

        Returns the size of each tensor but the block tables.
        """
        zeros = [0] * padding
        query_lens = [len(span.tokens) for span in spans] + [1] * padding
        sections = [
            [token for span in spans for token in span.tokens] + zeros,
            [position for span in spans for position in range(span.start, span.end)] + zeros,
            [0, *accumulate(query_lens)],
            [span.end for span in spans] + zeros,
        ]
        size = self.block_size
        block_ids: list[int] = []
        for group in range(self.num_groups):
            slots: list[int] = []
            table_starts = []
            for span in spans:
                table = span.block_tables[group]
                slots += [table[i // size] * size + i % size for i in range(span.start, span.end)]
                table_starts.append(len(block_ids))
                block_ids += table
            sections += [slots + [NO_SLOT] * padding, table_starts + zeros]
        if self.blocks_per_state:
            slots, table_starts = _add_state_tables(spans, block_ids)
            sections += [slots + [NO_SLOT] * padding, table_starts + zeros]
        self._upload([*sections, block_ids])
        return [len(section) for section in sections]

    def _upload(self, sections: list[list[int]]) -> None:
        values = array("i")
        for section in sections:
            values.fromlist(section)
        size = len(values)
        if self._copy_done:
            # A step that samples nothing never waits for the device, so its copy may be in flight.
            self._copy_done.synchronize()
        self._host_values[:size] = values
        if self._on_device is not self._host:
            self._on_device[:size].copy_(self._host[:size], non_blocking=bool(self._copy_done))
        if self._copy_done:
            self._copy_done.record()


def _add_state_tables(spans: Sequence[Span], block_ids: list[int]) -> tuple[list[int], list[int]]:
    """Appends the tables to `block_ids`, and returns the slots and the table starts."""
    slots: list[int] = []
    table_starts = []
    for span in spans:
        assert span.states, "A span needs states, since the model has recurrent layers."
        source, working, saves = span.states
        table_starts.append(len(block_ids))
        block_ids += source
        slots += [NO_SLOT] * len(span.tokens)
        for position, table in {span.end: working, **dict(saves)}.items():
            is_in_place = table is source
            slots[position - span.end - 1] = table_starts[-1] if is_in_place else len(block_ids)
            block_ids += () if is_in_place else table
    return slots, table_starts


def make_batch(device: torch.device, block_size: int, spans: Sequence[Span]) -> Batch:
    """A batch in memory of its own, for code that calls a kernel outside the engine."""
    num_tokens = sum(len(span.tokens) for span in spans)
    max_table_len = max(len(span.block_tables[0]) for span in spans)
    return InputBuffer(device, block_size, num_tokens, len(spans), max_table_len).load(spans)[0]


def make_state_batch(pages: torch.Tensor, positions: Sequence[range]) -> Batch:
    """Likewise for recurrent layers. The sequences share the pages out, and work in place."""
    spans = []
    for own, blocks in zip(positions, torch.arange(len(pages)).chunk(len(positions)), strict=True):
        table = tuple(blocks.tolist())
        spans.append(Span(0, own.start, (0,) * len(own), (), states=StateTables(table, table)))
    sizes = sum(map(len, positions)), len(spans), 0
    inputs = InputBuffer(pages.device, 1, *sizes, num_groups=0, blocks_per_state=len(table))
    return inputs.load(spans)[0]
