"""Beam search, by the rules of transformers' `generate`, over forks of one request.

A beam is a request for one token and its likeliest rivals. It parks when it ends, and the beams
that continue it share its blocks.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from minivllm.core.engine import EngineCore
from minivllm.core.request import Request
from minivllm.core.step import Event, ImageFeature
from minivllm.outputs import FinishReason, Logprobs
from minivllm.sampling_params import BeamSearchParams, SamplingParams


class Hypothesis(NamedTuple):
    score: float  # The sum of log-probabilities, over a power of the output's length.
    logprob: float
    tokens: list[int]  # With the prompt.
    finish_reason: FinishReason


class _Candidate(NamedTuple):
    logprob: float
    parent: Request
    token: int


class BeamSearch:
    def __init__(
        self,
        engine: EngineCore,
        prompt: Iterable[int],
        params: BeamSearchParams,
        pictures: Callable[[], tuple[ImageFeature, ...]] = tuple,
    ) -> None:
        self._engine, self._params, self._width = engine, params, params.beam_width
        self._eos_ids = frozenset() if params.ignore_eos else engine.limits.eos_ids
        rivals = min(self._width + len(self._eos_ids), engine.limits.vocab_size)
        self._sampling = SamplingParams(
            temperature=0,
            max_tokens=1,
            logprobs=rivals,
            priority=params.priority,
            client=params.client,
        )
        self.first = self._beam(prompt, pictures)
        self.num_prompt = self.first.num_prompt
        self._max_len = min(engine.max_len, self.num_prompt + params.max_tokens)
        self.first.expected_output = self._width * (self._max_len - self.num_prompt)
        self._beams = {self.first.id: (self.first, 0.0)}
        self._answers: dict[int, Logprobs] = {}
        self.best: list[Hypothesis] = []

    def advance(
        self, event: Event, watch: Callable[[Request], None], drop: Callable[[Request], None]
    ) -> bool:
        """Takes a beam's event. True when the search is over.

        `watch` gets each new beam, and `drop` each spent one, to abort.
        """
        self._answers[event.request_id] = event.logprobs[0]
        if len(self._answers) < len(self._beams):
            return False
        parents, survivors = self._beams, self._choose()
        self._beams, self._answers = {}, {}
        for logprob, parent, token in survivors:
            child = self._beam([*parent.tokens[:-1], token], lambda: self.first.pictures)
            self._beams[child.id] = child, logprob
            watch(child)
            self._engine.fork(parent, child)
        for parent, _ in parents.values():
            drop(parent)
        return not survivors

    def _beam(
        self, tokens: Iterable[int], pictures: Callable[[], tuple[ImageFeature, ...]]
    ) -> Request:
        request = self._engine.prepare(tokens, self._sampling, pictures)
        request.parks = True
        return request

    def _choose(self) -> list[_Candidate]:
        """Notes the candidates that end here, and returns those that go on."""
        candidates = [
            _Candidate(logprob + entry.logprob, beam, token)
            for beam, logprob in self._beams.values()
            for token, entry in self._answers[beam.id].items()
        ]
        candidates.sort(key=lambda one: -one.logprob)
        length = len(candidates[0].parent.tokens)
        scale = (length - self.num_prompt) ** self._params.length_penalty
        last = length >= self._max_len
        for logprob, parent, token in candidates[: self._width]:
            if last or token in self._eos_ids:
                reason: FinishReason = "stop" if token in self._eos_ids else "length"
                tokens = [*parent.tokens[:-1], token]
                self.best.append(Hypothesis(logprob / scale, logprob, tokens, reason))
        self.best = sorted(self.best, key=lambda one: -one.score)[: self._width]

        survivors = [one for one in candidates if one.token not in self._eos_ids][: self._width]
        if last or not survivors:
            return []
        beaten = (
            len(self.best) == self._width and survivors[0].logprob / scale <= self.best[-1].score
        )
        return [] if beaten else survivors
