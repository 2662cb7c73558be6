"""Gives log-probabilities the text of their tokens."""

from collections.abc import Sequence

from minivllm.outputs import Logprobs
from minivllm.text.detokenizer import Detokenizer
from minivllm.text.tokenizer import Tokenizer


class LogprobsDecoder:
    """Each token is decoded after those before it, so that the tokens' texts join to the text.

    A token that ends inside a character has no text, and the one that completes it has it all.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._detokenizer = Detokenizer(tokenizer.decoder(skip_special), context)

    def decode(self, logprobs: Logprobs, is_last: bool = False) -> None:
        """The first entry is the token that the sequence has, and the rest are alternatives."""
        for token, entry in logprobs.items():
            entry.decoded_token = self._detokenizer.peek(token)
        actual = next(iter(logprobs))
        text = self._detokenizer.add(actual)
        logprobs[actual].decoded_token = text + self._detokenizer.flush() if is_last else text
        if self._skip_special:  # A token that the text leaves out still shows its name.
            for token in self._tokenizer.special_ids.intersection(logprobs):
                unfinished = logprobs[token].decoded_token or ""  # Half a character, at the end.
                logprobs[token].decoded_token = unfinished + self._tokenizer.decode([token])
