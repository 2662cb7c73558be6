"""The life of a prompt: `add_request`, then `step` until it finishes, or `abort`.

The scheduler's `Request` is one sequence. A prompt has one for each of its samples or beams.
"""

import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minivllm.config.resolved import ResolvedConfig
from minivllm.core.engine import EngineCore
from minivllm.core.executor import Executor
from minivllm.core.request import Event
from minivllm.core.request_factory import RequestFactory
from minivllm.engine.generation import Generation
from minivllm.engine.length_history import LengthHistory
from minivllm.engine.prompt_state import PromptState, PromptUpdate
from minivllm.engine.prompts import EncodedPrompt, PromptEncoder
from minivllm.errors import GenerationError, GrammarError, InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.lora.request import LoRARequest
from minivllm.sampling_params import SamplingParams
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.logs import explain

if TYPE_CHECKING:
    from minivllm.text.grammar import GrammarCompiler

logger = logging.getLogger(__name__)

Listener = Callable[[PromptUpdate], None]


@dataclass(eq=False)
class LLMEngine:
    """Owns every open prompt, and releases each exactly once. `create_engine` makes one.

    It is for one thread at a time. `LLM` adds a lock, and the server a thread and queues.
    """

    config: ResolvedConfig
    checkpoint: Checkpoint
    encoder: PromptEncoder
    factory: RequestFactory
    core: EngineCore
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)  # From the model, if asked.
    closed: bool = False
    _open: dict[int, tuple[PromptState, Listener]] = field(default_factory=dict)  # By root id.
    _history: LengthHistory = field(default_factory=LengthHistory)  # Lengths not yet saved.
    _adapters: dict[tuple[int, str], bytes] = field(default_factory=dict)  # By id and path.

    def load_adapter(self, request: LoRARequest) -> bytes:
        """Loads an adapter on first use, and returns the digest that `prepare` takes."""
        from minivllm.loader.adapter import read_adapter
        from minivllm.runtime.model_runner import ModelRunner

        key = request.lora_int_id, str(request.lora_path)
        if key not in self._adapters:
            self.config.check_lora()
            if self.factory.pools:
                raise InputError("Adapters do not run on an embedding or rerank model. Merge it.")
            try:
                adapter = read_adapter(key[1], self.checkpoint.spec, self.config.max_lora_rank)
            except InputError as error:
                raise InputError(f"Cannot load the adapter {request.lora_name}. {error}") from None
            self.executor.collective_rpc(ModelRunner.add_adapter, adapter, slow=True)
            self._adapters[key] = adapter.digest
        return self._adapters[key]

    def prepare(
        self,
        prompt: EncodedPrompt,
        params: SamplingParams,
        index: int = 0,
        adapter: bytes | None = None,
    ) -> Generation:
        """Checks a request, and starts nothing. Any thread may call this."""
        root = self.factory.create(prompt.tokens, params, prompt.encode_images, adapter)
        if root.params.structured_outputs:
            grammar = self._grammars.compile(root.params.structured_outputs)
            for sequence in (root, *root.forks):
                sequence.grammar = grammar.copy()
        return Generation(index, root, prompt.text, self.tokenizer)

    def add_request(self, state: PromptState, listener: Listener) -> None:
        """`listener` gets each output, the last of which is `finished`, unless this is aborted."""
        self._open[state.root.id] = state, listener
        try:
            self.core.add(state.root)
        except Exception as error:  # An extension's policy ranks the request, and may fail on it.
            self.abort(state)
            failure = GenerationError(explain(error))
            listener(PromptUpdate(state.root, self.core.clock(), finished=True, error=failure))

    def step(self) -> None:
        """Runs one batch, and tells the listeners. If it raises, `reset` or stop using it."""
        events = self.core.step()
        with self.core.observer.phase("detokenise"):
            for event in events:
                # An earlier event of this step may have ended the prompt.
                if event.request.root_id in self._open:
                    self._deliver(event)

    def abort(self, state: PromptState) -> None:
        """Frees all that a prompt holds. It does nothing if the prompt is no longer open."""
        if self._open.pop(state.root.id, None):
            for request in state.sequences():
                self.core.abort(request)

    def reset(self, error: Exception | None = None) -> None:
        """Fails every open request, and empties the cache. It trusts no state of the scheduler."""
        error = error or GenerationError("The engine was reset.")
        self.core.reset()
        while self._open:
            _, (state, listener) = self._open.popitem()
            listener(PromptUpdate(state.root, self.core.clock(), finished=True, error=error))

    def close(self) -> None:
        self.closed = True
        self.save_history()
        self.core.close()
        self.encoder = replace(self.encoder, image_encoder=None)  # It holds weights too.

    def _deliver(self, event: Event) -> None:
        request = event.request
        state, listener = self._open[request.root_id]
        output = PromptUpdate(request, event.time)
        if event.error:
            output.error = GenerationError(event.error)
        elif request.grammar and request.grammar.error:
            output.error = GrammarError(f"The schema cannot be followed: {request.grammar.error}.")
        else:
            try:
                output.chunk = state.update(event)
            except Exception as error:  # A fault in one prompt's text must not fail the others.
                output.error = GenerationError(explain(error))

        if output.chunk and output.chunk.finish_reason and not event.finish_reason:
            self.core.abort(request)  # It ends at a stop string, which the scheduler cannot see.
        if output.error:
            self.abort(state)
        elif state.finished:
            del self._open[request.root_id]
            for length in state.output_lengths():
                self._history.add(state.root.num_prompt, length)
        output.finished = bool(output.error) or state.finished
        if output.chunk or output.finished:
            listener(output)

    @property
    def num_open_requests(self) -> int:
        return len(self._open)

    @property
    def executor(self) -> Executor:
        return self.core.executor

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.encoder.tokenizer

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from minivllm.text.grammar import GrammarCompiler

        if not self.tokenizer:
            raise GrammarError("Structured output needs a tokenizer, and the model has none.")
        return GrammarCompiler(self.tokenizer, self.factory.vocab_size, self.factory.eos_ids)

    def describe(self) -> str:
        return f"{self.config.backend} back end ({self.executor.describe()})"

    def memory_stats(self) -> dict[str, int]:
        scheduler = self.core.scheduler
        block_bytes = self.executor.block_bytes * len(scheduler.kv.groups)
        live = [*scheduler.running.values(), *scheduler.retained.values()]
        states = scheduler.kv.states
        held, cached = (
            (states.num_held_blocks(live), states.num_cached_blocks()) if states else (0, 0)
        )
        return {
            "weight_bytes": self.executor.weight_bytes,
            "kv_cache_bytes": self.config.num_kv_blocks * block_bytes,
            "block_bytes": block_bytes,
            **scheduler.kv.count_blocks(live),
            "state_bytes": scheduler.kv.blocks_per_state * self.executor.block_bytes,
            "owned_state_bytes": held * self.executor.block_bytes,
            "cached_state_bytes": cached * self.executor.block_bytes,
            "running_requests": len(scheduler.running),
            "waiting_requests": len(scheduler.waiting),
        }

    def hide_stored_kv(self) -> None:
        """For a benchmark's repeat, which must not hit what an earlier one put in the KV store."""
        if self.core.connector:
            self.core.connector.namespace = secrets.token_bytes(32)

    def save_history(self) -> None:
        if self.config.length_history and self._history.lengths:
            try:
                self._history.move_to(Path(self.config.length_history))
            except (OSError, InputError) as error:  # The outputs matter more than their lengths.
                logger.warning("The length history was not saved: %s", error)
