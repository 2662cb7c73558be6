"""The bodies of chat requests, and what their tools and reasoning ask of the reply."""

# ruff: noqa: RUF012  pydantic copies a field's default.

from dataclasses import replace
from typing import Any

from minivllm.errors import InputError
from minivllm.sampling_params import SamplingParams, StructuredOutputsParams
from minivllm.server.errors import ApiError
from minivllm.server.protocol import GenerationRequest, NumLogprobs, NumTokens
from minivllm.server.request_body import Json, RequestBody, Switch
from minivllm.server.tools import check_tools, chosen_tools
from minivllm.text.chat_formats import ChatFormat
from minivllm.text.reply_parser import ReplyFormat

# Arguments of apply_chat_template. A client's own template would run on the server.
_NOT_TEMPLATE_VARIABLES = {
    *("chat_template", "conversation", "conversations", "messages", "tools", "documents", "self"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
}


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
        if self._must_call() and (params.stop or params.stop_token_ids):
            field = "stop" if params.stop else "stop_token_ids"
            raise ApiError(400, f"{field} could cut a forced call. Leave it out.", field)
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
