"""Parses a request's JSON. No field that would change the result is passed over."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from minivllm.server.errors import ApiError

Json = dict[str, Any]
Switch = Annotated[bool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]

_IGNORED_FIELDS = {
    *("model", "metadata", "store", "service_tier", "request_id", "prediction"),
    *("parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
}
# Features that we lack, each with the values that do not ask for it.
_UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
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
    "add_special_tokens": (False,),  # In a chat, the template adds them.
}
# pydantic's errors by type, in JSON's words.
_FAULTS = {
    "missing": "is missing",
    "too_long": "takes up to {max_length:,} items",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "int_type": "must be a whole number",
    "bool_type": "must be true or false",
    "string_type": "must be a string",
    "list_type": "must be a list",
    "dict_type": "must be a JSON object",
}


class RequestBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @classmethod
    def parse(cls, body: Json) -> Self:
        """A field that is null is taken as absent."""
        try:
            parsed = cls.model_validate({k: v for k, v in body.items() if v is not None})
        except ValidationError as failure:
            error = failure.errors()[0]
            name = str(error["loc"][0]) if error["loc"] else None
            fault = _FAULTS.get(error["type"], "is not valid").format(**error.get("ctx", {}))
            raise ApiError(400, f"{name or 'The body'} {fault}.", name) from None
        for name, value in (parsed.model_extra or {}).items():
            if not parsed._accepts_extra(name, value):
                raise ApiError(400, f"{name[:80]} is not supported. Leave it out.", name[:80])
        return parsed

    def _accepts_extra(self, name: str, value: Any) -> bool:
        return name in _IGNORED_FIELDS or value in _UNSUPPORTED_FIELDS.get(name, ())
