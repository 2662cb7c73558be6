"""The offline interface, in vLLM's names and shapes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.config.vllm_keywords import as_engine_options
from minivllm.engine.beam_search import BeamSearch
from minivllm.engine.create import create_engine
from minivllm.engine.generation import Generation
from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.pooling import Pairs, embedding_inputs
from minivllm.engine.prompt_state import PromptState
from minivllm.engine.prompts import Prompt, naming_prompt
from minivllm.engine.shared_engine import SharedEngine
from minivllm.errors import InputError
from minivllm.lora.request import LoRARequest
from minivllm.outputs import (
    BeamSearchOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    StreamChunk,
)
from minivllm.sampling_params import BeamSearchParams, PoolingParams, SamplingParams
from minivllm.text.chat import Message
from minivllm.utils.progress import progress

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Stream = Generator[StreamChunk, None, None]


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
        if model is not None:
            options["model"] = model
        options = as_engine_options(options)
        engine = create_engine(EngineConfig.load(config, **options), may_pool=True)
        self._config = engine.config
        self._backend = engine.describe()
        self._shared = SharedEngine(engine)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any is refused, none is started."""
        generations = self._prepare(prompts, sampling_params, lora_request, priority=priority)
        self._run_to_end(generations, "Generating", use_tqdm)
        return [generation.output for generation in generations]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list, through the model's chat template."""
        first = messages[0] if isinstance(messages, Sequence) and messages else None
        conversations = messages if isinstance(first, list | tuple) else [messages]
        prompts = [{"messages": conversation} for conversation in conversations]
        template_options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        generations = self._prepare(prompts, sampling_params, lora_request, template_options)
        self._run_to_end(generations, "Generating", use_tqdm)
        return [generation.output for generation in generations]

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
    ) -> Stream:
        """Yields text as it is made. Closing the stream aborts its requests."""
        return self._stream(self._prepare(prompts, sampling_params, lora_request))

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: Loras = None,
        *,
        use_tqdm: bool = True,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations of each prompt, as transformers finds them."""
        if not isinstance(params, BeamSearchParams):
            raise InputError("Beam search takes one BeamSearchParams.")
        engine = self._engine
        prompt_list = _as_list(prompts)
        adapters = self._load_adapters(lora_request, len(prompt_list))
        searches = []
        for index, prompt in enumerate(prompt_list):
            with naming_prompt(index, len(prompt_list)):
                encoded = engine.encoder.encode(prompt, options={})
                request = encoded, replace(params), adapters[index]
                searches.append(BeamSearch(engine.core, engine.factory, *request))
        self._run_to_end(searches, "Searching", use_tqdm)
        return [search.output(engine.tokenizer) for search in searches]

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """An embedding for each prompt, in order. If any is refused, none is started."""
        params = _pooling_params(pooling_params, truncate_prompt_tokens)
        states = embedding_inputs(self._engine, _as_list(prompts), params).prepare(self._engine)
        self._run_to_end(states, "Embedding", use_tqdm)
        return [
            EmbeddingRequestOutput(
                str(state.root.id),
                EmbeddingOutput(state.vector.tolist()),
                state.prompt_token_ids,
                state.root.num_cached_tokens,
            )
            for state in states
        ]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
    ) -> list[ScoringRequestOutput]:
        """A score for each document of `data_2`, against one query or against its own."""
        params = _pooling_params(pooling_params, truncate_prompt_tokens)
        pairs = Pairs(self._engine, _as_list(data_1), _as_list(data_2))
        states = pairs.inputs(params).prepare(self._engine)
        self._run_to_end(states, "Scoring", use_tqdm)
        return [
            ScoringRequestOutput(
                str(parts[-1].root.id),
                ScoringOutput(score),
                [token for part in parts for token in part.prompt_token_ids],
                sum(part.root.num_cached_tokens for part in parts),
            )
            for score, parts in pairs.scores(states)
        ]

    @property
    def config(self) -> EngineConfig:
        """The options in force, with the device, back end, types and sizes that were chosen."""
        return self._config

    @property
    def backend(self) -> str:
        """What runs the model, in words: `cpu back end (avx2, 8 threads)`."""
        return self._backend

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of a call that gives none: with `generation_config="auto"`, the model's own."""
        return SamplingParams(**self._engine.sampling_defaults)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self._engine.tokenizer.inner if self._engine.tokenizer else None

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. Does nothing, and returns False, while requests run."""
        with self._shared.lock:
            if self._engine.core.idle:
                self._engine.reset()
            return self._engine.core.idle

    def memory_stats(self) -> dict[str, int]:
        """Bytes of weights and of the KV pool, its blocks by state, and what its processes hold."""
        from minivllm.runtime.memory import process_memory
        from minivllm.runtime.model_runner import ModelRunner

        with self._shared.lock:
            totals = Counter(process_memory("cpu") if self._config.has_workers else {})
            for rank_memory in self._engine.executor.collective_rpc(ModelRunner.process_memory):
                totals.update(rank_memory)
            return self._engine.memory_stats() | totals

    def close(self) -> None:
        """Frees the weights and the KV pool. Open streams fail, and so does any later call."""
        from minivllm.runtime.memory import release_memory

        self._shared.close()
        release_memory(self._config.device)

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> LLMEngine:
        return self._shared.engine

    def _prepare(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params,
        loras: Loras = None,
        template_options: dict[str, Any] | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[Generation]:
        self._engine.factory.check_generates()
        prompt_list = _as_list(prompts)
        count = len(prompt_list)
        if not isinstance(params, Sequence):
            params = [params or self.get_default_sampling_params()] * count
        if len(params) != count or not all(isinstance(item, SamplingParams) for item in params):
            raise InputError(f"Give one SamplingParams, or one for each of the {count} prompts.")
        if priority is not None and not (isinstance(priority, Sequence) and len(priority) == count):
            raise InputError(f"Give a list with a priority for each of the {count} prompts.")
        adapters = self._load_adapters(loras, count)
        generations = []
        for index, (prompt, sampling) in enumerate(zip(prompt_list, params, strict=True)):
            with naming_prompt(index, count):
                if priority is not None:
                    sampling = replace(sampling, priority=priority[index])
                encoded = self._engine.encoder.encode(prompt, template_options or {})
                generations.append(self._engine.prepare(encoded, sampling, index, adapters[index]))
        return generations

    def _load_adapters(self, loras: Loras, count: int) -> list[bytes | None]:
        if loras is None:
            return [None] * count
        each = loras if isinstance(loras, Sequence) else [loras] * count
        if len(each) != count or not all(isinstance(one, LoRARequest | None) for one in each):
            raise InputError(f"Give one LoRARequest, or one for each of the {count} prompts.")
        with self._shared.lock:
            return [self._engine.load_adapter(one) if one else None for one in each]

    def _run_to_end(self, states: Sequence[PromptState], label: str, use_tqdm: bool) -> None:
        num_finished = 0
        with (
            progress(label, use_tqdm, unit="requests") as report,
            closing(self._shared.run(states)) as outputs,
        ):
            for output in outputs:
                if output.finished:
                    num_finished += 1
                report(num_finished, len(states))

    def _stream(self, generations: list[Generation]) -> Stream:
        with closing(self._shared.run(generations)) as outputs:
            yield from (output.chunk for output in outputs if output.chunk)


def _pooling_params(params: PoolingParams | None, truncate: int | None) -> PoolingParams:
    if not isinstance(params, PoolingParams | None):
        raise InputError("pooling_params is one PoolingParams, for all the inputs.")
    params = replace(params or PoolingParams())  # The copy is checked.
    return params if truncate is None else replace(params, truncate_prompt_tokens=truncate)


def _as_list(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    is_several = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    return list(prompts) if is_several else [prompts]
