"""The offline interface, in vLLM's names and shapes."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from minivllm.assembly import assemble
from minivllm.config import EngineConfig
from minivllm.core.step import Event
from minivllm.outputs import GenerationError, RequestOutput, StreamChunk
from minivllm.progress import progress
from minivllm.sampling_params import SamplingParams
from minivllm.text.output_builder import OutputBuilder
from minivllm.text.tokenizer import Message, Tokenizer

# Text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": conversation}.
Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Stream = Generator[StreamChunk, None, None]

# Keywords of vLLM scripts, with the values that ask for nothing that we lack.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "trust_remote_code": (True, False),  # No model that we run needs its repository's code.
    "disable_log_stats": (True, False),
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "quantization": (None,),
    "seed": (None,),
}


class LLM:
    """A model and its engine. Calls from several threads, and open streams, share its batches.

    The keywords are the fields of `EngineConfig`, and override those of `config`: a YAML file or
    an `EngineConfig`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: EngineConfig | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        options = {
            name: value for name, value in options.items() if value not in _HARMLESS.get(name, ())
        }
        if model is not None:
            options["model"] = model
        self._parts = assemble(EngineConfig.load(config, **options))
        self._engine = self._parts.engine
        self._lock = threading.RLock()
        # By request id: its builder, and the queue of the call that is waiting for it.
        self._open: dict[int, tuple[OutputBuilder, deque[StreamChunk | GenerationError]]] = {}

    @property
    def config(self) -> EngineConfig:
        """The options in force, with the device, back end, types and sizes that were chosen."""
        return self._parts.config

    @property
    def backend(self) -> str:
        """What runs the model, in words: `cpu back end (avx2, 8 threads)`."""
        return self._parts.backend

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self._parts.tokenizer.inner if self._parts.tokenizer else None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any is refused, none is started."""
        return self._collect(self._prepare(prompts, sampling_params, {}), use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list, through the model's chat template."""
        several = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        prompts = [{"messages": one} for one in (messages if several else [messages])]
        template = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        return self._collect(self._prepare(prompts, sampling_params, template), use_tqdm)

    def stream(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> Stream:
        """Yields text as it is made. Closing the stream aborts its requests."""
        return self._run(self._prepare(prompts, sampling_params, {}))

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Does nothing, and returns False, while requests run."""
        with self._lock:
            if self._engine.idle:
                self._engine.reset()
            return self._engine.idle

    def memory_stats(self) -> dict[str, int]:
        """Bytes of weights and of the KV pool, its blocks by state, and what the process holds."""
        from minivllm.runtime.memory import process_memory  # It needs torch.

        with self._lock:
            return self._parts.memory_stats() | process_memory(self.config.device)

    def _prepare(
        self, prompts: Prompt | Sequence[Prompt], params: Params, template: dict[str, Any]
    ) -> list[OutputBuilder]:
        several = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
        listed: list[Any] = list(prompts) if several else [prompts]
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(listed)
        )
        if len(each) != len(listed) or not all(isinstance(one, SamplingParams) for one in each):
            raise ValueError(
                f"Give one SamplingParams, or one for each of the {len(listed)} prompts."
            )
        builders = []
        for index, (prompt, one) in enumerate(zip(listed, each, strict=True)):
            try:
                text, tokens = self._encode(prompt, template)
                request = self._engine.prepare(tokens, one)
                builders.append(OutputBuilder(index, request, text, self._parts.tokenizer))
            except ValueError as error:
                if len(listed) == 1:
                    raise
                raise ValueError(f"Prompt {index + 1} of {len(listed)}: {error}") from None
        return builders

    def _encode(self, prompt: Any, template: dict[str, Any]) -> tuple[str | None, Iterable[int]]:
        match prompt:
            case {"prompt_token_ids": Iterable() as ids}:
                return prompt.get("prompt"), ids.tolist() if hasattr(ids, "tolist") else ids
            case str(text) | {"prompt": str(text)}:
                return text, self._tokenizer().encode(text)
            case {"messages": messages}:
                options = {"add_generation_prompt": True} | template
                return self._tokenizer().encode_chat(messages, **options)
        raise ValueError(
            'A prompt is text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": list}.'
        )

    def _tokenizer(self) -> Tokenizer:
        if self._parts.tokenizer is None:
            raise ValueError(
                f"{self.config.model} has no tokenizer. Add its tokenizer.json, or give prompts as "
                '{"prompt_token_ids": [1, 2, 3]}, in Python or in a --file of JSON Lines.'
            )
        return self._parts.tokenizer

    def _collect(self, builders: list[OutputBuilder], show_progress: bool) -> list[RequestOutput]:
        done = 0
        with (
            progress("Generating", show_progress) as report,
            closing(self._run(builders)) as chunks,
        ):
            for chunk in chunks:
                done += chunk.finish_reason is not None
                report(done, len(builders))
        return [builder.output for builder in builders]

    def _run(self, builders: list[OutputBuilder]) -> Stream:
        queue: deque[StreamChunk | GenerationError] = deque()
        remaining = len(builders)
        try:
            with self._lock:
                for builder in builders:
                    self._open[builder.request.id] = builder, queue
                    self._engine.add(builder.request)
            while remaining:
                while not queue:
                    with self._lock:
                        if not queue:
                            self._step()
                chunk = queue.popleft()
                if isinstance(chunk, GenerationError):
                    raise chunk
                remaining -= chunk.finish_reason is not None
                if chunk.token_ids:
                    yield chunk
        finally:
            with self._lock:
                for builder in builders:
                    self._open.pop(builder.request.id, None)
                    self._engine.abort(builder.request)

    def _step(self) -> None:
        try:
            events = self._engine.step()
            with self._engine.observer.phase("detokenise"):
                for event in events:
                    self._deliver(event)
        except BaseException as error:
            # Ctrl-C can strike between any two lines, so none of the engine's state is trusted.
            self._engine.reset()
            for _, queue in self._open.values():
                queue.append(
                    GenerationError(f"A step that this request shared ended in {error!r}.")
                )
            self._open.clear()
            raise

    def _deliver(self, event: Event) -> None:
        if event.request_id not in self._open:  # Its stream was collected during the step.
            return
        builder, queue = self._open[event.request_id]
        chunk = builder.add(event)
        queue.append(GenerationError(event.error) if event.error else chunk)
        if chunk.finish_reason:
            self._engine.abort(builder.request)  # Already over, unless a stop string ended it.
