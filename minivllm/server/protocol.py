"""The bodies of requests. No field that would change the result is passed over."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from minivllm.errors import InputError
from minivllm.sampling_params import SamplingParams, StructuredOutputsParams
from minivllm.server import options as limits
from minivllm.server.errors import ApiError
from minivllm.server.tools import check_tools, chosen_tools
from minivllm.text.chat_formats import ChatFormat
from minivllm.text.reply_parser import ReplyFormat

Json = dict[str, Any]
Switch = Annotated[bool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]
NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
NumTokens = Annotated[int, Field(ge=0)]

# These go to SamplingParams as they come, and it checks them.
_SAMPLING_FIELDS = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "priority", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("include_stop_str_in_output", "skip_special_tokens"),
}
_IGNORED_FIELDS = {
    *("model", "metadata", "store", "service_tier", "request_id", "prediction"),
    *("parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
}
# vLLM's earlier names for the fields of `structured_outputs`.
_GUIDED_FIELDS = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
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
# Arguments of apply_chat_template. A client's own template would run on the server.
_NOT_TEMPLATE_VARIABLES = {
    *("chat_template", "conversation", "conversations", "messages", "tools", "documents", "self"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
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


class ChatInput(RequestBody):
    messages: list[Any]
    chat_template_kwargs: Json = {}
    continue_final_message: Switch = False
    add_generation_prompt: Switch | None = None
    tools: list[Any] = []
    tool_choice: Any = "auto"
    reasoning_effort: str | None = None

    @property
    def functions(self) -> dict[str, Json]:
        """By name, those that the reply may call."""
        return chosen_tools(check_tools(self.tools), self.tool_choice)

    def prompts(self) -> list[Json]:
        return [{"messages": self.messages}]

    def encoding_options(self) -> Json:
        for name, value in self.chat_template_kwargs.items():
            is_argument = name in _NOT_TEMPLATE_VARIABLES or name.startswith("return_")
            if is_argument or isinstance(value, list | dict):
                fault = f"takes only the template's own variables, not {name[:80]}"
                raise ApiError(400, f"chat_template_kwargs {fault}.", "chat_template_kwargs")
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        options: Json = {
            "continue_final_message": self.continue_final_message,
            "add_generation_prompt": add_generation_prompt,
        }
        if self.tools:
            options["tools"] = check_tools(self.tools) if self.functions else []
        variables: Json = {}
        if effort := self.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | self.chat_template_kwargs | options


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


class ChatCompletionRequest(ChatInput, GenerationRequest):
    """POST /v1/chat/completions"""

    max_tokens: NumTokens | None = None
    logprobs: Switch = False
    top_logprobs: NumLogprobs = 0
    parallel_tool_calls: Switch = True
    include_reasoning: Switch = True
    _reply: ReplyFormat | None = None

    @property
    def reply_format(self) -> ReplyFormat | None:
        """None if all of the reply is content. It is known once the request is admitted."""
        return self._reply

    @property
    def grammar_field(self) -> str:
        return "tools" if self._constrains_calls() else super().grammar_field

    def sampling_params(self, **route_options: Any) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        params = super().sampling_params(logprobs=self.top_logprobs if self.logprobs else None)
        if self._constrains_calls() and (params.ignore_eos or params.min_tokens):
            message = "A forced or strict call ends the output. Drop ignore_eos and min_tokens."
            raise ApiError(400, message, "tools")
        return params

    def adapt(self, params: SamplingParams, chat: ChatFormat, prompt: str) -> SamplingParams:
        functions = self.functions
        # A client that asks for special tokens reads the markers itself.
        if not (functions or (chat.reasoning and (self.tools or params.skip_special_tokens))):
            return params
        continued = str(self.messages[-1].get("content")) if self.continue_final_message else None
        hides_special_tokens = chat.has_special_markers and params.skip_special_tokens
        self._reply = reply = ReplyFormat(
            chat,
            *chat.reasoning_after(prompt, continued),
            is_continued=self.continue_final_message,
            tools=functions,
            must_call=self._must_call(),
            allows_several=self._allows_several(chat),
            hidden=tuple(chat.special_tokens) if hides_special_tokens else (),
        )
        structure = self.structure()
        if self._constrains_calls() or (structure and (functions or reply.reasoning)):
            from minivllm.text.reply_grammar import reply_grammar

            try:
                structure = StructuredOutputsParams(grammar=reply_grammar(reply, structure))
            except InputError as error:
                raise ApiError(400, str(error), self.grammar_field) from None
        skips = params.skip_special_tokens and not hides_special_tokens
        return replace(params, structured_outputs=structure, skip_special_tokens=skips)

    def _allows_several(self, chat: ChatFormat) -> bool:
        if self._constrains_calls() and not chat.template_shows_tools:
            return False  # A model that has not learnt to call tools would never stop.
        return self.parallel_tool_calls and isinstance(self.tool_choice, str)

    def _must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def _constrains_calls(self) -> bool:
        return any(self._must_call() or one.get("strict") for one in self.functions.values())
