"""The offline interface, in vLLM's names and shapes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.config.vllm_keywords import as_engine_options
from minivllm.core.engine import EngineCore
from minivllm.core.request import Request
from minivllm.core.step import Event
from minivllm.engine.beam_search import BeamSearch, Hypothesis
from minivllm.engine.generation import OutputBuilder, output_builders
from minivllm.engine.llm_engine import Assembly, assemble
from minivllm.engine.prompts import Prompt, blaming
from minivllm.engine.shared_engine import Call, SharedEngine
from minivllm.errors import InputError
from minivllm.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput, StreamChunk
from minivllm.sampling_params import BeamSearchParams, SamplingParams
from minivllm.text.tokenizer import Message
from minivllm.utils.progress import progress

Params = SamplingParams | Sequence[SamplingParams] | None
Stream = Generator[StreamChunk, None, None]

CLOSED = "This LLM has been closed. Make a new one."


def _as_list(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    several = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    return list(prompts) if several else [prompts]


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
        options = as_engine_options(options)
        if model is not None:
            options["model"] = model
        parts = assemble(EngineConfig.load(config, **options))
        self._open: Assembly | None = parts
        self._config, self._backend = parts.config, parts.backend
        self._shared = SharedEngine(parts.engine)
        self._lock = self._shared.lock

    def close(self) -> None:
        """Frees the weights and the KV pool. Open streams fail, and so does any later call."""
        with self._lock:
            parts, self._open = self._open, None
            if parts:
                self._shared.fail_all(CLOSED)
                parts.close()
        del parts
        from minivllm.runtime.memory import release_memory  # It needs torch.

        release_memory(self._config.device)

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _parts(self) -> Assembly:
        if self._open is None:
            raise InputError(CLOSED)
        return self._open

    @property
    def _engine(self) -> EngineCore:
        return self._parts.engine

    @property
    def config(self) -> EngineConfig:
        """The options in force, with the device, back end, types and sizes that were chosen."""
        return self._config

    @property
    def backend(self) -> str:
        """What runs the model, in words: `cpu back end (avx2, 8 threads)`."""
        return self._backend

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self._parts.tokenizer.inner if self._parts.tokenizer else None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any is refused, none is started."""
        return self._collect(self._prepare(prompts, sampling_params, {}, priority), use_tqdm)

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

    def beam_search(
        self, prompts: Prompt | Sequence[Prompt], params: BeamSearchParams, *, use_tqdm: bool = True
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations of each prompt, as transformers finds them."""
        if not isinstance(params, BeamSearchParams):
            raise InputError("Beam search takes one BeamSearchParams.")
        listed, searches = _as_list(prompts), []
        for index, prompt in enumerate(listed):
            with blaming(index, len(listed)):
                _, tokens, pictures = self._parts.prompts.encode(prompt, {})
                searches.append(BeamSearch(self._engine, tokens, replace(params), pictures))
        with progress("Searching", use_tqdm) as report, self._call() as call:
            with self._shared.changing():
                for search in searches:
                    self._follow(call, search, search.first)
                    self._engine.add(search.first)
            for done in range(len(searches)):
                call.next()
                report(done + 1, len(searches))
            return [
                BeamSearchOutput([self._sequence(found, one.num_prompt) for found in one.best])
                for one in searches
            ]

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Does nothing, and returns False, while requests run."""
        with self._lock:
            if self._engine.idle:
                self._engine.reset()
            return self._engine.idle

    def memory_stats(self) -> dict[str, int]:
        """Bytes of weights and of the KV pool, its blocks by state, and what its processes hold."""
        from minivllm.runtime.memory import process_memory  # It needs torch.

        with self._lock:
            group = self._parts.group
            held = Counter(process_memory("cpu" if group else self.config.device))
            for rank in group.ask("memory") if group else ():
                held.update(rank)
            return self._parts.memory_stats() | dict(held)

    def _prepare(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params,
        template: dict[str, Any],
        priority: Sequence[int] | None = None,
    ) -> list[OutputBuilder]:
        listed = _as_list(prompts)
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(listed)
        )
        if len(each) != len(listed) or not all(isinstance(one, SamplingParams) for one in each):
            raise InputError(
                f"Give one SamplingParams, or one for each of the {len(listed)} prompts."
            )
        if priority is not None and not (
            isinstance(priority, Sequence) and len(priority) == len(listed)
        ):
            raise InputError(f"Give a list with a priority for each of the {len(listed)} prompts.")
        builders = []
        for index, (prompt, one) in enumerate(zip(listed, each, strict=True)):
            with blaming(index, len(listed)):
                text, tokens, pictures = self._parts.prompts.encode(prompt, template)
                own = one if priority is None else replace(one, priority=priority[index])
                request = self._engine.prepare(tokens, own, pictures)
                builders += output_builders(index, request, text, self._parts.tokenizer)
        return builders

    def _collect(self, builders: list[OutputBuilder], show_progress: bool) -> list[RequestOutput]:
        done = 0
        with (
            progress("Generating", show_progress) as report,
            closing(self._run(builders)) as chunks,
        ):
            for chunk in chunks:
                done += chunk.finish_reason is not None
                report(done, len(builders))
        return [one.output for one in builders if one.request.id == one.request.root_id]

    def _run(self, builders: list[OutputBuilder]) -> Stream:
        with self._call() as call:
            with self._shared.changing():
                for builder in builders:
                    call.watch(builder.request, partial(self._add_event, builder))
                    if builder.request.id == builder.request.root_id:
                        self._engine.add(builder.request)
            remaining = len(builders)
            while remaining:
                chunk = call.next()
                remaining -= chunk.finish_reason is not None
                if chunk.token_ids:
                    yield chunk

    def _add_event(self, builder: OutputBuilder, event: Event) -> StreamChunk:
        chunk = builder.add(event)
        if chunk.finish_reason:
            self._parts.end(builder.request)
        return chunk

    def _follow(self, call: Call[BeamSearch], search: BeamSearch, beam: Request) -> None:
        def advance(event: Event) -> BeamSearch | None:
            over = search.advance(event, partial(self._follow, call, search), call.drop)
            return search if over else None

        call.watch(beam, advance)

    def _sequence(self, found: Hypothesis, num_prompt: int) -> BeamSearchSequence:
        tokens, text, added = found.tokens, None, None
        if tokenizer := self._parts.tokenizer:
            shown = tokens[:-1] if found.finish_reason == "stop" else tokens
            text = tokenizer.decode(shown, skip_special_tokens=True)
            added = text[len(tokenizer.decode(tokens[:num_prompt], skip_special_tokens=True)) :]
        self._parts.history.add(num_prompt, len(tokens) - num_prompt)
        ranking = found.logprob, found.score, found.finish_reason
        return BeamSearchSequence(tokens, text, *ranking, tokens[num_prompt:], added)

    @contextmanager
    def _call(self) -> Iterator[Call[Any]]:
        try:
            with Call[Any](self._shared) as call:
                yield call
        finally:
            with self._lock:
                if self._open:
                    self._open.save_history()
