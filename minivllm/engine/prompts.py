"""From the forms that a prompt is given in to its tokens, and its images."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from minivllm.core.step import ImageFeature
from minivllm.errors import InputError
from minivllm.text.tokenizer import Tokenizer
from minivllm.vision.images import open_images, take_images

if TYPE_CHECKING:
    from minivllm.vision.encoder import ImageEncoder

# Text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": conversation}.
Prompt = str | Mapping[str, Any]

CUT_TOKENS = 64  # More than cutting a word in two can add.


class Encoded(NamedTuple):
    text: str | None
    tokens: Iterable[int]
    # The vision tower is slow, so it runs only once the request is known to fit.
    pictures: Callable[[], tuple[ImageFeature, ...]] = tuple


@dataclass(frozen=True)
class PromptEncoder:
    model: str
    tokenizer: Tokenizer | None
    images: ImageEncoder | None
    max_len: int

    def needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.model} has no tokenizer. Add its tokenizer.json, or give prompts as "
                '{"prompt_token_ids": [1, 2, 3]}, in Python or in a --file of JSON Lines.'
            )
        return self.tokenizer

    def encode(self, prompt: Any, options: Mapping[str, Any]) -> Encoded:
        """`options` are the chat template's for a conversation, and the tokenizer's for text."""
        match prompt:
            case {"prompt": str(text), "multi_modal_data": {"image": image, **more}} if not more:
                listed = image if isinstance(image, list | tuple) else [image]
                return self._text(text, listed, options.get("add_special_tokens", True))
            case {"multi_modal_data": _}:
                raise InputError('multi_modal_data is {"image": images}, and goes with "prompt".')
            case {"prompt_token_ids": Iterable() as ids}:
                return Encoded(
                    prompt.get("prompt"), ids.tolist() if hasattr(ids, "tolist") else ids
                )
            case str(text) | {"prompt": str(text)}:
                return self._text(text, [], options.get("add_special_tokens", True))
            case {"messages": given}:
                messages, images = take_images(given)
                self._check_sight(images)
                template = {"add_generation_prompt": True, **options}
                text = self.needed_tokenizer().render_chat(messages, bool(self.images), **template)
                # The template writes BOS itself if the model wants one.
                return self._text(text, images, False)
        raise InputError(
            'A prompt is text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": list}.'
        )

    def _text(self, text: str, sources: Any, special: bool) -> Encoded:
        self._check_sight(sources)
        self._check_length(text)
        if self.images:
            self.images.check_marks(text, len(sources))
        tokens = self.needed_tokenizer().encode(text, special)
        if not (sources and self.images):
            return Encoded(text, tokens)
        images = open_images(sources)
        tokens, tiles = self.images.process(text, images, special)
        return Encoded(text, tokens, partial(self.images.embed, tokens, images, tiles))

    def _check_length(self, text: str) -> None:
        """Tokenising takes hundreds of bytes a character, so ever longer starts are tried."""
        size = 8 * self.max_len
        while size < len(text):
            if len(self.needed_tokenizer().encode(text[:size])) > self.max_len + CUT_TOKENS:
                raise InputError(
                    f"The prompt has more than {self.max_len:,} tokens. Shorten it, or raise "
                    "max_model_len if the model allows."
                )
            size *= 2

    def _check_sight(self, images: Any) -> None:
        if images and not self.images:
            raise InputError(
                f"{self.model} takes no images. Try HuggingFaceTB/SmolVLM-256M-Instruct."
            )


@contextmanager
def blaming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if count == 1:
            raise
        raise InputError(f"Prompt {index + 1} of {count}: {error}") from None
