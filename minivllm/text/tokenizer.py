"""A model's tokenizer and chat template, through transformers."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.records.record import read_json

Message = Mapping[str, Any]

IMAGE_PART = {"type": "image"}  # Where an image has been taken from a message. Known by identity.

# AutoTokenizer takes over a second to import. For these models and classes, it takes the class.
_TAKEN_AS_DECLARED = {
    ("llama", "GPT2Tokenizer"),
    ("llama", "PreTrainedTokenizerFast"),
    ("gpt2", "GPT2Tokenizer"),
    ("qwen2", "Qwen2Tokenizer"),
    ("qwen3", "Qwen2Tokenizer"),
}


def _class_name(folder: Path) -> str:
    model, tokenizer = (
        read_json(path) if path.exists() else {}
        for path in (folder / "config.json", folder / "tokenizer_config.json")
    )
    declared = str(tokenizer.get("tokenizer_class"))
    return (
        declared if (model.get("model_type"), declared) in _TAKEN_AS_DECLARED else "AutoTokenizer"
    )


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        import transformers

        try:
            self.inner = getattr(transformers, _class_name(folder)).from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"The tokenizer in {folder} does not load ({cause}).") from error
        if not self.inner.chat_template and (folder / "chat_template.json").is_file():
            self.inner.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        # Straight to the library: transformers' clean-up of spaces would rewrite streamed text.
        self._decode = self.inner.backend_tokenizer.decode
        self._singles: tuple[dict[int, str], dict[int, str]] = {}, {}

    @property
    def eos_ids(self) -> set[int]:
        return {self.inner.eos_token_id} - {None}

    @property
    def has_chat_template(self) -> bool:
        return bool(self.inner.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise InputError("The prompt is empty. Give it some text.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode. Convert it to UTF-8.") from None
        return list(self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._decode(ids, skip_special_tokens=skip_special_tokens))

    def decoder(self, skip_special_tokens: bool) -> Callable[[Sequence[int]], str]:
        """`decode` for streaming, which asks for the same single tokens again and again."""
        singles = self._singles[skip_special_tokens]

        def decode(ids: Sequence[int]) -> str:
            if len(ids) != 1:
                return self._decode(ids, skip_special_tokens)
            if ids[0] not in singles:
                singles[ids[0]] = self._decode(ids, skip_special_tokens)
            return singles[ids[0]]

        return decode

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> tuple[str, list[int]]:
        text = self.render_chat(messages, False, **options)
        # The template writes BOS itself if the model wants one.
        return text, self.encode(text, add_special_tokens=False)

    def render_chat(self, messages: Sequence[Message], in_parts: bool, /, **options: Any) -> str:
        """The options are `apply_chat_template`'s. A vision model's takes content `in_parts`."""
        from jinja2 import TemplateError

        if not (self.has_chat_template or options.get("chat_template")):
            raise InputError("This model has no chat template. Pass one, or use a plain prompt.")
        if not isinstance(messages, Sequence) or not messages:
            raise InputError("A conversation is a list of at least one message.")
        plain = [
            (_with_parts if in_parts else _with_plain_content)(message) for message in messages
        ]
        try:
            return self.inner.apply_chat_template(plain, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            raise InputError(f"The chat template refused the conversation: {error}") from error


def _with_parts(message: Message) -> Message:
    match message:
        case {"role": str(), "content": [_, *_] as parts}:
            texts = [part for part in parts if part is not IMAGE_PART]
            _with_plain_content({**message, "content": texts})
            typed = [
                {"type": "text", "text": one["text"]} if one in texts else one for one in parts
            ]
            return {**message, "content": typed}
    text = _with_plain_content(message).get("content") or ""
    return {**message, "content": [{"type": "text", "text": text}]}


def _with_plain_content(message: Message) -> Message:
    match message:
        case {"role": str(), "content": str()} | {"role": str(), "tool_calls": list()}:
            return message
        case {"role": str(), "content": list(parts)}:
            if all(
                isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts
            ):
                return {**message, "content": "\n".join(part["text"] for part in parts)}
    raise InputError('A message needs a role and text, as in {"role": "user", "content": "Hi"}.')
