"""How one request picks its tokens and when it stops. Names and defaults are vLLM's."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.options import (
    SWITCH,
    OptionType,
    integer,
    number,
    option,
    refuse_unknown,
    require,
    text,
    validate,
)

MAX_SAMPLES = 1024
MAX_GRAMMAR_CHARACTERS = 1 << 16
GREEDY_BELOW = 1e-5  # Dividing by less would only overflow.

_TOKEN_ID = integer(0).convert
_PRIORITY = integer(-(2**53), 2**53)
_BIAS = number(-1e30, 1e30).convert


def _stop_strings(value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) else list(value)
    return require(all(isinstance(string, str) and string for string in strings), strings)


def _logit_bias(value: Any) -> dict[int, float]:
    if isinstance(value, list):  # From the command line.
        pairs = (str(pair).split("=") for pair in value)
        value = {token: float(bias) for token, bias in pairs}
    # JSON has only strings for keys.
    return {
        _TOKEN_ID(int(token) if isinstance(token, str) else token): _BIAS(bias)
        for token, bias in dict(value).items()
    }


_STRINGS = OptionType("a string or a list of strings, none empty", _stop_strings, list[str], "TEXT")
_IDS = OptionType("a list of token ids", lambda ids: list(map(_TOKEN_ID, ids)), list[int], "ID")
_BIASES = OptionType(
    "token ids with finite numbers, as {ID: X} or ID=X", _logit_bias, list[str], "ID=X"
)


def _json_object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    return dict(require(isinstance(parsed, Mapping), parsed))


def _choices(value: Any) -> list[str]:
    is_list = isinstance(value, list | tuple) and all(isinstance(one, str) for one in value)
    return list(require(is_list and value, value))


_SCHEMA = OptionType("a JSON schema, as a dict or as text", _json_object)
_CHOICES = OptionType("a list of at least one string", _choices)
_SOURCE = OptionType("text", lambda value: require(isinstance(value, str) and value, value))


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the output must match. Exactly one field is set."""

    json: Mapping[str, Any] | str | None = option(None, _SCHEMA, "A JSON schema.")
    json_object: bool | None = option(None, SWITCH, "Any JSON object.")
    regex: str | None = option(None, _SOURCE, "A regular expression for the whole output.")
    choice: Sequence[str] | None = option(None, _CHOICES, "One of these strings.")
    grammar: str | None = option(None, _SOURCE, "A grammar in GBNF, or in llguidance's Lark.")

    def __new__(cls, *arguments: Any, **options: Any) -> StructuredOutputsParams:
        refuse_unknown(options, cls.__dataclass_fields__, "kind of structured output")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate(self)
        names = [field.name for field in fields(self)]
        if sum(getattr(self, name) not in (None, False) for name in names) != 1:
            raise InputError(f"structured_outputs takes exactly one of: {', '.join(names)}.")


def _structured_outputs(value: Any) -> Any:
    """A dict is only parsed here, so that `SamplingParams` can pass on the errors of its fields."""
    return value if isinstance(value, StructuredOutputsParams) else _json_object(value)


_STRUCTURE = OptionType('an object such as {"regex": "a+"}', _structured_outputs, str, "JSON")


@dataclass(kw_only=True)
class SamplingParams:
    n: int = option(1, integer(1, MAX_SAMPLES), "Samples for each prompt, which share its KV.")
    max_tokens: int | None = option(16, integer(1), "Most tokens to generate.")
    min_tokens: int = option(0, integer(0), "Do not stop before this many tokens.")
    temperature: float = option(1.0, number(0, 1e6), "0 always takes the likeliest token.")
    top_k: int = option(0, integer(-1), "Keep this many likeliest tokens; 0 keeps all.")
    top_p: float = option(
        1.0, number(0, 1, above=True), "Keep the likeliest tokens up to this total probability."
    )
    min_p: float = option(0.0, number(0, 1), "Drop tokens under this share of the likeliest one.")
    repetition_penalty: float = option(
        1.0, number(1e-6, 1e6), "Above 1, discourages tokens of the prompt and the output."
    )
    presence_penalty: float = option(
        0.0, number(-2, 2), "Taken once from the logit of each token in the output."
    )
    frequency_penalty: float = option(
        0.0, number(-2, 2), "Taken from a token's logit for each time it is in the output."
    )
    logit_bias: Mapping[int, float] | None = option(None, _BIASES, "Add X to a token's logit.")
    seed: int | None = option(None, integer(), "Makes the request's samples repeatable.")
    stop: str | Sequence[str] | None = option(None, _STRINGS, "Stop before this text.")
    stop_token_ids: Sequence[int] | None = option(None, _IDS, "Stop at this token.")
    ignore_eos: bool = option(False, SWITCH, "Go on past the model's end-of-sequence tokens.")
    include_stop_str_in_output: bool = option(False, SWITCH, "Keep the text that ended the output.")
    structured_outputs: StructuredOutputsParams | None = option(
        None,
        _STRUCTURE,
        'Make the output match a json schema, regex, choice or grammar: {"regex": "a+"}.',
    )
    logprobs: int | None = option(
        None, integer(0), "Give log-probabilities for each new token and the N likeliest."
    )
    prompt_logprobs: int | None = option(
        None, integer(0), "Give log-probabilities for each prompt token and the N likeliest."
    )
    skip_special_tokens: bool = option(True, SWITCH, "Leave special tokens out of the text.")
    detokenize: bool = option(True, SWITCH, "Make text as well as token ids.")
    priority: int = option(0, _PRIORITY, "Lower goes first, under the priority policy.")
    client: str | None = option(None, text(), "Whose request this is, for the fair policy.")

    def __new__(cls, *arguments: Any, **options: Any) -> SamplingParams:
        refuse_unknown(options, cls.__dataclass_fields__, "sampling option")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate(self)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). "
                "Raise max_tokens."
            )
        given: Any = self.structured_outputs
        if isinstance(given, dict):
            self.structured_outputs = StructuredOutputsParams(**given)
        if given is not None and (self.ignore_eos or self.min_tokens):
            raise InputError("structured_outputs ends the output. Drop ignore_eos and min_tokens.")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW


@dataclass
class BeamSearchParams:
    beam_width: int = option(4, integer(1, MAX_SAMPLES), "Sequences that are kept.")
    max_tokens: int = option(16, integer(1), "Most tokens to generate.")
    ignore_eos: bool = option(False, SWITCH, "Go on past the model's end-of-sequence tokens.")
    length_penalty: float = option(
        1.0, number(-10, 10), "A score is the log-probability over this power of the length."
    )
    priority: int = option(0, _PRIORITY, "Lower goes first, under the priority policy.")
    client: str | None = option(None, text(), "Whose request this is, for the fair policy.")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = option(None, integer(1), "Keep this many of an embedding's numbers.")
    truncate_prompt_tokens: int | None = option(
        None, integer(-1), "Cut each input to this many tokens; -1 is the model's limit."
    )

    def __post_init__(self) -> None:
        validate(self)
        if self.truncate_prompt_tokens == 0:
            raise InputError("truncate_prompt_tokens must be at least 1, or -1 for the limit.")
