"""Shapes outputs as each route's replies, whole or as a stream."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

from minivllm.outputs import Logprob, Logprobs, RequestOutput, StreamChunk
from minivllm.server.request_body import Json
from minivllm.server.service import RequestHandle, Service
from minivllm.text.reply_parser import CallDelta, ReplyParser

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
            "model": service.name_in_reply(request.model),
        }
        self._tokens_sent: Counter[int] = Counter()  # By choice.

    @property
    def model(self) -> str:
        return str(self._header["model"])

    def whole(self) -> Json:
        choices = []
        for index, output in enumerate(self._handle.outputs):
            for sample in output.outputs:
                content = sample.text, sample.token_ids, sample.finish_reason
                choices.append(self._choice(StreamChunk(index, *content, output, sample.index)))
        return self._header | {"choices": choices, "usage": self.usage()}

    async def events(self) -> AsyncGenerator[list[Json], None]:
        options = self._request.stream_options
        async for chunks in self._handle.chunks():
            events = []
            for chunk in chunks:
                events.append(self._header | {"choices": [self._choice(chunk)]})
                if options.get("include_usage") and options.get("continuous_usage_stats"):
                    events[-1]["usage"] = self.usage()
            yield events
        if options.get("include_usage"):
            yield [self._header | {"choices": [], "usage": self.usage()}]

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
        if self._request.return_token_ids:
            content |= self._token_ids(chunk, is_first=not start)
        self._tokens_sent[choice] = end
        stop_reason = completion.stop_reason if chunk.finish_reason else None
        ending = {"finish_reason": chunk.finish_reason, "stop_reason": stop_reason}
        return {"index": choice} | content | ending

    def _token_ids(self, chunk: StreamChunk, is_first: bool) -> Json:
        prompt = {"prompt_token_ids": chunk.output.prompt_token_ids} if is_first else {}
        return prompt | {"token_ids": chunk.token_ids}

    def usage(self) -> Json:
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
        echoes = self._request.echo and not self._tokens_sent[choice]
        prompt = (output.prompt or self._decode(output.prompt_token_ids)) if echoes else ""
        if logprobs is None:
            return {"text": prompt + chunk.text, "logprobs": None}
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoes:
            self._add_prompt(columns, output, prompt)
            self._text_offsets[choice] = len(prompt)
        for entry in logprobs:
            token = next(iter(entry))
            text = _text(token, entry[token])
            _add_row(columns, text, entry, self._text_offsets[choice])
            if not self._is_left_out(token):
                self._text_offsets[choice] += len(text)
        return {"text": prompt + chunk.text, "logprobs": columns}

    def _add_prompt(self, columns: Json, output: RequestOutput, prompt: str) -> None:
        """A tokenizer may add a BOS and a first space, which the prompt's text does not have."""
        offset = 0
        for token, entry in zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=True):
            # Nothing predicts the first token, so it has no entry.
            text = _text(token, entry[token]) if entry else self._decode([token]).rstrip("\ufffd")
            if not prompt.startswith(text, offset):
                text = text.removeprefix(" ")
            _add_row(columns, text, entry, offset)
            if prompt.startswith(text, offset) or not self._is_special(token):
                offset = min(offset + len(text), len(prompt))

    def _is_left_out(self, token: int) -> bool:
        return self._is_special(token) and self._request.model_extra.get(
            "skip_special_tokens", True
        )

    def _is_special(self, token: int) -> bool:
        tokenizer = self._service.engine.tokenizer
        return tokenizer is not None and token in tokenizer.special_ids

    def _decode(self, tokens: list[int]) -> str:
        tokenizer = self._service.engine.tokenizer
        return tokenizer.decode(tokens) if tokenizer else ""


class ChatResponse(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: Any, handle: RequestHandle) -> None:
        super().__init__(service, request, handle)
        reply = request.reply_format
        self._parsers = [ReplyParser(reply) for _ in range(request.n)] if reply else []

    def _choice(self, chunk: StreamChunk) -> Json:
        choice = super()._choice(chunk)
        if self._parsers and chunk.finish_reason == "stop":
            parser = self._parsers[chunk.sample]
            if parser.num_calls and not parser.is_in_call:
                choice["finish_reason"] = "tool_calls"
        return choice

    def _content(self, chunk: StreamChunk, choice: int, logprobs: list[Logprobs] | None) -> Json:
        # The role goes with the first token. Sent earlier, benchmarks would take it for one.
        role = {} if self._tokens_sent[choice] else {"role": "assistant"}
        return {
            "delta" if self._request.stream else "message": role | self._message(chunk),
            "logprobs": {"content": list(map(self._entry, logprobs))} if logprobs else None,
        }

    def _message(self, chunk: StreamChunk) -> Json:
        if not self._parsers:
            return {"content": chunk.text}
        parser = self._parsers[chunk.sample]
        is_last = bool(chunk.finish_reason)
        delta = parser.feed(chunk.text, is_last)
        # As in OpenAI's replies, content is null if there are only calls.
        may_be_null = parser.num_calls if is_last else self._request.tools
        message: Json = {"content": delta.content or (None if may_be_null else "")}
        if delta.reasoning and self._request.include_reasoning:
            # vLLM has the first name now. DeepSeek and many clients have the second.
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if delta.calls:
            message["tool_calls"] = list(map(self._call, delta.calls))
        return message

    def _call(self, call: CallDelta) -> Json:
        index = {"index": call.index} if self._request.stream else {}
        if call.name is None:
            return index | {"function": {"arguments": call.arguments}}
        # Mistral's templates take only ids of nine letters and digits.
        is_mistral = self._service.chat_format.tools.syntax == "mistral"
        call_id = secrets.token_hex(5)[:9] if is_mistral else f"call_{secrets.token_hex(12)}"
        function = {"name": call.name, "arguments": call.arguments}
        return index | {"id": call_id, "type": "function", "function": function}

    def _token_ids(self, chunk: StreamChunk, is_first: bool) -> Json:
        """As in vLLM, a chat's prompt ids are beside its choices."""
        return {"token_ids": chunk.token_ids}

    def whole(self) -> Json:
        return super().whole() | self._prompt_ids()

    async def events(self) -> AsyncGenerator[list[Json], None]:
        is_first = True
        async for events in super().events():
            if events and is_first:
                events[0] |= self._prompt_ids()
                is_first = False
            yield events

    def _prompt_ids(self) -> Json:
        ids = self._handle.outputs[0].prompt_token_ids
        return {"prompt_token_ids": ids} if self._request.return_token_ids else {}

    def _entry(self, entry: Logprobs) -> Json:
        token = next(iter(entry))
        top = [self._token(*item) for item in _likeliest_first(entry)[: self._request.top_logprobs]]
        return self._token(token, entry[token]) | {"top_logprobs": top}

    def _token(self, token: int, logprob: Logprob) -> Json:
        text = _text(token, logprob)
        tokenizer = self._service.engine.tokenizer
        content = tokenizer.token_bytes(token) if tokenizer else text.encode()
        if content == b" " + text.encode():  # A decoder drops the space at the start of a text.
            content = content[1:]
        return {"token": text, "logprob": _finite(logprob), "bytes": list(content)}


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
        keys = ("text", "token_ids") if self._request.return_token_ids else ("text",)
        by_key = {key: [choice[key] for choice in whole["choices"]] for key in keys}
        return by_key | {"usage": whole["usage"]}

    async def events(self) -> AsyncGenerator[list[Json], None]:
        async for events in super().events():
            yield [
                event["choices"][0] if event["choices"] else {"usage": event["usage"]}
                for event in events
            ]


def _likeliest_first(entry: Logprobs) -> list[tuple[int, Logprob]]:
    return sorted(entry.items(), key=lambda item: -item[1].logprob)


def _add_row(columns: Json, text: str, entry: Logprobs | None, offset: int) -> None:
    """Adds one token to the `logprobs` of a completion."""
    logprob = top_logprobs = None
    if entry:
        actual = next(iter(entry))
        logprob = _finite(entry[actual])
        top_logprobs = dict[str, float]()
        for token, candidate in _likeliest_first(entry):
            # Where two tokens have the same text, the likelier one's value stays.
            key = text if token == actual else _text(token, candidate)
            top_logprobs.setdefault(key, _finite(candidate))
    columns["tokens"].append(text)
    columns["token_logprobs"].append(logprob)
    columns["top_logprobs"].append(top_logprobs)
    columns["text_offset"].append(offset)


def _text(token: int, logprob: Logprob) -> str:
    return f"token_id:{token}" if logprob.decoded_token is None else logprob.decoded_token


def _finite(logprob: Logprob) -> float:
    return logprob.logprob if math.isfinite(logprob.logprob) else MINUS_INFINITY
