"""Executors with no model, behind the real scheduler."""

from minivllm.core.engine import Engine, ModelLimits
from minivllm.core.kv_manager import KVManager
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepResult
from minivllm.outputs import Logprob

VOCAB = 50


def next_token(context):
    return sum((i + 1) * (token + 1) for i, token in enumerate(context)) % VOCAB


def solo_output(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class ChecksumExecutor:
    """Keeps each token's whole history in its slot, as KV does, and reads it back by block table.

    A wrong hit, a stale block or a write to another request's block fails an assertion.
    """

    def __init__(self, block_size):
        self.block_size = block_size
        self.slots = {}
        self.plans = []

    def execute(self, plan):
        self.plans.append(plan)
        result = StepResult()
        contexts = [self._read(span) for span in plan.spans]
        for span, context in zip(plan.spans, contexts, strict=True):
            for token in span.tokens:
                context += (token,)
                self.slots[self._slot(span, len(context) - 1)] = context
            if span.sampling:
                result.tokens[span.request_id] = [next_token(context)]
            if span.scoring:
                first = span.start + span.scoring.first
                assert span.scoring.first >= 0
                result.prompt_logprobs[span.request_id] = [
                    {token: Logprob(float(first + i), 1)}
                    for i, token in enumerate(span.scoring.targets)
                ]
        return result

    def _slot(self, span, position):
        return span.blocks[position // self.block_size], position % self.block_size

    def _read(self, span):
        context = ()
        for position in range(span.start):
            stored = self.slots[self._slot(span, position)]
            assert stored[:-1] == context
            context = stored
        return context


def fake_engine(
    blocks=64, block_size=4, seqs=8, budget=16, caching=True, max_len=1000, executor=None, **extra
):
    scheduler = Scheduler(KVManager(blocks, block_size, caching), seqs, budget)
    limits = ModelLimits(VOCAB, max_len, extra.pop("eos", frozenset()))
    return Engine(scheduler, executor or ChecksumExecutor(block_size), limits, **extra)
