"""The prompts of `minivllm run`: where they come from, and what goes around them."""

import logging
import sys
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.text.prompt_file import MAX_PROMPT_FILE_BYTES, PromptEntry, ignored, parse_prompts
from minivllm.utils.files import read_stream, read_text
from minivllm_cli.output import STANDARD_STREAM

logger = logging.getLogger("minivllm.run")

Prompt = dict[str, Any]


def read_prompts(arguments: list[str], file: Path | None) -> list[PromptEntry]:
    if not arguments and not file:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError('Give a prompt, as in: minivllm run "Why is the sky blue?"')
        arguments = ["-"]
    texts = [_read_stdin().removesuffix("\n") if text == "-" else text for text in arguments]
    if not all(texts):
        raise InputError("The prompt is empty. Give text as an argument or on standard input.")
    entries = [PromptEntry("", {"prompt": text}) for text in texts]
    if file == STANDARD_STREAM:
        entries += parse_prompts(_read_stdin(), "standard input")
    elif file:
        entries += parse_prompts(read_text(file, MAX_PROMPT_FILE_BYTES), str(file))
    for note in ignored(name for entry in entries for name in entry.others):
        logger.warning("%s", note)
    return entries


def _read_stdin() -> str:
    return read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_FILE_BYTES)


def as_chat(prompt: Prompt, system: str | None) -> Prompt:
    """Token ids stay as they are, and a conversation keeps any system message that it has."""
    if "prompt_token_ids" in prompt:
        return prompt
    messages = prompt.get("messages") or [{"role": "user", "content": prompt["prompt"]}]
    has_system = isinstance(messages[0], dict) and messages[0].get("role") == "system"
    if system is not None and not has_system:
        messages = [{"role": "system", "content": system}, *messages]
    return {"messages": messages}


def with_images(prompt: Prompt, images: list[Any]) -> Prompt:
    """In a conversation, the images go before the text of the last message."""
    if "messages" not in prompt:
        return prompt | {"multi_modal_data": {"image": images}}
    *earlier, last = prompt["messages"]
    content = last.get("content") if isinstance(last, dict) else None
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        return prompt  # The engine will say what is wrong with this message.
    image_parts = [{"type": "image", "image": image} for image in images]
    return {"messages": [*earlier, last | {"content": image_parts + content}]}
