"""Shapes outputs as each route's replies, whole or as a stream."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from minivllm.outputs import Logprob, Logprobs, StreamChunk
from minivllm.server.protocol import Json
from minivllm.server.service import RequestHandle, Service

MINUS_INFINITY = -9999.0  # JSON has no infinity. This is what OpenAI sends.


class ResponseBuilder(ABC):
    """A whole reply is built as a stream would be, with one chunk for each choice."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, request: Any, handle: RequestHandle) -> None:
        self._service = service
        self._request = request
        self._handle = handle
        self._header = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._tokens_sent: Counter[int] = Counter()  # By choice.

    def whole(self) -> Json:
        choices = []
        for index, output in enumerate(self._handle.outputs):
            for sample in output.outputs:
                content = sample.text, sample.token_ids, sample.finish_reason
                choices.append(self._choice(StreamChunk(index, *content, output, sample.index)))
        return self._header | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncGenerator[list[Json], None]:
        options = self._request.stream_options
        async for chunks in self._handle.chunks():
            events = []
            for chunk in chunks:
                events.append(self._header | {"choices": [self._choice(chunk)]})
                if options.get("include_usage") and options.get("continuous_usage_stats"):
                    events[-1]["usage"] = self._usage()
            yield events
        if options.get("include_usage"):
            yield [self._header | {"choices": [], "usage": self._usage()}]

    @abstractmethod
    def _content(self, chunk: StreamChunk, choice: int, logprobs: list[Logprobs] | None) -> Json:
        """The fields of a choice that differ from route to route."""

    def _choice(self, chunk: StreamChunk) -> Json:
        choice = chunk.index * self._request.n + chunk.sample
        completion = chunk.output.outputs[chunk.sample]
        start = self._tokens_sent[choice]
        end = start + len(chunk.token_ids)
        logprobs = None if completion.logprobs is None else completion.logprobs[start:end]
        content = self._content(chunk, choice, logprobs)
        self._tokens_sent[choice] = end
        stop_reason = completion.stop_reason if chunk.finish_reason else None
        ending = {"finish_reason": chunk.finish_reason, "stop_reason": stop_reason}
        return {"index": choice} | content | ending

    def _token_bytes(self, token: int, text: str) -> bytes:
        """A token that holds part of a character has no text of its own."""
        if "\ufffd" in text and self._service.grammars:
            return self._service.grammars.vocabulary().decode_bytes([token])
        return text.encode()

    def _usage(self) -> Json:
        outputs = self._handle.outputs
        prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        cached_tokens = sum(output.num_cached_tokens for output in outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._tokens_sent.total(),
            "total_tokens": prompt_tokens + self._tokens_sent.total(),
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class CompletionResponse(ResponseBuilder):
    def __init__(self, service: Service, request: Any, handle: RequestHandle) -> None:
        super().__init__(service, request, handle)
        self._text_offsets: Counter[int] = Counter()  # By choice.

    def _choice(self, chunk: StreamChunk) -> Json:
        if self._request.only_scores_prompt:
            chunk = StreamChunk(chunk.index, "", [], "length", chunk.output, chunk.sample)
        return super()._choice(chunk)

    def _content(self, chunk: StreamChunk, choice: int, logprobs: list[Logprobs] | None) -> Json:
        output = chunk.output
        text = chunk.text
        entries: list[Logprobs | None] = list(logprobs or ())
        if self._request.echo and not self._tokens_sent[choice]:
            text = (output.prompt or self._decode(output.prompt_token_ids)) + text
            entries[:0] = output.prompt_logprobs or ()
        if logprobs is None:
            return {"text": text, "logprobs": None}
        return {
            "text": text,
            "logprobs": self._logprobs(choice, entries, output.prompt_token_ids[0]),
        }

    def _logprobs(self, choice: int, entries: Sequence[Logprobs | None], first_token: int) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            token = next(iter(entry)) if entry else first_token  # Nothing predicts the first token.
            text = _text(token, entry[token]) if entry else self._decode([token])
            columns["tokens"].append(text)
            columns["token_logprobs"].append(_finite(entry[token]) if entry else None)
            columns["top_logprobs"].append(_by_text(entry) if entry else None)
            columns["text_offset"].append(self._text_offsets[choice])
            # In UTF-8, every byte that is not 10xxxxxx starts a character.
            token_bytes = self._token_bytes(token, text)
            self._text_offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in token_bytes)
        return columns

    def _decode(self, tokens: list[int]) -> str:
        tokenizer = self._service.engine.tokenizer
        return tokenizer.decode(tokens) if tokenizer else ""


class ChatResponse(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, chunk: StreamChunk, choice: int, logprobs: list[Logprobs] | None) -> Json:
        # The role goes with the first token. Sent earlier, benchmarks would take it for one.
        role = {} if self._tokens_sent[choice] else {"role": "assistant"}
        return {
            "delta" if self._request.stream else "message": role | {"content": chunk.text},
            "logprobs": {"content": list(map(self._entry, logprobs))} if logprobs else None,
        }

    def _entry(self, entry: Logprobs) -> Json:
        token = next(iter(entry))
        top = [self._token(*item) for item in _likeliest_first(entry)[: self._request.top_logprobs]]
        return self._token(token, entry[token]) | {"top_logprobs": top}

    def _token(self, token: int, logprob: Logprob) -> Json:
        text = _text(token, logprob)
        token_bytes = list(self._token_bytes(token, text))
        return {"token": text, "logprob": _finite(logprob), "bytes": token_bytes}


class GenerateResponse(ResponseBuilder):
    """/generate sends just the new text of each choice."""

    def _content(self, chunk: StreamChunk, choice: int, logprobs: list[Logprobs] | None) -> Json:
        return {"text": chunk.text}

    def _choice(self, chunk: StreamChunk) -> Json:
        choice = super()._choice(chunk)
        del choice["stop_reason"]
        return choice

    def whole(self) -> Json:
        whole = super().whole()
        return {"text": [choice["text"] for choice in whole["choices"]], "usage": whole["usage"]}

    async def events(self) -> AsyncGenerator[list[Json], None]:
        async for events in super().events():
            yield [
                event["choices"][0] if event["choices"] else {"usage": event["usage"]}
                for event in events
            ]


def _likeliest_first(entry: Logprobs) -> list[tuple[int, Logprob]]:
    return sorted(entry.items(), key=lambda item: -item[1].logprob)


def _by_text(entry: Logprobs) -> dict[str, float]:
    """Where two tokens have the same text, the likelier one's value stays."""
    values: dict[str, float] = {}
    for token, logprob in _likeliest_first(entry):
        values.setdefault(_text(token, logprob), _finite(logprob))
    return values


def _text(token: int, logprob: Logprob) -> str:
    return f"token_id:{token}" if logprob.decoded_token is None else logprob.decoded_token


def _finite(logprob: Logprob) -> float:
    return logprob.logprob if math.isfinite(logprob.logprob) else MINUS_INFINITY
