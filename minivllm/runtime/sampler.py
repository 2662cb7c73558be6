"""From logits to tokens and log-probabilities. No row's result depends on another row."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minivllm.core.step import Sampling
from minivllm.outputs import Logprob, Logprobs
from minivllm_kernels.interface import NO_TOKEN, Backend, Draw

_GREEDY = Draw()


def sample(
    ops: Backend, logits: Tensor, requests: Sequence[tuple[Sampling, int]]
) -> tuple[list[int], dict[int, Logprobs]]:
    """A token for each row and its (settings, position), and log-probabilities by row if asked.

    Log-probabilities are the model's own, before penalties and temperature. Edits `logits`.
    """
    rows_by_count: dict[int, list[int]] = {}
    for row, (sampling, _) in enumerate(requests):
        if sampling.params.logprobs is not None:
            rows_by_count.setdefault(sampling.params.logprobs, []).append(row)
    raw = {
        count: ops.log_softmax(ops.take_rows(logits, rows)) for count, rows in rows_by_count.items()
    }

    for row, (sampling, _) in enumerate(requests):
        if sampling.output or sampling.prompt or sampling.banned or sampling.params.logit_bias:
            _adjust(logits[row], sampling)
        if sampling.allowed:
            _keep_only(logits[row], sampling.allowed)
    vocab_size = logits.shape[1]
    tokens = ops.sample(logits, [_draw(*request, vocab_size) for request in requests])

    logprobs: dict[int, Logprobs] = {}
    for count, rows in rows_by_count.items():
        picked = [0 if tokens[row] == NO_TOKEN else tokens[row] for row in rows]
        logprobs.update(zip(rows, rank(raw[count], picked, count), strict=True))
    return tokens, logprobs


def rank(logprobs: Tensor, tokens: Sequence[int], count: int) -> list[Logprobs]:
    """For each row, the given token and the `count` likeliest."""
    own = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])
    ranks = ((logprobs > own).sum(-1) + 1).tolist()
    values, ids = (part.tolist() for part in logprobs.topk(count))
    ranked = []
    for row, (token, value) in enumerate(zip(tokens, own[:, 0].tolist(), strict=True)):
        entry = {token: Logprob(value, ranks[row])}
        for place, (other, other_value) in enumerate(zip(ids[row], values[row], strict=True), 1):
            entry[other] = Logprob(other_value, place)
        ranked.append(entry)
    return ranked


def _adjust(logits: Tensor, sampling: Sampling) -> None:
    params = sampling.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(list({*sampling.prompt, *sampling.output}), device=logits.device)
        values, penalty = logits[seen], params.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if sampling.output and (params.presence_penalty or params.frequency_penalty):
        counts = Counter(sampling.output)
        costs = [params.presence_penalty + params.frequency_penalty * n for n in counts.values()]
        logits[list(counts)] -= logits.new_tensor(costs)
    if sampling.banned:
        logits[list(sampling.banned)] = -math.inf


def _keep_only(logits: Tensor, allowed: bytes) -> None:
    banned = (
        np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little") == 0
    )
    if logits.is_cpu:  # torch would wake its own thread pool.
        logits.numpy()[banned] = -math.inf
    else:
        logits.masked_fill_(torch.from_numpy(banned).to(logits.device), -math.inf)


def _draw(sampling: Sampling, position: int, vocab_size: int) -> Draw:
    params = sampling.params
    if params.greedy:
        return _GREEDY
    # A hash in place of a generator: there is no state for chunking or preemption to disturb.
    digest = hashlib.blake2b(b"%d:%d" % (sampling.seed, position), digest_size=3).digest()
    uniform = int.from_bytes(digest) / 2**24
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    return Draw(params.temperature, top_k, params.top_p, params.min_p, uniform)
