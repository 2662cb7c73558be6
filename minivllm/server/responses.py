"""Shapes outputs as each route's replies, whole or in chunks."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from typing import ClassVar, NamedTuple

from minivllm.outputs import FinishReason, Logprob, Logprobs, RequestOutput
from minivllm.server.protocol import GenerationRequest, Json
from minivllm.server.service import RequestHandle, Service

IMPOSSIBLE = -9999.0  # JSON has no infinity. This is what OpenAI sends.


class Piece(NamedTuple):
    """A run of one choice's output."""

    choice: int
    output: RequestOutput
    sample: int
    text: str
    first: int  # Tokens of the choice that went before it.
    tokens: int
    finish_reason: FinishReason | None

    @property
    def logprobs(self) -> list[Logprobs] | None:
        entries = self.output.outputs[self.sample].logprobs
        return None if entries is None else entries[self.first : self.first + self.tokens]

    @property
    def ending(self) -> Json:
        stop = self.finish_reason and self.output.outputs[self.sample].stop_reason
        return {"finish_reason": self.finish_reason, "stop_reason": stop}


class Answer(ABC):
    id_prefix: ClassVar[str] = "cmpl"
    objects: ClassVar[tuple[str, str]] = "text_completion", "text_completion"  # Whole, and a chunk.

    def __init__(self, service: Service, order: GenerationRequest, ticket: RequestHandle) -> None:
        self._service, self._order, self._ticket = service, order, ticket
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.objects[order.stream],
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._sent: Counter[int] = Counter()  # Tokens, by choice.

    @abstractmethod
    def _choice(self, piece: Piece) -> Json: ...

    def whole(self) -> Json:
        choices = [
            self._choice(
                self._piece(index, one.index, one.text, len(one.token_ids), one.finish_reason)
            )
            for index, output in enumerate(self._ticket.outputs)
            for one in output.outputs
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncGenerator[list[Json], None]:
        async for chunks in self._ticket.chunks():
            events = []
            for one in chunks:
                piece = self._piece(
                    one.index, one.sample, one.text, len(one.token_ids), one.finish_reason
                )
                usage = {"usage": self._usage()} if self._order.usage == "every" else {}
                events.append(self._head | {"choices": [self._choice(piece)]} | usage)
            yield events
        if self._order.usage:
            yield [self._head | {"choices": [], "usage": self._usage()}]

    def _piece(
        self, index: int, sample: int, text: str, count: int, reason: FinishReason | None
    ) -> Piece:
        choice = index * self._order.params.n + sample
        if self._order.prompt_only:
            text, count, reason = "", 0, "length"
        piece = Piece(
            choice, self._ticket.outputs[index], sample, text, self._sent[choice], count, reason
        )
        self._sent[choice] += count
        return piece

    def _bytes(self, token: int, text: str) -> bytes:
        """A token that holds part of a character has no text of its own."""
        if "\ufffd" in text and (grammars := self._service.grammars):
            return grammars.vocabulary().decode_bytes([token])
        return text.encode()

    def _usage(self) -> Json:
        outputs, made = self._ticket.outputs, self._sent.total()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {
                "cached_tokens": sum(one.num_cached_tokens for one in outputs)
            },
        }


class Completion(Answer):
    def __init__(self, service: Service, order: GenerationRequest, ticket: RequestHandle) -> None:
        super().__init__(service, order, ticket)
        self._offsets: Counter[int] = Counter()  # Characters, by choice.

    def _choice(self, piece: Piece) -> Json:
        text, echoes = piece.text, self._order.echo and piece.first == 0
        logprobs: Sequence[Logprobs | None] | None = piece.logprobs
        if echoes:
            text = (piece.output.prompt or self._decode(piece.output.prompt_token_ids)) + text
            logprobs = (
                logprobs if logprobs is None else [*(piece.output.prompt_logprobs or ()), *logprobs]
            )
        scores = None if logprobs is None else self._scores(piece, logprobs)
        return {"index": piece.choice, "text": text, "logprobs": scores, **piece.ending}

    def _decode(self, tokens: list[int]) -> str:
        tokenizer = self._service.parts.tokenizer
        return tokenizer.decode(tokens) if tokenizer else ""

    def _scores(self, piece: Piece, entries: Sequence[Logprobs | None]) -> Json:
        scores: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            if entry is None:  # Nothing predicts a prompt's first token.
                token = piece.output.prompt_token_ids[0]
                text, own, likeliest = self._decode([token]), None, None
            else:
                token, chosen = next(iter(entry.items()))
                text, own = _text(token, chosen), _finite(chosen)
                # Where two tokens have the same text, the likelier comes last and stays.
                rising = sorted(entry.items(), key=lambda pair: pair[1].logprob)
                likeliest = dict(
                    reversed({_text(*pair): _finite(pair[1]) for pair in rising}.items())
                )
            for values, value in zip(
                scores.values(), (text, own, likeliest, self._offsets[piece.choice]), strict=True
            ):
                values.append(value)
            self._offsets[piece.choice] += sum(
                byte & 0xC0 != 0x80 for byte in self._bytes(token, text)
            )
        return scores


class Chat(Answer):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _choice(self, piece: Piece) -> Json:
        # The role goes with the first token. Sent earlier, benchmarks would take it for one.
        message = ({"role": "assistant"} if piece.first == 0 else {}) | {"content": piece.text}
        entries = piece.logprobs
        return {
            "index": piece.choice,
            "delta" if self._order.stream else "message": message,
            "logprobs": entries and {"content": list(map(self._score, entries))},
            **piece.ending,
        }

    def _score(self, entry: Logprobs) -> Json:
        likeliest = sorted(entry.items(), key=lambda pair: -pair[1].logprob)
        tops = [self._token(*pair) for pair in likeliest[: self._order.params.logprobs]]
        return self._token(*next(iter(entry.items()))) | {"top_logprobs": tops}

    def _token(self, token: int, score: Logprob) -> Json:
        text = _text(token, score)
        return {"token": text, "logprob": _finite(score), "bytes": list(self._bytes(token, text))}


class Plain(Answer):
    """/generate: just the new text of each choice."""

    def _choice(self, piece: Piece) -> Json:
        return {"index": piece.choice, "text": piece.text, "finish_reason": piece.finish_reason}

    def whole(self) -> Json:
        whole = super().whole()
        return {"text": [choice["text"] for choice in whole["choices"]], "usage": whole["usage"]}

    async def events(self) -> AsyncGenerator[list[Json], None]:
        async for events in super().events():
            yield [
                event["choices"][0] if event["choices"] else {"usage": event["usage"]}
                for event in events
            ]


def _text(token: int, score: Logprob) -> str:
    return f"token_id:{token}" if score.decoded_token is None else score.decoded_token


def _finite(score: Logprob) -> float:
    return score.logprob if math.isfinite(score.logprob) else IMPOSSIBLE
