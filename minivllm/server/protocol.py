"""Reads the body of a request for text. No field that would change the result is passed over."""

from dataclasses import dataclass, field
from typing import Any

from minivllm.sampling_params import SamplingParams
from minivllm.server.errors import ApiError
from minivllm.server.options import (
    MAX_LISTED_IDS,
    MAX_LOGPROBS,
    MAX_SAMPLES,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
)
from minivllm.utils.options import SWITCH, Kind, check, integer, require

Json = dict[str, Any]

_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "priority"),
    *("stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
)
_HARMLESS = (
    *("metadata", "store", "service_tier", "request_id", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
)
# Features that we lack, with the values that do not ask for them.
_LACKING: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "echo": (False,),
    "return_token_ids": (False,),
    "add_special_tokens": (False,),  # In a chat, the template adds them.
}
_OBJECT = Kind("a JSON object", lambda value: require(isinstance(value, dict), value))
LIST = Kind("a list", lambda value: require(isinstance(value, list), value))
_STRING = Kind("a string", lambda value: require(isinstance(value, str), value))
_LIKELIEST = integer(0, MAX_LOGPROBS)


@dataclass(frozen=True)
class GenerationRequest:
    """What a client asked for."""

    prompts: list[Json]  # In the forms that `LLM` takes.
    params: SamplingParams
    encoding: Json  # For the chat template, or the tokenizer.
    schema: Any  # That the output must meet, or None.
    stream: bool
    usage: str | None  # In a stream: "last", or "every" chunk.
    echo: bool = False
    prompt_only: bool = False  # A token is still made, and is left out.


@dataclass
class Fields:
    """Each field is taken once, so that what is left over can be refused."""

    body: Json
    _taken: set[str] = field(default_factory=set)

    def take(self, name: str, kind: Kind | None = None, default: Any = None) -> Any:
        self._taken.add(name)
        if (value := self.body.get(name)) is None:
            return default
        try:
            return check(name, value, kind) if kind else value
        except ValueError as error:
            raise ApiError(400, str(error), name) from None

    def need(self, name: str, kind: Kind | None = None) -> Any:
        if (value := self.take(name, kind)) is None:
            raise ApiError(400, f"{name} is missing.", name)
        return value

    def finish(self) -> None:
        for name, value in self.body.items():
            unused = name not in self._taken and name not in _HARMLESS and name != "model"
            if unused and value is not None and value not in _LACKING.get(name, ()):
                raise ApiError(400, f"{name[:80]} is not supported. Leave it out.", name[:80])


def read_completion(body: Json) -> GenerationRequest:
    fields = Fields(body)
    prompts, echo = _prompts(fields.need("prompt")), fields.take("echo", SWITCH, False)
    likeliest, length = fields.take("logprobs", _LIKELIEST), _length(fields, int(not echo), 16)
    scoring = {"logprobs": likeliest, "prompt_logprobs": likeliest if echo else None}
    encoding = {"add_special_tokens": fields.take("add_special_tokens", SWITCH, True)}
    return _order(
        fields,
        prompts,
        encoding,
        scoring | {"max_tokens": length or 1},
        echo=echo,
        prompt_only=length == 0,
    )


def read_chat(body: Json) -> GenerationRequest:
    fields = Fields(body)
    wanted, likeliest = fields.take("logprobs", SWITCH), fields.take("top_logprobs", _LIKELIEST)
    if likeliest and not wanted:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    own = {"logprobs": (likeliest or 0) if wanted else None, "max_tokens": _length(fields, 1, None)}
    return _order(fields, [{"messages": _messages(fields)}], template_options(fields), own)


def _messages(fields: Fields) -> list[Any]:
    """Templates know the developer by its older name."""
    return [
        one | {"role": "system"}
        if isinstance(one, dict) and one.get("role") == "developer"
        else one
        for one in fields.need("messages", LIST)
    ]


def template_options(fields: Fields) -> Json:
    extra = fields.take("chat_template_kwargs", _OBJECT, {})
    for name, value in extra.items():
        if name in _NOT_VARIABLES or name.startswith("return_") or isinstance(value, list | dict):
            message = (
                f"chat_template_kwargs takes only the template's own variables, not {name[:80]}."
            )
            raise ApiError(400, message, "chat_template_kwargs")
    goes_on = fields.take("continue_final_message", SWITCH, False)
    starts = fields.take("add_generation_prompt", SWITCH, not goes_on)
    return extra | {"continue_final_message": goes_on, "add_generation_prompt": starts}


# Arguments of apply_chat_template. A client's own template would run on the server.
_NOT_VARIABLES = (
    *("chat_template", "conversation", "conversations", "messages", "tools", "documents", "self"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
)


def _length(fields: Fields, least: int, default: int | None) -> int | None:
    older = fields.take("max_tokens", integer(least), default)
    return fields.take("max_completion_tokens", integer(least), older)


def _prompts(prompt: Any) -> list[Json]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    listed = prompt if several else [prompt]
    if not all(isinstance(one, str | list) for one in listed):
        raise ApiError(400, "prompt is a string, strings, token ids or lists of ids.", "prompt")
    return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in listed]


def _order(
    fields: Fields, prompts: list[Json], encoding: Json, own: Json, **extra: bool
) -> GenerationRequest:
    fields.take("n", integer(1, MAX_SAMPLES))
    for name, kind in (("logit_bias", _OBJECT), ("stop_token_ids", LIST)):
        if len(fields.take(name, kind, ())) > MAX_LISTED_IDS:
            raise ApiError(400, f"{name} takes up to {MAX_LISTED_IDS:,} ids.", name)
    given = {name: value for name in _SAMPLING if (value := fields.take(name)) is not None}
    client = fields.take("user", _STRING) or None
    try:
        params = SamplingParams(**given, **own, stop=_stops(fields), client=client and client[:256])
    except ValueError as error:
        raise ApiError(400, str(error), str(error).split()[0]) from None
    schema = _schema(fields.take("response_format", _OBJECT, {"type": "text"}))
    if schema is not None and (
        params.ignore_eos or params.min_tokens or params.stop or params.stop_token_ids
    ):
        message = "response_format ends the output. Drop stops, ignore_eos and min_tokens."
        raise ApiError(400, message, "response_format")
    stream, options = (
        fields.take("stream", SWITCH, False),
        fields.take("stream_options", _OBJECT, {}),
    )
    usage = "every" if options.get("continuous_usage_stats") else "last"
    if fields.body.get("best_of") == params.n:
        fields.take("best_of")
    fields.finish()
    return GenerationRequest(
        prompts,
        params,
        encoding,
        schema,
        stream,
        usage if options.get("include_usage") else None,
        **extra,
    )


def _stops(fields: Fields) -> list[str] | None:
    stop = fields.take("stop", default=[])
    stops = [one for one in (stop if isinstance(stop, list) else [stop]) if one != ""]
    if len(stops) > MAX_STOPS or any(len(str(one)) > MAX_STOP_CHARACTERS for one in stops):
        message = f"stop takes up to {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters."
        raise ApiError(400, message, "stop")
    return stops or None


def _schema(format: Json) -> Any:
    match format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    message = 'response_format has the type text, json_object, or json_schema with a "schema".'
    raise ApiError(400, message, "response_format")


def read_generate(body: Json) -> GenerationRequest:
    fields = Fields(body)
    return _order(
        fields, _prompts(fields.need("prompt")), {}, {"max_tokens": _length(fields, 1, 16)}
    )
