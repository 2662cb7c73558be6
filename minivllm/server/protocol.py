"""The bodies of requests for text, and the sampling fields that chat shares with them."""

# ruff: noqa: RUF012  pydantic copies a field's default.

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from minivllm.errors import InputError
from minivllm.sampling_params import SamplingParams, StructuredOutputsParams
from minivllm.server import options as limits
from minivllm.server.errors import ApiError
from minivllm.server.request_body import Json, RequestBody, Switch
from minivllm.text.chat_formats import ChatFormat

NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
NumTokens = Annotated[int, Field(ge=0)]

# These go to SamplingParams as they come, and it checks them.
_SAMPLING_FIELDS = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "priority", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("include_stop_str_in_output", "skip_special_tokens"),
}
# vLLM's earlier names for the fields of `structured_outputs`.
_GUIDED_FIELDS = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}


class TextInput(RequestBody):
    prompt: Any
    add_special_tokens: Switch = True

    def prompts(self) -> list[Json]:
        """In the forms that `LLM` takes."""
        first = self.prompt[0] if isinstance(self.prompt, list) and self.prompt else None
        prompts = self.prompt if isinstance(first, str | list) else [self.prompt]
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt is a string, strings, token ids or lists of ids.", "prompt")
        return [{"prompt" if isinstance(p, str) else "prompt_token_ids": p} for p in prompts]

    def encoding_options(self) -> Json:
        return {"add_special_tokens": self.add_special_tokens}


class DetokenizeRequest(RequestBody):
    tokens: list[Any]


class GenerationRequest(RequestBody):
    """The fields that every route for generation takes. A subclass adds its kind of input."""

    model: str = ""  # It may name a LoRA adapter.
    n: Annotated[int, Field(ge=1, le=limits.MAX_SAMPLES)] = 1
    max_tokens: NumTokens | None = 16
    max_completion_tokens: NumTokens | None = None
    stop: Any = []
    stop_token_ids: Annotated[list[Any], Field(max_length=limits.MAX_LISTED_IDS)] | None = None
    logit_bias: Annotated[Json, Field(max_length=limits.MAX_LISTED_IDS)] | None = None
    response_format: Json = {"type": "text"}
    structured_outputs: Json | None = None
    stream: Switch = False
    stream_options: Json = {}
    return_token_ids: Switch = False
    user: str = ""

    def prompts(self) -> list[Json]:
        raise NotImplementedError

    def encoding_options(self) -> Json:
        raise NotImplementedError

    @property
    def length(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Fills in the sampling fields that the client left out."""
        for name in defaults.keys() - self.model_fields_set:
            setattr(self, name, defaults[name])

    def sampling_params(self, **route_options: Any) -> SamplingParams:
        extras = self.model_extra or {}
        options: Json = {name: extras[name] for name in _SAMPLING_FIELDS & extras.keys()}
        options |= {
            "n": self.n,
            "max_tokens": self.length,
            "stop": self._stop_strings(),
            "stop_token_ids": self.stop_token_ids,
            "logit_bias": self.logit_bias,
            "client": self.user[:256] or None,
        }
        structure = self.structure()
        has_stops = "ignore_eos", "min_tokens", "stop", "stop_token_ids"
        if structure and any(map(options.get, has_stops)):
            message = (
                f"{self.grammar_field} ends the output. Drop stops, ignore_eos and min_tokens."
            )
            raise ApiError(400, message, self.grammar_field)
        options["structured_outputs"] = structure
        try:
            return SamplingParams(**options | route_options)
        except InputError as error:  # Its message starts with the field's name.
            message = str(error)
            if self.max_completion_tokens is not None:
                message = message.replace("max_tokens", "max_completion_tokens")
            raise ApiError(400, message, message.split()[0]) from None

    def adapt(self, params: SamplingParams, chat: ChatFormat, prompt: str) -> SamplingParams:
        """The last changes to `params`, which depend on how the prompt ends."""
        return params

    @property
    def grammar_field(self) -> str:
        """The field to blame for a grammar that does not compile."""
        return next(iter(self._structures()), "response_format")

    def structure(self) -> StructuredOutputsParams | None:
        """What the answer must match."""
        given = self._structures()
        name = next(iter(given), "")
        if len(given) > 1:
            raise ApiError(400, f"Give only one of {' and '.join(given)}.", name)
        try:
            return StructuredOutputsParams(**given[name]) if given else None
        except InputError as error:
            raise ApiError(400, str(error), name) from None

    def _structures(self) -> dict[str, Json]:
        """By each field that asks for one, the arguments of `StructuredOutputsParams`."""
        extras = self.model_extra or {}
        given = {
            name: {kind: extras[name]} for name, kind in _GUIDED_FIELDS.items() if name in extras
        }
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs
        match self.response_format:
            case {"type": "text"}:
                return given
            case {"type": "json_object"}:
                return given | {"response_format": {"json_object": True}}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return given | {"response_format": {"json": schema}}
        message = 'response_format has the type text, json_object, or json_schema with a "schema".'
        raise ApiError(400, message, "response_format")

    def _stop_strings(self) -> list[str] | None:
        listed = self.stop if isinstance(self.stop, list) else [self.stop]
        stops = [stop for stop in listed if stop != ""]
        longest = max((len(str(stop)) for stop in stops), default=0)
        if len(stops) > limits.MAX_STOPS or longest > limits.MAX_STOP_CHARACTERS:
            sizes = f"{limits.MAX_STOPS} strings of {limits.MAX_STOP_CHARACTERS} characters"
            raise ApiError(400, f"stop takes up to {sizes}.", "stop")
        return stops or None

    def _accepts_extra(self, name: str, value: Any) -> bool:
        is_redundant = name == "best_of" and value == self.n
        is_known = name in _SAMPLING_FIELDS or name in _GUIDED_FIELDS
        return is_known or is_redundant or super()._accepts_extra(name, value)


class GenerateRequest(TextInput, GenerationRequest):
    """POST /generate"""


class CompletionRequest(TextInput, GenerationRequest):
    """POST /v1/completions"""

    echo: Switch = False
    logprobs: NumLogprobs | None = None

    @property
    def only_scores_prompt(self) -> bool:
        return self.echo and self.length == 0

    def sampling_params(self, **route_options: Any) -> SamplingParams:
        return super().sampling_params(
            max_tokens=1 if self.only_scores_prompt else self.length,  # That token is not sent.
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
