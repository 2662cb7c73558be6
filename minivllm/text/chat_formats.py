"""How each family of models marks its tool calls and its reasoning."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from minivllm.errors import InputError
from minivllm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolFormat:
    """`head` and `tail` surround a call's arguments where we write them, always in JSON."""

    syntax: Literal["json", "mistral", "gemma", "harmony"]
    opener: str
    closer: str
    head: str  # It has NAME for the tool's name.
    tail: str
    separator: str | None  # None if a turn has only one call.
    around: tuple[str, str] = ("", "")  # What encloses all the calls of a turn.
    is_bare: bool = False  # An answer may start with a call that has no opener.
    quote: str = '"'

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write(self, calls: list[tuple[str, str]]) -> str:
        written = (self.head_of(name) + arguments + self.tail for name, arguments in calls)
        return (self.separator or "").join(written).join(self.around)


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str


def _gemma(opener: str, closer: str, quote: str) -> ToolFormat:
    return ToolFormat("gemma", opener, closer, f"{opener}call:NAME", closer, "", quote=quote)


_NAMED = '{"name": "NAME", "arguments": '
# Qwen's XML has the same tags, and is told from JSON by its first character.
HERMES = ToolFormat(
    "json", "<tool_call>", "</tool_call>", f"<tool_call>\n{_NAMED}", "}\n</tool_call>", "\n"
)
_LLAMA = ToolFormat(
    "json", "<|python_tag|>", "", '{"name": "NAME", "parameters": ', "}", "; ", is_bare=True
)
_MISTRAL = ToolFormat("mistral", "[TOOL_CALLS]", "", "[TOOL_CALLS]NAME[ARGS]", "", "")
_MISTRAL_LIST = replace(
    _MISTRAL, head=_NAMED, tail="}", separator=", ", around=("[TOOL_CALLS][", "]")
)
_HARMONY_HEAD = "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>"

# By vLLM's names.
TOOL_FORMATS = {
    "hermes": HERMES,
    "qwen3_coder": HERMES,
    "qwen3_xml": HERMES,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": _MISTRAL,
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "openai": ToolFormat("harmony", "", "", _HARMONY_HEAD, "", None),
}
HARMONY = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_ANSWER = "<|channel|>final<|message|>"
REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "deepseek_r1": ReasoningFormat("<think>", "</think>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "openai_gptoss": HARMONY,
}

# What a chat template has in it if its model uses a format.
_TOOL_SIGNS = {
    "openai": "<|channel|>",
    "gemma4": "<|tool_call>",
    "functiongemma": "<start_function_call>",
    "mistral": "[TOOL_CALLS]",
    "hermes": "<tool_call>",
    "llama3_json": "<|start_header_id|>",
    "llama4_json": "ipython",
}
_REASONING_SIGNS = {
    "openai_gptoss": "<|channel|>",
    "gemma4": "<|channel>",
    "mistral": "[THINK]",
    "qwen3": "think>",
}


@dataclass(frozen=True)
class ChatFormat:
    """What a served model writes, and what its chat template can show it."""

    tools: ToolFormat
    reasoning: ReasoningFormat | None
    template_shows_tools: bool
    special_tokens: dict[str, int]

    @classmethod
    def choose(
        cls,
        tokenizer: Tokenizer | None,
        template: str | None,
        in_parts: bool = False,
        tool_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> "ChatFormat":
        if tokenizer is None:
            return cls(HERMES, None, False, {})
        source = str(template or tokenizer.inner.chat_template)
        if tool_parser == "auto":
            # GLM has Hermes' tags around a syntax of its own.
            tool_parser = "" if "<arg_key>" in source else _first_sign(_TOOL_SIGNS, source)
        if reasoning_parser == "auto":
            reasoning_parser = _first_sign(_REASONING_SIGNS, source)
        tools = TOOL_FORMATS.get(tool_parser, HERMES)
        special_tokens = {tokenizer.decode([token]): token for token in tokenizer.special_ids}
        if tools is _MISTRAL and "[ARGS]" not in source and "[ARGS]" not in special_tokens:
            tools = _MISTRAL_LIST
        shows_tools = bool(tool_parser) and _shows_tools(tokenizer, template, in_parts)
        return cls(tools, REASONING_FORMATS.get(reasoning_parser), shows_tools, special_tokens)

    @cached_property
    def has_special_markers(self) -> bool:
        """Decoding drops special tokens, so it must be told to keep these."""
        tools = self.tools
        markers = " ".join((tools.opener, tools.closer, tools.head, *(self.reasoning or ())))
        return any(token in markers for token in self.special_tokens)

    def reasoning_after(
        self, prompt: str, continued: str | None
    ) -> tuple[ReasoningFormat | None, bool]:
        """The reasoning that may follow a prompt, and whether the prompt has opened it.

        `continued` is the start of the assistant's message, if the client wrote one.
        """
        if self.reasoning is None or self.reasoning == HARMONY:
            return self.reasoning, False
        opener, closer = self.reasoning
        is_open = prompt.rstrip().endswith(opener)
        if continued and not is_open:
            is_open = opener in continued.rpartition(closer)[2]
        is_over = bool(continued) or prompt.rstrip().endswith(closer)
        return (None if is_over and not is_open else self.reasoning), is_open


def _first_sign(signs: dict[str, str], template: str) -> str:
    return next((name for name, sign in signs.items() if sign in template), "")


def _shows_tools(tokenizer: Tokenizer, template: str | None, in_parts: bool) -> bool:
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    function = {"name": "trial_tool", "description": "", "parameters": parameters}
    options = {"chat_template": template, "tools": [{"type": "function", "function": function}]}
    try:
        text = tokenizer.render_chat([{"role": "user", "content": "Hi"}], in_parts, **options)
    except InputError:
        return False
    return "trial_tool" in text
