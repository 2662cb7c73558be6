"""From logits to tokens and log-probabilities. No row's result depends on another row."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minivllm.core.step import SamplingMetadata, Span, StepResult
from minivllm.outputs import Logprob, Logprobs
from minivllm.utils.logs import explain
from minivllm_kernels.interface import Backend
from minivllm_kernels.operands import NO_TOKEN, RowSampling

NOT_FINITE = (
    "The model's logits are not finite. Its weights may be damaged; "
    "if float16 overflowed, try --dtype bfloat16 --kv-cache-dtype bfloat16."
)
_GREEDY = RowSampling()

Row = tuple[SamplingMetadata, int]  # How to sample a row of logits, and the new token's position.


def sample_spans(ops: Backend, logits: Tensor, spans: Sequence[Span], result: StepResult) -> None:
    """A span that samples has a row for its last real token, and one after each draft token."""
    spans = [span for span in spans if span.sampling]
    rows = [row for span in spans for row in _rows(span)]
    tokens, logprobs, errors = sample(ops, logits, rows)
    first = 0
    for span in spans:
        # Draft tokens are accepted for as long as they are what was sampled in their place.
        last = first
        for draft_token in span.draft_tokens:
            if tokens[last] != draft_token:
                break
            last += 1
        if errors and (failed := errors.keys() & range(first, last + 1)):
            result.errors[span.request_id] = errors[min(failed)]
        else:
            result.tokens[span.request_id] = tokens[first : last + 1]
            if first in logprobs:
                result.logprobs[span.request_id] = [logprobs[i] for i in range(first, last + 1)]
        first += 1 + span.num_draft_tokens


def sample(
    ops: Backend, logits: Tensor, rows: Sequence[Row]
) -> tuple[list[int], dict[int, Logprobs], dict[int, str]]:
    """A token for each row, and by row any log-probabilities and errors. It changes `logits`."""
    # Log-probabilities are the model's own, before penalties and temperature.
    rows_by_num_top = defaultdict(list)
    for row, (sampling, _) in enumerate(rows):
        if sampling.params.logprobs is not None:
            rows_by_num_top[sampling.params.logprobs].append(row)
    raw_logprobs = {
        num_top: ops.log_softmax(ops.take_rows(logits, indices))
        for num_top, indices in rows_by_num_top.items()
    }

    vocab_size = logits.shape[1]
    draws = [_GREEDY] * len(rows)
    errors = {}
    for row, (sampling, position) in enumerate(rows):
        try:
            has_penalty = sampling.output_tokens or sampling.prompt_tokens
            if has_penalty or sampling.banned_tokens or sampling.params.logit_bias:
                _apply_penalties(logits[row], sampling)
            if sampling.grammar_bitmask:
                _apply_bitmask(logits[row], sampling.grammar_bitmask)
            draws[row] = _draw(sampling, position, vocab_size)
        except Exception as error:  # One request's settings must not fail the whole batch.
            errors[row] = explain(error)
    tokens = ops.sample(logits, draws)
    errors |= {row: NOT_FINITE for row, token in enumerate(tokens) if token == NO_TOKEN}

    logprobs: dict[int, Logprobs] = {}
    for num_top, indices in rows_by_num_top.items():
        sampled = [0 if tokens[row] == NO_TOKEN else tokens[row] for row in indices]
        entries = top_logprobs(raw_logprobs[num_top], sampled, num_top)
        logprobs.update(zip(indices, entries, strict=True))
    return tokens, logprobs, errors


def top_logprobs(logprobs: Tensor, tokens: Sequence[int], num_top: int) -> list[Logprobs]:
    """For each row, the given token and then the `num_top` likeliest."""
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])
    ranks = ((logprobs > chosen).sum(-1) + 1).tolist()
    top_values, top_ids = (tensor.tolist() for tensor in logprobs.topk(num_top))
    entries = []
    for row, value in enumerate(chosen[:, 0].tolist()):
        entry = {tokens[row]: Logprob(value, ranks[row])}
        for index, token in enumerate(top_ids[row]):
            entry[token] = Logprob(top_values[row][index], rank=index + 1)
        entries.append(entry)
    return entries


def _rows(span: Span) -> list[Row]:
    sampling = span.sampling
    assert sampling
    position = span.end - span.num_draft_tokens
    rows = [(sampling, position)]
    for offset, draft_token in enumerate(span.draft_tokens, 1):
        if sampling.output_tokens:  # Penalties count the draft tokens before this row too.
            sampling = sampling._replace(output_tokens=(*sampling.output_tokens, draft_token))
        if offset <= len(sampling.draft_bitmasks):
            sampling = sampling._replace(grammar_bitmask=sampling.draft_bitmasks[offset - 1])
        rows.append((sampling, position + offset))
    return rows


def _apply_penalties(logits: Tensor, sampling: SamplingMetadata) -> None:
    params = sampling.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = list({*sampling.prompt_tokens, *sampling.output_tokens})
        indices = torch.tensor(seen, device=logits.device)
        values = logits[indices]
        penalty = params.repetition_penalty
        logits[indices] = torch.where(values > 0, values / penalty, values * penalty)
    if sampling.output_tokens and (params.presence_penalty or params.frequency_penalty):
        counts = Counter(sampling.output_tokens)
        costs = [params.presence_penalty + params.frequency_penalty * n for n in counts.values()]
        logits[list(counts)] -= logits.new_tensor(costs)
    if sampling.banned_tokens:
        logits[list(sampling.banned_tokens)] = -math.inf


def _apply_bitmask(logits: Tensor, bitmask: bytes) -> None:
    allowed = np.unpackbits(np.frombuffer(bitmask, np.uint8), count=len(logits), bitorder="little")
    if logits.is_cpu:  # torch would wake its own thread pool.
        logits.numpy()[allowed == 0] = -math.inf
    else:
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -math.inf)


def _draw(sampling: SamplingMetadata, position: int, vocab_size: int) -> RowSampling:
    params = sampling.params
    if params.greedy:
        return _GREEDY
    # A hash replaces a random generator, so chunking and preemption have no state to disturb.
    digest = hashlib.blake2b(b"%d:%d" % (sampling.seed, position), digest_size=3).digest()
    uniform = int.from_bytes(digest) / 2**24
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    return RowSampling(params.temperature, top_k, params.top_p, params.min_p, uniform)
