"""Builds what an executor is told of one request in one step."""

from minivllm.core.request import Request
from minivllm.core.step import PromptLogprobsQuery, SamplingMetadata, Span


def next_span(request: Request, budget: int) -> Span:
    """The request's uncomputed tokens and then its draft tokens, up to `budget` in all."""
    start = request.num_computed_tokens
    tokens = tuple(request.tokens[start : start + budget])
    end = start + len(tokens)
    span = Span(request.id, start, tokens, request.block_tables, adapter=request.adapter)
    if end == len(request.tokens):
        span.sampling = request.fixed_sampling or _sampling_metadata(request)
        span.num_second_tokens = request.num_second_tokens
    if request.draft_tokens:
        draft_tokens = tuple(request.draft_tokens[: budget - len(tokens)])
        if request.grammar and span.sampling:
            bitmasks = tuple(request.grammar.draft_bitmasks(draft_tokens))
            span.sampling = span.sampling._replace(draft_bitmasks=bitmasks)
            # The first forbidden token stays, so that its rejection counts against drafting.
            draft_tokens = draft_tokens[: len(bitmasks) + 1]
        span.tokens += draft_tokens
        span.num_draft_tokens = len(draft_tokens)
    if request.params.prompt_logprobs is not None:
        span.prompt_logprobs = _prompt_logprobs_query(request, start, end)
    if request.images:
        span.images = request.images_in(start, end)
    if request.states:
        span.states = request.states.tables(start, span.end)
    return span


def _sampling_metadata(request: Request) -> SamplingMetadata:
    params = request.params
    reads_prompt = params.repetition_penalty != 1
    reads_output = reads_prompt or params.presence_penalty or params.frequency_penalty
    sampling = SamplingMetadata(
        params,
        request.seed,
        banned_tokens=request.stop_ids if request.num_output < params.min_tokens else frozenset(),
        prompt_tokens=tuple(request.tokens[: request.num_prompt]) if reads_prompt else (),
        output_tokens=tuple(request.tokens[request.num_prompt :]) if reads_output else (),
        grammar_bitmask=request.grammar.bitmask() if request.grammar else None,
    )
    if not (reads_output or sampling.banned_tokens or request.grammar):
        request.fixed_sampling = sampling
    return sampling


def _prompt_logprobs_query(request: Request, start: int, end: int) -> PromptLogprobsQuery | None:
    # After a preemption, the span may repeat positions whose log-probabilities are known.
    first = request.num_prompt_logprobs
    targets = tuple(request.tokens[first + 1 : min(end + 1, request.num_prompt)])
    if not targets:
        return None
    return PromptLogprobsQuery(first - start, targets, request.params.prompt_logprobs or 0)
