"""The step loop, and the checks that a request passes before it joins."""

import itertools
import numbers
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from minivllm.core.kv.connector import SharedTier
from minivllm.core.observer import Observer
from minivllm.core.request import Request
from minivllm.core.scheduler import Scheduler
from minivllm.core.speculation import Speculation
from minivllm.core.step import Event, Executor, ImageFeature, Pipeline, StepPlan, StepResult
from minivllm.errors import InputError
from minivllm.sampling_params import SamplingParams


@dataclass(frozen=True)
class ModelLimits:
    vocab_size: int
    max_len: int
    eos_ids: frozenset[int] = frozenset()


class EngineCore:
    """Works on token ids. The executor and the clock are given, so both can be simulated."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        limits: ModelLimits,
        seed: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.limits = limits
        self.clock = clock
        self.observer = Observer()
        self.speculation: Speculation | None = None
        self.shared: SharedTier | None = None
        self.pipeline: Pipeline | None = None  # The executor, if it has several stages.
        self._flights: deque[tuple[StepPlan, Callable[[], StepResult]]] = deque()
        self._seeds = random.Random(seed)
        self._ids = itertools.count()

    @property
    def max_len(self) -> int:
        """The longest sequence that can be finished. Its last token needs no KV."""
        return min(self.limits.max_len, self.scheduler.kv.capacity + 1)

    @property
    def idle(self) -> bool:
        return not (self._has_work or (self.shared and self.shared.fetching))

    def prepare(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        pictures: Callable[[], tuple[ImageFeature, ...]] = tuple,
    ) -> Request:
        """A checked request, not yet queued. Raises InputError for one that could not run."""
        params = replace(params)  # Checks again, and shields us from the caller's later edits.
        tokens = self.known_tokens(prompt, "the prompt")
        self._check_length(len(tokens))
        self.known_tokens(params.logit_bias or (), "logit_bias")
        stop_ids = frozenset(self.known_tokens(params.stop_token_ids or (), "stop_token_ids"))
        if params.min_tokens and len(stop_ids | self.limits.eos_ids) >= self.limits.vocab_size:
            raise InputError("Every token is a stop token, so min_tokens cannot be met.")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > self.limits.vocab_size:
            raise InputError(f"Ask for at most {self.limits.vocab_size} log-probabilities a token.")
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        embedded = pictures()
        ids = [next(self._ids) for _ in range(params.n)]
        first, *forks = (
            Request(
                id=own_id,
                tokens=tokens[:] if index else tokens,
                num_prompt=len(tokens),
                max_len=min(self.max_len, len(tokens) + (params.max_tokens or self.max_len)),
                params=replace(params, prompt_logprobs=None) if index else params,
                seed=seed + index,
                stop_ids=stop_ids if params.ignore_eos else stop_ids | self.limits.eos_ids,
                root_id=ids[0],
                pictures=embedded,
            )
            for index, own_id in enumerate(ids)
        )
        first.forks = forks
        return first

    def add(self, request: Request) -> None:
        request.arrival = self.clock()
        if not (self.shared and self.shared.hold_back(request)):
            self.scheduler.add(request, request.arrival)
        for one in (request, *request.forks):
            self.observer.added(one)

    def fork(self, parent: Request, child: Request) -> None:
        """Add a request whose tokens, but for the last, begin those of a parked one."""
        child.arrival, child.rank = parent.arrival, parent.rank
        self.scheduler.fork(parent, child, self.clock())
        self.observer.added(child)

    def abort(self, request: Request) -> None:
        if self.shared:
            self.shared.fetching.pop(request.id, None)
        self.scheduler.finish(request, "abort")
        self.observer.aborted(request)

    def reset(self) -> None:
        """Drop every request and every cached prefix, whatever state they are in."""
        self.scheduler.reset()
        self._flights.clear()
        if self.shared:
            self.shared.fetching.clear()

    def close(self) -> None:
        self.reset()
        self.speculation = self.shared = self.pipeline = None
        del self.executor

    def step(self) -> list[Event]:
        """Keeps the executor's stages full, and commits the oldest plan."""
        if self.shared and self.shared.fetching:
            for request in self.shared.arrivals(may_wait=not self._has_work):
                self.scheduler.add(request, request.arrival)
        while len(self._flights) < self._depth and self._launch():
            pass
        if not self._flights:
            return []
        plan, outcome = self._flights.popleft()
        result = outcome()
        with self.observer.phase("schedule"):
            if self.speculation:
                self.speculation.learn(self.scheduler, plan, result)
            if self.shared:
                self._share(self.shared, plan, result)
            events = self.scheduler.commit(plan, result, self.clock())
        self.observer.stepped(plan, events)
        return events

    def _launch(self) -> bool:
        if self.speculation:
            with self.observer.phase("draft"):
                self.speculation.draft(self.scheduler)
        with self.observer.phase("schedule"):
            plan = self.scheduler.plan(self.clock(), self._depth)
        if not (plan.spans or any(plan.transfers)):
            return False
        outcome = (
            self.pipeline.submit(plan) if self.pipeline else partial(self.executor.execute, plan)
        )
        self._flights.append((plan, outcome))
        return True

    def _share(self, shared: SharedTier, plan: StepPlan, result: StepResult) -> None:
        for span in plan.spans:
            if span.request_id not in result.errors and (request := self.scheduler.owner(span)):
                shared.offer(request, span)

    @property
    def _depth(self) -> int:
        return self.pipeline.depth if self.pipeline else 1

    @property
    def _has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._flights)

    def known_tokens(self, ids: Iterable[int], where: str) -> list[int]:
        tokens = list(ids)
        for kind in set(map(type, tokens)) - {int}:
            if kind is bool or not issubclass(kind, numbers.Integral):
                raise InputError(f"Token ids are whole numbers, but {where} has a {kind.__name__}.")
            tokens = list(map(int, tokens))
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.limits.vocab_size:
                raise InputError(
                    f"Token id {token} in {where} is outside the vocabulary. "
                    f"Use ids from 0 to {self.limits.vocab_size - 1}."
                )
        return tokens

    def _check_length(self, length: int) -> None:
        kv = self.scheduler.kv
        if length == 0:
            raise InputError("The prompt is empty. Give it at least one token.")
        if length >= self.limits.max_len:
            raise InputError(
                f"The prompt has {length} tokens, and max_model_len is {self.limits.max_len} for "
                "prompt and output together. Shorten it, or raise that if the model allows."
            )
        if length > kv.capacity:
            raise InputError(
                f"The prompt needs {kv.blocks_for(length)} KV blocks and the pool has "
                f"{kv.pool.num_blocks}. Raise --kv-cache-memory or shorten the prompt."
            )
