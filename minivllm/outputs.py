"""What requests give back. Names and shapes are vLLM's, where it has them."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token.
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # By token id: the actual token first, then the likeliest.


@dataclass
class CompletionOutput:
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The stop id or string; None for end of sequence.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None  # The first token has none.
    finished: bool = False
    num_cached_tokens: int = 0


@dataclass(frozen=True)
class StreamChunk:
    """What one step added to one request."""

    index: int  # Of the prompt, in the call.
    text: str  # Empty while a character is incomplete or a stop string may be starting.
    token_ids: list[int]
    finish_reason: FinishReason | None
    output: RequestOutput  # All so far. Later steps go on filling the same object.
    sample: int = 0  # Which of the prompt's `n` samples.


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # The prompt, then the output. `text` has both too.
    text: str | None
    cum_logprob: float
    score: float  # What the sequences are ranked by.
    finish_reason: FinishReason
    output_tokens: list[int]
    output_text: str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # Best first.


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
