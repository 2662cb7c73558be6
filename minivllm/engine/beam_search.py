"""Beam search, by the rules of transformers' `generate`.

A beam is a request for one token and the likeliest alternatives to it. It retains its blocks when
it finishes, and the beams that continue it are forked from it.
"""

from collections.abc import Iterable
from typing import NamedTuple

from minivllm.core.engine import EngineCore
from minivllm.core.request import Event, Request
from minivllm.core.request_factory import EncodeImages, RequestFactory
from minivllm.engine.prompt_state import PromptState
from minivllm.engine.prompts import EncodedPrompt
from minivllm.outputs import BeamSearchOutput, BeamSearchSequence, FinishReason, Logprobs
from minivllm.sampling_params import BeamSearchParams, SamplingParams
from minivllm.text.tokenizer import Tokenizer


class _Candidate(NamedTuple):
    logprob: float  # The sum over its output.
    parent: Request
    token: int  # It replaces the token that the parent sampled.

    @property
    def tokens(self) -> list[int]:
        return [*self.parent.tokens[:-1], self.token]


class BeamSearch(PromptState):
    def __init__(
        self,
        core: EngineCore,
        factory: RequestFactory,
        prompt: EncodedPrompt,
        params: BeamSearchParams,
        adapter: bytes | None = None,
    ) -> None:
        self._core = core
        self._factory = factory
        self._params = params
        self._adapter = adapter
        self._eos_ids = frozenset() if params.ignore_eos else factory.eos_ids
        self._sampling = SamplingParams(
            temperature=0,
            max_tokens=1,
            logprobs=min(params.beam_width + len(self._eos_ids), factory.vocab_size),
            priority=params.priority,
            client=params.client,
        )
        self.root = self._new_beam(prompt.tokens, prompt.encode_images)
        self._max_len = min(factory.max_len, self.root.num_prompt + params.max_tokens)
        self.root.expected_output = params.beam_width * (self._max_len - self.root.num_prompt)
        self._beams = {self.root: 0.0}  # The log-probability of each live beam.
        self._next_logprobs: dict[Request, Logprobs] = {}
        self._best: list[BeamSearchSequence] = []

    def update(self, event: Event) -> None:
        """Once every beam has its token, the best continuations replace them all."""
        self._next_logprobs[event.request] = event.logprobs[0]
        if len(self._next_logprobs) < len(self._beams):
            return
        survivors = self._select()
        parents = self._beams
        self._beams = {}
        self._next_logprobs = {}
        for candidate in survivors:
            child = self._new_beam(candidate.tokens, lambda: self.root.images)
            child.root_id = self.root.id
            self._beams[child] = candidate.logprob
            self._core.fork(candidate.parent, child)
        for parent in parents:
            self._core.abort(parent)
        self.finished = not survivors

    def sequences(self) -> Iterable[Request]:
        return self._beams

    def output_lengths(self) -> Iterable[int]:
        return [len(sequence.output_tokens) for sequence in self._best]

    def output(self, tokenizer: Tokenizer | None) -> BeamSearchOutput:
        if tokenizer:
            prompt_ids = self.root.tokens[: self.root.num_prompt]
            prompt = tokenizer.decode(prompt_ids, skip_special_tokens=True)
            for sequence in self._best:
                shown = (
                    sequence.tokens[:-1] if sequence.finish_reason == "stop" else sequence.tokens
                )
                sequence.text = tokenizer.decode(shown, skip_special_tokens=True)
                sequence.output_text = sequence.text[len(prompt) :]
        return BeamSearchOutput(self._best)

    def _new_beam(self, tokens: Iterable[int], encode_images: EncodeImages) -> Request:
        request = self._factory.create(tokens, self._sampling, encode_images, self._adapter)
        request.retain_blocks = True
        return request

    def _select(self) -> list[_Candidate]:
        """Keeps the best candidates that end here, and returns those that go on."""
        width = self._params.beam_width
        candidates = [
            _Candidate(logprob + entry.logprob, beam, token)
            for beam, logprob in self._beams.items()
            for token, entry in self._next_logprobs[beam].items()
        ]
        candidates.sort(key=lambda candidate: -candidate.logprob)
        length = len(candidates[0].parent.tokens)
        length_norm = (length - self.root.num_prompt) ** self._params.length_penalty
        at_limit = length >= self._max_len
        for candidate in candidates[:width]:
            if at_limit or candidate.token in self._eos_ids:
                self._best.append(self._sequence(candidate, candidate.logprob / length_norm))
        self._best = sorted(self._best, key=lambda sequence: -sequence.score)[:width]

        survivors = [c for c in candidates if c.token not in self._eos_ids][:width]
        if at_limit or not survivors:
            return []
        best_live_score = survivors[0].logprob / length_norm
        can_improve = len(self._best) < width or best_live_score > self._best[-1].score
        return survivors if can_improve else []

    def _sequence(self, candidate: _Candidate, score: float) -> BeamSearchSequence:
        reason: FinishReason = "stop" if candidate.token in self._eos_ids else "length"
        tokens = candidate.tokens
        output_tokens = tokens[self.root.num_prompt :]
        return BeamSearchSequence(
            tokens, None, candidate.logprob, score, reason, output_tokens, None
        )
