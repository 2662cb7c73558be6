"""What passes between the scheduler and an executor. All of it can be pickled."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minivllm.outputs import Logprobs
from minivllm.sampling_params import SamplingParams

BlockTable = tuple[int, ...]  # The block that holds each `block_size` tokens of a request.
NULL_BLOCK = -1  # Stands in a block table for a block that left the sliding window and was freed.
POOLED_TOKEN = 0  # A pooled output comes with this token, which ends its request as any stop does.


class ImageFeature(NamedTuple):
    """Embeddings that replace a run of placeholder tokens in a prompt."""

    start: int
    digest: bytes  # Identifies the image, for prefix caching.
    embeddings: Any  # A float32 array of [tokens, hidden size].

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.start + len(self.embeddings)


class SamplingMetadata(NamedTuple):
    """All that the sampler needs to pick one request's next token."""

    params: SamplingParams
    seed: int = 0
    banned_tokens: frozenset[int] = frozenset()  # The stop tokens, until `min_tokens` is reached.
    prompt_tokens: tuple[int, ...] = ()  # These two are filled only if a penalty reads them.
    output_tokens: tuple[int, ...] = ()
    grammar_bitmask: bytes | None = None
    draft_bitmasks: tuple[bytes, ...] = ()  # After each draft token that the grammar allows.


class PromptLogprobsQuery(NamedTuple):
    """The prompt log-probabilities to compute from a span's logits."""

    first_row: int  # The offset in the span of the first token whose logits are needed.
    targets: tuple[int, ...]  # The prompt token that follows each such token.
    num_top_logprobs: int


class StateTables(NamedTuple):
    """The blocks of the recurrent state that a span starts from, and of those that it saves."""

    source: BlockTable  # It is not read if the span starts the request.
    working: BlockTable  # For the state at the span's end, unless that is among `saves`.
    saves: tuple[tuple[int, BlockTable], ...] = ()  # For the states after this many tokens.


@dataclass(slots=True)  # One is made for each request in each step, and a NamedTuple is slower.
class Span:
    """A run of one request's tokens to compute: a chunk of its prompt, or its latest token."""

    request_id: int
    start: int  # The position of the first token.
    tokens: tuple[int, ...]
    block_tables: tuple[BlockTable, ...]  # One for each cache group.
    sampling: SamplingMetadata | None = None  # Set only if the span `reaches_end`.
    prompt_logprobs: PromptLogprobsQuery | None = None
    num_draft_tokens: int = 0  # The span ends in this many draft tokens, to be verified.
    images: tuple[ImageFeature, ...] = ()
    states: StateTables | None = None  # Set if the model has recurrent layers.
    num_second_tokens: int = 0  # The span ends in this many tokens of a pair's second text.
    adapter: bytes | None = None  # The digest of the request's LoRA adapter.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def reaches_end(self) -> bool:
        """Whether the request has caught up after this span, so that a token is sampled."""
        return self.sampling is not None

    @property
    def draft_tokens(self) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - self.num_draft_tokens :]


BlockPairs = tuple[tuple[int, int], ...]


class BlockTransfers(NamedTuple):
    """Whole blocks to copy, in this order, before anything is computed."""

    swap_out: BlockPairs = ()  # (swap slot, block)
    copies: BlockPairs = ()  # (source, target). All are read before any is written.
    swap_in: BlockPairs = ()  # (swap slot, block)


@dataclass(frozen=True)
class StepPlan:
    """The scheduler's output: one batch."""

    spans: tuple[Span, ...]
    transfers: BlockTransfers = field(default_factory=BlockTransfers)


@dataclass
class StepResult:
    """The executor's output, by request id."""

    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    pooled: dict[int, Any] = field(default_factory=dict)  # A float32 array for each request.
    errors: dict[int, str] = field(default_factory=dict)
