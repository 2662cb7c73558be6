"""What passes between the scheduler and an executor. All of it can be pickled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from minivllm.outputs import FinishReason, Logprobs
from minivllm.sampling_params import SamplingParams

FREED = -1  # In a block table: that block had left the window, and was given up.


class ImageFeature(NamedTuple):
    """Embeddings that stand in for a run of a prompt's tokens."""

    start: int
    digest: bytes  # Of the image that it is a part of.
    embeddings: Any  # A float32 array of [tokens, hidden size].

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.start + len(self.embeddings)


class Sampling(NamedTuple):
    """How to pick the token that follows a span."""

    params: SamplingParams
    seed: int
    banned: frozenset[int]  # Stop tokens, until min_tokens is reached.
    prompt: tuple[int, ...]  # These two are filled only when a penalty reads them.
    output: tuple[int, ...]
    allowed: bytes | None = None  # From the request's guide.


class Scoring(NamedTuple):
    """The prompt log-probabilities that a span owes."""

    first: int  # The first token of the span whose logits are wanted.
    targets: tuple[int, ...]  # The token that follows it, and so on.
    num_likeliest: int


@dataclass(slots=True)  # Like Event, it is made for each request in each step; a tuple is slower.
class Span:
    """A run of one request's tokens to compute."""

    request_id: int
    start: int
    tokens: tuple[int, ...]
    blocks: tuple[int, ...]
    sampling: Sampling | None = None  # Set when the span reaches the request's last token.
    scoring: Scoring | None = None
    draft: int = 0  # This many of its last tokens are guesses, to be checked.
    pictures: tuple[ImageFeature, ...] = ()  # Those that it overlaps.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def singles(self) -> list[Span]:
        """The same work as sequences of one token. A layer writes all KV before it reads any."""
        return [
            Span(self.request_id, self.start + index, (token,), self.blocks)
            for index, token in enumerate(self.tokens)
        ]

    def draws(self) -> list[tuple[Sampling, int]]:
        """How to pick the next token, and one after each guess; each with its position."""
        assert self.sampling
        draws = [(self.sampling, self.start + len(self.tokens) - self.draft)]
        for guess in self.tokens[len(self.tokens) - self.draft :]:
            sampling, position = draws[-1]
            if sampling.output:
                sampling = sampling._replace(output=(*sampling.output, guess))
            draws.append((sampling, position + 1))
        return draws


Moves = tuple[tuple[int, int], ...]


class Transfers(NamedTuple):
    """Whole blocks to copy, in this order, before anything is computed."""

    stores: Moves = ()  # (swap slot, block)
    copies: Moves = ()  # (source, target). All are read before any is written.
    loads: Moves = ()  # (swap slot, block)


@dataclass(frozen=True)
class StepPlan:
    spans: tuple[Span, ...]
    transfers: Transfers = field(default_factory=Transfers)


@dataclass
class StepResult:
    """By request id."""

    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


class Executor(Protocol):
    def execute(self, plan: StepPlan) -> StepResult: ...


class Pipeline(Executor, Protocol):
    """One that works on several plans at once. Each of its stages takes them in order."""

    depth: int

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Returns what waits for the result."""


@dataclass(slots=True)
class Event:
    """What one step did for one request."""

    request_id: int
    time: float
    tokens: list[int]
    logprobs: Sequence[Logprobs]
    prompt_logprobs: Sequence[Logprobs]
    finish_reason: FinishReason | None
    error: str | None
