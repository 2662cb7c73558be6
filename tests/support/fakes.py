"""Executors with no model, behind the real scheduler."""

from minivllm import SamplingParams
from minivllm.core.engine import EngineCore
from minivllm.core.executor import Executor
from minivllm.core.kv.eviction import EVICTION_CLASSES
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.policies import POLICIES
from minivllm.core.request_factory import RequestFactory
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


class ChecksumExecutor(Executor):
    """Keeps each token's whole history in its slot, as KV does, and reads it back by block table.

    A wrong hit, a stale block, or a write to another request's or group's block fails an assertion.
    """

    def __init__(self, block_size, windows=(None,)):
        self.windows = windows
        self.block_size = block_size
        self.slots = {}
        self.swap = {}
        self.plans = []

    def submit(self, plan):
        """Runs the plan at once, as a pipeline's first stage would."""
        result = self.run(plan)
        return lambda: result

    def run(self, plan):
        self.plans.append(plan)
        self._transfer(*plan.transfers)
        result = StepResult()
        contexts = [self._read(span) for span in plan.spans]
        for span, context in zip(plan.spans, contexts, strict=True):
            for token in span.tokens:
                context += (token,)
                for group in range(len(self.windows)):
                    self.slots[self._slot(span, group, len(context) - 1)] = group, context
                if span.states:
                    self._save_state(span, context)
            if span.sampling:
                tokens = result.tokens[span.request_id] = []
                for length in range(span.end - span.num_draft_tokens, span.end + 1):
                    tokens.append(next_token(context[:length], span.sampling))
                    if context[length : length + 1] != (tokens[-1],):
                        break
            if span.prompt_logprobs:
                first = span.start + span.prompt_logprobs.first_row
                assert span.prompt_logprobs.first_row >= 0
                result.prompt_logprobs[span.request_id] = [
                    {token: Logprob(float(first + i), 1)}
                    for i, token in enumerate(span.prompt_logprobs.targets)
                ]
        return result

    def _save_state(self, span, context):
        """A state is the history too, in each of its blocks."""
        tables = {span.end: span.states.working, **dict(span.states.saves)}
        for page, block in enumerate(tables.get(len(context), ())):
            self.slots[block, 0] = "state", page, context

    def _transfer(self, swap_out, copies, swap_in):
        def read(block):
            return [self.slots.get((block, offset)) for offset in range(self.block_size)]

        self.swap |= {slot: read(block) for slot, block in swap_out}
        writes = [(target, read(source)) for source, target in copies]
        for block, content in writes + [(block, self.swap[slot]) for slot, block in swap_in]:
            self.slots |= {(block, offset): value for offset, value in enumerate(content)}

    def _slot(self, span, group, position):
        block = span.block_tables[group][position // self.block_size]
        assert block >= 0
        return block, position % self.block_size

    def _read(self, span):
        [context] = {self._read_group(span, group) for group in range(len(self.windows))}
        for page, block in enumerate(span.states.source if span.states and span.start else ()):
            assert self.slots[block, 0] == ("state", page, context)
        assert not span.states or len(span.states.source) == len(span.states.working) > 0
        return context

    def _read_group(self, span, group):
        window = self.windows[group]
        context, first = (), max(0, span.start - window + 1) if window else 0
        for position in range(first, span.start):
            owner, stored = self.slots[self._slot(span, group, position)]
            assert owner == group and len(stored) == position + 1
            assert stored[:-1] == context or position == first
            context = stored
        return context


def fake_engine(
    blocks=64,
    block_size=4,
    seqs=8,
    budget=16,
    caching=True,
    *,
    max_len=1000,
    executor=None,
    eviction="lru",
    swap=0,
    windows=(None,),
    policy="fcfs",
    ageing_seconds=30,
    eos=frozenset(),
    state_blocks=0,
    state_interval=16,
    **options,
):
    """An EngineCore, with the `factory` that makes its requests."""
    eviction_class = EVICTION_CLASSES[eviction]
    states = {"blocks_per_state": state_blocks, "state_interval": state_interval}
    kv = KVCacheManager(
        blocks, block_size, caching, eviction_class, swap, windows, budget, **states
    )
    scheduler = Scheduler(kv, seqs, budget, POLICIES[policy], ageing_seconds)
    engine = EngineCore(scheduler, executor or ChecksumExecutor(block_size, windows), **options)
    engine.factory = RequestFactory(kv, VOCAB, max_len, eos)
    return engine


def submit(engine, prompt, max_tokens=4, **params):
    request = engine.factory.create(prompt, SamplingParams(max_tokens=max_tokens, **params))
    engine.add(request)
    return request


def held_blocks(request):
    return [block for blocks in request.blocks for block in blocks.held]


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
