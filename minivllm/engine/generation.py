"""Builds one request's output from its events."""

from __future__ import annotations

from minivllm.core.request import Request
from minivllm.core.step import Event
from minivllm.errors import InputError
from minivllm.outputs import CompletionOutput, Logprobs, RequestOutput, StreamChunk
from minivllm.text.detokenizer import Detokenizer
from minivllm.text.stop_strings import StopStrings
from minivllm.text.tokenizer import Tokenizer


def output_builders(
    index: int, request: Request, prompt: str | None, tokenizer: Tokenizer | None
) -> list[OutputBuilder]:
    """One for the request and one for each of its forks. They fill the same output."""
    output = RequestOutput(str(request.id), prompt, request.tokens[:], [])
    if request.params.prompt_logprobs is not None:
        output.prompt_logprobs = [None]
    return [OutputBuilder(index, one, output, tokenizer) for one in (request, *request.forks)]


class OutputBuilder:
    def __init__(
        self, index: int, request: Request, output: RequestOutput, tokenizer: Tokenizer | None
    ) -> None:
        params = request.params
        self.request = request
        self._index = index
        self._tokenizer = tokenizer if params.detokenize else None
        if params.stop and not self._tokenizer:
            raise InputError(
                "Stop strings need a tokenizer and detokenize=True. Use stop_token_ids."
            )
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._detokenizer = None
        if self._tokenizer:
            decode = self._tokenizer.decoder(params.skip_special_tokens)
            self._detokenizer = Detokenizer(decode, request.tokens)

        self._completion = CompletionOutput(len(output.outputs))
        self.output = output
        output.outputs.append(self._completion)
        if params.logprobs is not None:
            self._completion.logprobs, self._completion.cumulative_logprob = [], 0.0

    def add(self, event: Event) -> StreamChunk:
        """A stop string finishes the output here; the caller must then end the request."""
        completion = self._completion
        if self.output.prompt_logprobs is not None:
            self.output.prompt_logprobs += map(self._with_text, event.prompt_logprobs)
        text, before = "", len(completion.token_ids)
        for index, token in enumerate(event.tokens):
            completion.token_ids.append(token)
            if completion.logprobs is not None and completion.cumulative_logprob is not None:
                completion.logprobs.append(self._with_text(event.logprobs[index]))
                completion.cumulative_logprob += event.logprobs[index][token].logprob
            text += self._text_of(token)
            if self._stops.matched:
                break

        if event.finish_reason and self._detokenizer and not self._stops.matched:
            text += self._match(self._detokenizer.flush()) + self._stops.flush()

        if self._stops.matched:
            completion.finish_reason, completion.stop_reason = "stop", self._stops.matched
        elif event.finish_reason:
            completion.finish_reason = event.finish_reason
            if event.tokens and event.tokens[-1] in (self.request.params.stop_token_ids or ()):
                completion.stop_reason = event.tokens[-1]
        completion.text += text
        if completion.finished():
            self.output.finished = all(one.finished() for one in self.output.outputs)
        if completion.index == 0:
            self.output.num_cached_tokens = self.request.num_cached
        tokens = completion.token_ids[before:]
        return StreamChunk(
            self._index, text, tokens, completion.finish_reason, self.output, completion.index
        )

    def _text_of(self, token: int) -> str:
        params = self.request.params
        hidden = token in self.request.stop_ids and not params.include_stop_str_in_output
        if hidden or not self._detokenizer:
            return ""
        return self._match(self._detokenizer.add(token))

    def _match(self, piece: str) -> str:
        return self._stops.add(
            piece, armed=len(self._completion.token_ids) > self.request.params.min_tokens
        )

    def _with_text(self, logprobs: Logprobs) -> Logprobs:
        if self._tokenizer:
            for token, entry in logprobs.items():
                entry.decoded_token = self._tokenizer.decode([token])
        return logprobs
