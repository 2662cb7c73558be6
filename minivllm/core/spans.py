"""What an executor is told of one request in one step."""

from minivllm.core.request import Request
from minivllm.core.step import Sampling, Scoring, Span


def next_span(request: Request, budget: int) -> Span:
    start, length = request.num_computed, len(request.tokens)
    end = length if length < start + budget else start + budget
    if request.draft:
        draft = request.draft[: budget - 1]
        tokens, sampling = (request.tokens[-1], *draft), request.sampling or _sampling(request)
        return Span(request.id, start, tokens, request.blocks, sampling, None, len(draft))
    return Span(
        request.id,
        start,
        tuple(request.tokens[start:end]),
        request.blocks,
        (request.sampling or _sampling(request)) if end == length else None,
        None if request.params.prompt_logprobs is None else _scoring(request, start, end),
        0,
        request.pictures and request.pictures_in(start, end),
    )


def _sampling(request: Request) -> Sampling:
    params, tokens, split = request.params, request.tokens, request.num_prompt
    repeats = params.repetition_penalty != 1
    counts = repeats or params.presence_penalty or params.frequency_penalty
    sampling = Sampling(
        params,
        request.seed,
        request.stop_ids if request.num_output < params.min_tokens else frozenset(),
        tuple(tokens[:split]) if repeats else (),
        tuple(tokens[split:]) if counts else (),
        request.guide.allowed() if request.guide else None,
    )
    if not (counts or sampling.banned or request.guide):
        request.sampling = sampling
    return sampling


def _scoring(request: Request, start: int, end: int) -> Scoring | None:
    # After a preemption, the span may repeat positions that were scored before.
    first = request.num_scored
    targets = tuple(request.tokens[first + 1 : min(end + 1, request.num_prompt)])
    return Scoring(first - start, targets, request.params.prompt_logprobs or 0) if targets else None
