"""A request as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from minivllm.core.kv.prefix import Prefix
from minivllm.core.step import ImageFeature, Sampling, Span
from minivllm.outputs import FinishReason
from minivllm.sampling_params import SamplingParams


class Grammar(Protocol):
    """Keeps an output within a grammar."""

    @property
    def error(self) -> str | None: ...

    def allowed(self) -> bytes:
        """A bit for each token that may come next, lowest first."""

    def accept(self, token: int) -> None: ...


@dataclass(slots=True)
class Guessing:
    """How a request's drafts have fared. The first figures are a hopeful prior."""

    right: float = 1.4
    tried: float = 2.0
    idle: int = 0  # Steps since it last guessed, and how many to wait.
    pause: int = 0
    packed: bytearray = field(default_factory=bytearray)  # Its tokens, for the n-gram search.
    computed: int = 0  # Tokens whose KV the draft model has.
    sampling: Sampling | None = None  # The draft model's.


@dataclass(eq=False, slots=True)
class Request:
    """Tokens, and a count of how many have their KV. There is no prefill or decode phase.

    It is in one place at a time: its parent's `forks`, the waiting queue, running, parked, or
    nowhere once it is over. Only running and parked requests hold blocks.
    """

    id: int
    tokens: list[int]  # The prompt, then the output.
    num_prompt: int
    max_len: int  # Of prompt and output together.
    params: SamplingParams
    seed: int
    stop_ids: frozenset[int]
    root_id: int  # The id of the request that it was forked from, or its own.

    forks: list[Request] = field(default_factory=list)  # They start once the prompt is computed.
    parks: bool = False  # When it ends it keeps its blocks, for forks, until it is aborted.
    expected_output: int = 0  # The work that it stands for, if not its own `max_len`.
    arrival: float = 0.0
    rank: float = 0.0  # Its place by the scheduling policy.
    sampling: Sampling | None = None  # Kept when it is the same for every token.
    guide: Grammar | None = None
    pictures: tuple[ImageFeature, ...] = ()

    draft: Sequence[int] = ()  # Guesses at its next tokens, for the next step only.
    guessing: Guessing = field(default_factory=Guessing)

    in_flight: Span | None = None  # Planned, and not yet committed. It gets no other until then.
    num_computed: int = 0
    num_scored: int = 0  # Positions whose logits have given a prompt log-probability.
    blocks: tuple[int, ...] = ()
    num_freed: int = 0  # Its first blocks, which have left the window.
    room: int = 0  # It may grow to this many tokens with no new or copied block.
    prefixes: list[Prefix] = field(default_factory=list)  # One for each full, computed block.

    scheduled_time: float | None = None  # When it first ran.
    num_cached: int = 0  # Prompt tokens that were cache hits then.
    finish_reason: FinishReason | None = None

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def owes_prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None and self.num_scored < self.num_prompt - 1

    @property
    def held_blocks(self) -> tuple[int, ...]:
        return self.blocks[self.num_freed :]

    def pictures_in(self, start: int, end: int) -> tuple[ImageFeature, ...]:
        return tuple(one for one in self.pictures if one.overlaps(start, end))

    def block_content(self, index: int, size: int) -> tuple[int | bytes, ...]:
        """All that a block's KV depends on, besides the blocks before it."""
        start, end = index * size, (index + 1) * size
        return *self.tokens[start:end], *(one.digest for one in self.pictures_in(start, end))

    def append(self, token: int) -> FinishReason | None:
        """Add an output token, and say whether it is the last."""
        self.tokens.append(token)
        if self.guide:
            self.guide.accept(token)
        if token in self.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.max_len else None
