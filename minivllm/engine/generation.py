"""Builds a prompt's `RequestOutput` from its events: text, stop strings and log-probabilities."""

from collections.abc import Iterable

from minivllm.core.request import Event, Request
from minivllm.engine.logprobs import LogprobsDecoder
from minivllm.engine.prompt_state import PromptState
from minivllm.errors import InputError
from minivllm.outputs import CompletionOutput, Logprob, RequestOutput, StreamChunk
from minivllm.text.detokenizer import Detokenizer
from minivllm.text.stop_strings import StopStrings
from minivllm.text.tokenizer import Tokenizer


class Generation(PromptState):
    """The `n` samples of one prompt. `index` is the prompt's place among its caller's."""

    def __init__(
        self, index: int, root: Request, prompt: str | None, tokenizer: Tokenizer | None
    ) -> None:
        self.root = root
        self._index = index
        self._tokenizer = tokenizer if root.params.detokenize else None
        if root.params.stop and not self._tokenizer:
            raise InputError(
                "Stop strings need a tokenizer and detokenize=True. Use stop_token_ids."
            )
        self._samples = {
            request.id: _Sample(number, request, self._tokenizer)
            for number, request in enumerate((root, *root.forks))
        }
        completions = [sample.completion for sample in self._samples.values()]
        self.output = RequestOutput(str(root.id), prompt, root.tokens.copy(), completions)
        self._prompt_decoder = None
        if root.params.prompt_logprobs is not None:
            self.output.prompt_logprobs = [None]  # Nothing predicts the first token.
            if self._tokenizer:
                self._prompt_decoder = LogprobsDecoder(self._tokenizer, [], skip_special=False)
                self._prompt_decoder.decode({root.tokens[0]: Logprob(0.0, 1)})

    def update(self, event: Event) -> StreamChunk | None:
        if (scored := self.output.prompt_logprobs) is not None:
            for logprobs in event.prompt_logprobs:
                scored.append(logprobs)
                if self._prompt_decoder:
                    is_last = len(scored) == len(self.output.prompt_token_ids)
                    self._prompt_decoder.decode(logprobs, is_last)
        self.output.num_cached_tokens = self.root.num_cached_tokens
        if not event.tokens:
            return None

        sample = self._samples[event.request.id]
        text, tokens = sample.append(event)
        reason = sample.completion.finish_reason
        if reason:
            self.finished = all(completion.finished() for completion in self.output.outputs)
            self.output.finished = self.finished
        return StreamChunk(self._index, text, tokens, reason, self.output, sample.completion.index)

    def sequences(self) -> Iterable[Request]:
        return [sample.request for sample in self._samples.values()]

    def output_lengths(self) -> Iterable[int]:
        return [len(completion.token_ids) for completion in self.output.outputs]


class _Sample:
    def __init__(self, number: int, request: Request, tokenizer: Tokenizer | None) -> None:
        params = request.params
        self.request = request
        self.completion = CompletionOutput(number)
        if params.logprobs is not None:
            self.completion.logprobs = []
            self.completion.cumulative_logprob = 0.0
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._detokenizer = None
        if tokenizer:
            decode = tokenizer.decoder(params.skip_special_tokens)
            self._detokenizer = Detokenizer(decode, request.tokens)
        self._logprobs_decoder = None
        if tokenizer and params.logprobs is not None:
            skip_special = params.skip_special_tokens
            self._logprobs_decoder = LogprobsDecoder(tokenizer, request.tokens, skip_special)

    def append(self, event: Event) -> tuple[str, list[int]]:
        """Returns the new text and tokens. Any tokens after a stop string are dropped."""
        completion = self.completion
        num_earlier_tokens = len(completion.token_ids)
        text = ""
        for index, token in enumerate(event.tokens):
            completion.token_ids.append(token)
            if completion.logprobs is not None and completion.cumulative_logprob is not None:
                completion.logprobs.append(event.logprobs[index])
                completion.cumulative_logprob += event.logprobs[index][token].logprob
            if self._logprobs_decoder:
                is_last = bool(event.finish_reason) and index == len(event.tokens) - 1
                self._logprobs_decoder.decode(event.logprobs[index], is_last)
            text += self._detokenize(token)
            if self._stops.matched:
                break
        if event.finish_reason and self._detokenizer and not self._stops.matched:
            text += self._check_stops(self._detokenizer.flush()) + self._stops.flush()
        completion.text += text

        if self._stops.matched:
            completion.finish_reason = "stop"
            completion.stop_reason = self._stops.matched
        elif event.finish_reason:
            completion.finish_reason = event.finish_reason
            if event.tokens[-1] in (self.request.params.stop_token_ids or ()):
                completion.stop_reason = event.tokens[-1]
        return text, completion.token_ids[num_earlier_tokens:]

    def _detokenize(self, token: int) -> str:
        shows_stop = self.request.params.include_stop_str_in_output
        if not self._detokenizer or (token in self.request.stop_ids and not shows_stop):
            return ""
        return self._check_stops(self._detokenizer.add(token))

    def _check_stops(self, text: str) -> str:
        may_stop = len(self.completion.token_ids) > self.request.params.min_tokens
        return self._stops.add(text, may_stop)
