"""Executors with no model, behind the real scheduler."""

from minivllm import SamplingParams
from minivllm.core.engine import EngineCore, ModelLimits
from minivllm.core.kv.eviction import EVICTIONS
from minivllm.core.kv.manager import KVManager
from minivllm.core.policies import POLICIES
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepResult
from minivllm.outputs import Logprob

VOCAB = 50


def next_token(context, sampling=None, fork=0):
    """A request with a seed of its own gets other tokens in each of its forks."""
    if sampling and sampling.params.seed is not None:
        fork = sampling.seed - sampling.params.seed
    return (fork + sum((i + 1) * (token + 1) for i, token in enumerate(context))) % VOCAB


def solo_output(prompt, count, fork=0):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, fork=fork))
    return tokens[len(prompt) :]


class ChecksumExecutor:
    """Keeps each token's whole history in its slot, as KV does, and reads it back by block table.

    A wrong hit, a stale block or a write to another request's block fails an assertion.
    """

    def __init__(self, block_size, window=None):
        self.window = window
        self.block_size = block_size
        self.slots = {}
        self.swap = {}
        self.plans = []

    def execute(self, plan):
        self.plans.append(plan)
        self._transfer(*plan.transfers)
        result = StepResult()
        contexts = [self._read(span) for span in plan.spans]
        for span, context in zip(plan.spans, contexts, strict=True):
            for token in span.tokens:
                context += (token,)
                self.slots[self._slot(span, len(context) - 1)] = context
            if span.sampling:
                tokens = result.tokens[span.request_id] = []
                for length in range(span.end - span.draft, span.end + 1):
                    tokens.append(next_token(context[:length], span.sampling))
                    if context[length : length + 1] != (tokens[-1],):
                        break
            if span.scoring:
                first = span.start + span.scoring.first
                assert span.scoring.first >= 0
                result.prompt_logprobs[span.request_id] = [
                    {token: Logprob(float(first + i), 1)}
                    for i, token in enumerate(span.scoring.targets)
                ]
        return result

    def _transfer(self, stores, copies, loads):
        def read(block):
            return [self.slots.get((block, offset)) for offset in range(self.block_size)]

        self.swap |= {slot: read(block) for slot, block in stores}
        writes = [(target, read(source)) for source, target in copies]
        for block, content in writes + [(block, self.swap[slot]) for slot, block in loads]:
            self.slots |= {(block, offset): value for offset, value in enumerate(content)}

    def _slot(self, span, position):
        return span.blocks[position // self.block_size], position % self.block_size

    def _read(self, span):
        context, first = (), max(0, span.start - (self.window or span.start + 1) + 1)
        for position in range(first, span.start):
            stored = self.slots[self._slot(span, position)]
            assert len(stored) == position + 1 and (stored[:-1] == context or position == first)
            context = stored
        return context


def fake_engine(
    blocks=64, block_size=4, seqs=8, budget=16, caching=True, max_len=1000, executor=None, **extra
):
    kv = KVManager(
        blocks, block_size, caching, EVICTIONS[extra.pop("eviction", "lru")], extra.pop("swap", 0)
    )
    kv.window, kv.longest_span = extra.pop("window", None), budget
    policy = POLICIES[extra.pop("policy", "fcfs")], extra.pop("patience", 30)
    scheduler = Scheduler(kv, seqs, budget, *policy)
    limits = ModelLimits(VOCAB, max_len, extra.pop("eos", frozenset()))
    return EngineCore(
        scheduler, executor or ChecksumExecutor(block_size, kv.window), limits, **extra
    )


def submit(engine, prompt, max_tokens=4, **params):
    request = engine.prepare(prompt, SamplingParams(max_tokens=max_tokens, **params))
    engine.add(request)
    return request


def drain(engine, most_steps=2000):
    events = []
    for _ in range(most_steps):
        if engine.idle:
            break
        events += engine.step()
    assert engine.idle
    pool = engine.scheduler.kv.pool
    pool.audit()
    assert pool.num_free == pool.num_blocks
    return events


def output(request):
    return request.tokens[request.num_prompt :]
