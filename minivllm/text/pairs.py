"""Tokenises texts, or pairs of them, in one batch, and truncates as transformers does."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from minivllm.errors import InputError

CHARS_PER_TOKEN = 16  # Few texts have more, so few are tokenised twice.
SPLIT_WORD_TOKENS = 64  # Cutting a text in the middle of a word adds fewer tokens than this.


class Tokens(NamedTuple):
    ids: list[int]
    num_second: int = 0  # The last tokens that are of type 1, which marks a pair's second text.


class PairTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        # transformers leaves each call's padding and truncation set on its own copy.
        self._backend = deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._has_types = "token_type_ids" in tokenizer.model_input_names

    def encode(
        self, inputs: Sequence[Sequence[str]], limit: int, truncate: bool, add_special_tokens: bool
    ) -> list[Tokens]:
        """Each input is one text or two. Past `limit`, an input may lose tokens in any case."""
        starts = [tuple(self._start(text, limit) for text in texts) for texts in inputs]
        batch = [texts if len(texts) > 1 else texts[0] for texts in starts]
        results = []
        for encoding in self._backend.encode_batch_fast(batch, False, add_special_tokens):
            ids, types = encoding.ids, encoding.type_ids
            if truncate and len(ids) > limit:
                kept = _kept(encoding.sequence_ids, limit)
                ids, types = [ids[i] for i in kept], [types[i] for i in kept]
            results.append(Tokens(ids, sum(types) if self._has_types else 0))
        return results

    def _start(self, text: str, limit: int) -> str:
        """Tokenising takes hundreds of bytes a character, so a long text is first cut short."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("A text is not valid Unicode. Convert it to UTF-8.") from None
        enough = limit + SPLIT_WORD_TOKENS
        size = CHARS_PER_TOKEN * enough
        while size < len(text) and len(self._backend.encode_batch_fast([text[:size]])[0]) <= enough:
            size *= 2
        return text[:size]


def _kept(sequence_ids: list[int | None], limit: int) -> list[int]:
    """The places of the tokens that stay. Special ones do, and the longer text loses its end."""
    special, first, second = (
        [place for place, own in enumerate(sequence_ids) if own == id] for id in (None, 0, 1)
    )
    room = limit - len(special)
    if room < 1:
        raise InputError(f"truncate_prompt_tokens leaves no text. Raise it past {len(special)}.")
    shorter, longer = sorted((first, second), key=len)
    shorter = shorter[: room // 2]
    return sorted(special + shorter + longer[: room - len(shorter)])
