"""A request as the scheduler sees it, and the events that tell of its progress."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from minivllm.core.kv.prefix import Prefix
from minivllm.core.step import BlockTable, ImageFeature, SamplingMetadata, Span, StateTables
from minivllm.outputs import FinishReason, Logprobs
from minivllm.sampling_params import SamplingParams


class Grammar(Protocol):
    """Constrains the tokens of a structured output."""

    @property
    def error(self) -> str | None: ...

    def bitmask(self) -> bytes:
        """A bit for each token that may come next, lowest id first."""

    def draft_bitmasks(self, tokens: Sequence[int]) -> list[bytes]:
        """The bitmask after each of these tokens, up to the first that is not allowed."""

    def accept(self, token: int) -> None: ...


@dataclass(slots=True)
class RequestBlocks:
    """A request's blocks in one cache group."""

    table: BlockTable = ()
    num_freed: int = 0  # The table starts with this many NULL_BLOCKs.
    prefixes: list[Prefix] = field(default_factory=list)  # The key of each full, computed block.

    @property
    def held(self) -> BlockTable:
        return self.table[self.num_freed :]


@dataclass(slots=True)
class RequestStates:
    """A request's blocks for recurrent layers. See core/kv/states.py."""

    working: BlockTable = ()  # Holds the latest state, unless that is among the saved ones.
    saved: dict[int, BlockTable] = field(default_factory=dict)  # By the tokens that they follow.
    latest: int = 0  # The position of the output's last cached state.
    superseded: int = 0  # That of the one before, until it is retired.

    @property
    def held(self) -> list[int]:
        return [block for table in (self.working, *self.saved.values()) for block in table]

    def tables(self, start: int, end: int) -> StateTables:
        saves = tuple(item for item in self.saved.items() if start < item[0] <= end)
        return StateTables(self.saved.get(start, self.working), self.working, saves)


@dataclass(slots=True)
class DraftState:
    """What speculative decoding remembers about a request."""

    # Decaying counts of draft tokens. They start at 70%, so that a new request tries drafting.
    num_accepted: float = 1.4
    num_verified: float = 2.0
    idle_steps: int = 0  # Steps since the request last drafted.
    backoff_steps: int = 0  # Steps to wait before it tries again.
    token_bytes: bytearray = field(default_factory=bytearray)  # For the n-gram search.
    num_computed_tokens: int = 0  # Tokens whose KV the draft model has.
    sampling: SamplingMetadata | None = None  # How the draft model samples.


@dataclass(eq=False, slots=True)
class Request:
    """One sequence: its tokens, and how many have their KV. It has no prefill or decode phase.

    A request is in one place at a time: its parent's `forks`, or the scheduler's `waiting`,
    `running` or `retained`. Only the last two hold blocks.
    """

    id: int
    root_id: int  # The first request for the same prompt, which samples and beams fork from.
    tokens: list[int]  # The prompt, then the output.
    num_prompt: int
    max_len: int  # The limit on prompt and output together.
    params: SamplingParams
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    images: tuple[ImageFeature, ...] = ()
    adapter: bytes | None = None  # The digest of its LoRA adapter.
    grammar: Grammar | None = None
    forks: list[Request] = field(default_factory=list)  # They start once the prompt is computed.
    retain_blocks: bool = False  # A beam keeps its blocks after it finishes, until it is aborted.
    expected_output: int = 0  # For policies, if the request stands for more than its own output.
    min_span: int = 1  # It starts only in a step with room for this many tokens.
    num_second_tokens: int = 0  # The prompt ends in this many tokens of a pair's second text.

    # The scheduler keeps these.
    arrival: float = 0.0
    rank: float = 0.0  # Its place in the queue, from the policy. A worker's rank is unrelated.
    scheduled_time: float | None = None  # When it first ran.
    in_flight: Span | None = None  # The span that is scheduled and has no result yet.
    num_computed_tokens: int = 0
    num_cached_tokens: int = 0  # Prompt tokens that were prefix cache hits when it first ran.
    num_prompt_logprobs: int = 0  # How many have been computed.
    fixed_sampling: SamplingMetadata | None = None  # Set if every token is sampled alike.
    finish_reason: FinishReason | None = None

    # The KV cache manager keeps these.
    blocks: list[RequestBlocks] = field(default_factory=list)  # One for each cache group.
    block_tables: tuple[BlockTable, ...] = ()  # Their tables, ready for the next span.
    states: RequestStates | None = None
    num_slots: int = 0  # The request can reach this length with no new or copied block.

    # Speculative decoding keeps these.
    draft_tokens: Sequence[int] = ()  # For the next step only.
    draft_state: DraftState = field(default_factory=DraftState)

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    def images_in(self, start: int, end: int) -> tuple[ImageFeature, ...]:
        return tuple(image for image in self.images if image.overlaps(start, end))

    def block_content(self, index: int, block_size: int) -> tuple[int | bytes, ...]:
        """All that a block's KV depends on, besides the blocks before it."""
        start = index * block_size
        end = start + block_size
        images = (image.digest for image in self.images_in(start, end))
        return *self.tokens[start:end], *images, *([self.adapter] if self.adapter else ())

    def append_output(self, token: int) -> FinishReason | None:
        """Adds a sampled token, and returns a reason if it is the last."""
        self.tokens.append(token)
        if self.grammar:
            self.grammar.accept(token)
        if token in self.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.max_len else None


@dataclass(slots=True)
class Event:
    """What one step did for one request. Streaming, metrics and benchmarks all read these."""

    request: Request
    time: float
    tokens: list[int]
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None
    pooled: Any = None  # The float32 array that a pooling model gives.
