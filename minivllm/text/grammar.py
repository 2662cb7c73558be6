"""Structured outputs, which must match a JSON schema, a regex or a grammar, through llguidance."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Collection, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from

from minivllm.errors import GrammarError
from minivllm.sampling_params import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from minivllm.text.tokenizer import Tokenizer

# With free whitespace, a small model can spend all its tokens on it.
WHITESPACE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> Matcher:
        return Matcher(self._matcher.deep_copy())

    def bitmask(self) -> bytes:
        return self._matcher.compute_bitmask()

    def draft_bitmasks(self, tokens: Sequence[int]) -> list[bytes]:
        matcher = self._matcher.deep_copy()
        bitmasks = []
        for token in tokens:
            if not matcher.try_consume_tokens([token]):
                break
            bitmasks.append(matcher.compute_bitmask())
        return bitmasks

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def error(self) -> str | None:
        """A matcher that runs past its limits allows only the end of the sequence."""
        # A quote of the grammar may follow, which for a chat is not what the client wrote.
        message = re.split(r"<state>|\n *\d+ \| ", self._matcher.get_error())[0]
        return " ".join(message.split())[:300] or None


class _Vocabulary:
    """The model's tokens, as llguidance takes them. Its own reader knows only some decoders."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_id: int) -> None:
        self.eos_token_id = eos_id
        # A tokenizer may have more tokens than the model has rows, or fewer.
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self.special_token_ids = [token for token in tokenizer.special_ids if token < vocab_size]
        self._tokenizer = tokenizer
        special = tokenizer.special_ids
        self._ids = {content: id for id, content in enumerate(self.tokens) if id not in special}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that the schema forces. They must spell exactly that text."""
        tokenizer = self._tokenizer
        ids = tokenizer.inner.backend_tokenizer.encode(text.decode(), add_special_tokens=False).ids
        are_plain = all(id < len(self.tokens) and id not in tokenizer.special_ids for id in ids)
        if are_plain and b"".join(self.tokens[id] for id in ids) == text:
            return ids
        # The tokenizer took it for the start of a text and added a space, or found a special token.
        ids = []
        while end := next((end for end in range(len(text), 0, -1) if text[:end] in self._ids), 0):
            ids.append(self._ids[text[:end]])
            text = text[end:]
        return ids


class GrammarCompiler:
    """Indexing the vocabulary takes a second, so it waits for the first request that needs it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._indexed: LLTokenizer | None = None
        self._lock = threading.Lock()

    def _index(self) -> LLTokenizer:
        with self._lock:
            if self._indexed is None:
                tokens = _Vocabulary(self._tokenizer, self._vocab_size, self._eos_ids[0])
                self._indexed = LLTokenizer(TokenizerWrapper(tokens), eos_token=self._eos_ids)
            return self._indexed

    def compile(self, params: StructuredOutputsParams) -> Matcher:
        kind, source = _source(params)

        def unusable(problem: str) -> GrammarError:
            return GrammarError(f"The {kind} cannot be used: {problem.rstrip('.')}.")

        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise unusable(f"it is longer than {MAX_GRAMMAR_CHARACTERS:,} characters")
        if not self._eos_ids:
            raise unusable("the model has no end-of-sequence token")
        try:
            if kind == "schema":
                definition = LLMatcher.grammar_from_json_schema(source, overrides=WHITESPACE)
            else:
                definition = grammar_from(kind, source)
            grammar = Matcher(LLMatcher(self._index(), definition, log_level=0))
        except ValueError as error:  # Python's JSON also allows NaN and lone surrogates.
            raise unusable(" ".join(str(error).split())[:300]) from None
        grammar.bitmask()  # Some faults show only once a mask is computed.
        if grammar.error:
            raise unusable(grammar.error)
        return grammar


def _source(params: StructuredOutputsParams) -> tuple[Any, str]:
    if params.regex is not None:
        return "regex", params.regex
    if params.choice is not None:
        return "choice", json.dumps(params.choice)
    if params.grammar is not None:
        return "grammar", params.grammar
    try:
        return "schema", json.dumps({"type": "object"} if params.json is None else params.json)
    except TypeError as error:
        raise GrammarError(f"The schema cannot be used: {error}.") from None
