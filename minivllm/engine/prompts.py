"""From the forms that a prompt is given in to its tokens and images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from minivllm.core.request_factory import EncodeImages, no_images
from minivllm.errors import InputError
from minivllm.text.pairs import SPLIT_WORD_TOKENS
from minivllm.text.tokenizer import Tokenizer
from minivllm.vision.images import open_images, take_images

if TYPE_CHECKING:
    from minivllm.vision.encoder import ImageEncoder

# Text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": conversation}.
Prompt = str | Mapping[str, Any]


class EncodedPrompt(NamedTuple):
    text: str | None
    tokens: Iterable[int]
    encode_images: EncodeImages = no_images


@dataclass(frozen=True)
class PromptEncoder:
    model: str
    tokenizer: Tokenizer | None
    image_encoder: ImageEncoder | None
    max_len: int

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.model} has no tokenizer. Add its tokenizer.json, or give prompts as "
                '{"prompt_token_ids": [1, 2, 3]}, in Python or in a --file of JSON Lines.'
            )
        return self.tokenizer

    def encode(self, prompt: Any, options: Mapping[str, Any]) -> EncodedPrompt:
        """`options` go to the chat template for a conversation, and to the tokenizer for text."""
        add_special_tokens = options.get("add_special_tokens", True)
        match prompt:
            case {"prompt": str(text), "multi_modal_data": {"image": image, **rest}} if not rest:
                images = image if isinstance(image, list | tuple) else [image]
                return self._encode_text(text, images, add_special_tokens)
            case {"multi_modal_data": _}:
                raise InputError('multi_modal_data is {"image": images}, and goes with "prompt".')
            case {"prompt_token_ids": Iterable() as ids}:
                tokens = ids.tolist() if hasattr(ids, "tolist") else ids
                return EncodedPrompt(prompt.get("prompt"), tokens)
            case str(text) | {"prompt": str(text)}:
                return self._encode_text(text, [], add_special_tokens)
            case {"messages": conversation}:
                return self._encode_chat(conversation, {"add_generation_prompt": True, **options})
        raise InputError(
            'A prompt is text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": list}.'
        )

    def _encode_chat(self, conversation: Any, options: Mapping[str, Any]) -> EncodedPrompt:
        messages, images = take_images(conversation)
        self._check_takes_images(images)
        text = self.require_tokenizer().render_chat(messages, bool(self.image_encoder), **options)
        # The template writes BOS itself if the model wants one.
        return self._encode_text(text, images, add_special_tokens=False)

    def _encode_text(
        self, text: str, image_sources: Sequence[Any], add_special_tokens: bool
    ) -> EncodedPrompt:
        self._check_takes_images(image_sources)
        self._check_length(text)
        if self.image_encoder:
            self.image_encoder.check_placeholders(text, len(image_sources))
        tokens = self.require_tokenizer().encode(text, add_special_tokens)
        if not (image_sources and self.image_encoder):
            return EncodedPrompt(text, tokens)
        images = open_images(image_sources)
        tokens, tiles = self.image_encoder.process(text, images, add_special_tokens)
        return EncodedPrompt(text, tokens, partial(self.image_encoder.embed, tokens, images, tiles))

    def _check_length(self, text: str) -> None:
        """Tokenising takes hundreds of bytes a character, so a long text's start is tried first."""
        size = 8 * self.max_len
        while size < len(text):
            if len(self.require_tokenizer().encode(text[:size])) > self.max_len + SPLIT_WORD_TOKENS:
                raise InputError(
                    f"The prompt has more than {self.max_len:,} tokens. Shorten it, or raise "
                    "max_model_len if the model allows."
                )
            size *= 2

    def _check_takes_images(self, images: Sequence[Any]) -> None:
        if images and not self.image_encoder:
            raise InputError(
                f"{self.model} takes no images. Try HuggingFaceTB/SmolVLM-256M-Instruct."
            )


@contextmanager
def naming_prompt(index: int, num_prompts: int) -> Iterator[None]:
    """Makes an error say which of several prompts it is about."""
    try:
        yield
    except InputError as error:
        if num_prompts == 1:
            raise
        raise InputError(f"Prompt {index + 1} of {num_prompts}: {error}") from None
