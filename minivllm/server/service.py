"""Between the routes and the engines: admits a request, and hands back its tokens."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from minivllm.config.server_options import ServerOptions
from minivllm.engine.generation import Generation
from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.pooling import PoolingInputs
from minivllm.engine.prompts import EncodedPrompt, naming_prompt
from minivllm.errors import GrammarError, InputError
from minivllm.lora.request import LoRARequest
from minivllm.outputs import RequestOutput, StreamChunk
from minivllm.sampling_params import SamplingParams
from minivllm.server.engine_thread import EngineThread, Submission
from minivllm.server.errors import ApiError
from minivllm.server.metrics import EngineMetrics, Registry
from minivllm.server.protocol import GenerationRequest
from minivllm.server.request_body import Json
from minivllm.server.router import ReplicaRouter
from minivllm.text.chat_formats import ChatFormat
from minivllm.text.tool_prompt import with_tools
from minivllm.vision.images import take_images

T = TypeVar("T")

LARGE_BODY_BYTES = 128 << 10


@dataclass
class RequestHandle:
    """An admitted request. `close` aborts what is left of it, and gives back its slots."""

    submission: Submission
    close: Callable[[], None]

    @property
    def outputs(self) -> list[RequestOutput]:
        return [generation.output for generation in self.submission.generations]

    async def chunks(self) -> AsyncGenerator[list[StreamChunk], None]:
        """Each time, yields all the chunks that have come since the last."""
        queue = self.submission.outputs
        num_unfinished = len(self.submission.generations)
        while num_unfinished:
            outputs = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            num_unfinished -= sum(output.finished for output in outputs)
            if chunks := [output.chunk for output in outputs if output.chunk]:
                yield chunks
            for error in (output.error for output in outputs if output.error):
                if isinstance(error, InputError):  # Only a grammar finds a fault this late.
                    raise ApiError(400, str(error), "response_format")
                raise error if isinstance(error, ApiError) else ApiError(500, str(error))

    async def wait(self) -> None:
        async for _ in self.chunks():
            pass


class Service:
    def __init__(
        self, replicas: list[LLMEngine], options: ServerOptions, chat_template: str | None
    ) -> None:
        self.engine = engine = replicas[0]  # Its model, tokenizer and limits stand for all.
        self.options = options
        names = options.served_model_name or engine.config.model
        self.model_names = [names] if isinstance(names, str) else names
        self.model_name = self.model_names[0]  # As in vLLM, replies and metrics have the first.
        self.adapters = self._load_adapters(replicas)
        self.registry = Registry(self.model_name)
        self.threads = [
            EngineThread(replica, EngineMetrics(self.registry, replica, index))
            for index, replica in enumerate(replicas)
        ]
        self.draining = False
        # Each sample of each prompt takes a slot, from its arrival until its reply has ended.
        self.num_slots = len(replicas) * engine.config.max_num_seqs + options.max_queue
        self.free_slots = self.num_slots
        self._chat_template = chat_template
        self.chat_format = ChatFormat.choose(
            engine.tokenizer,
            chat_template,
            bool(engine.encoder.image_encoder),
            options.tool_call_parser,
            options.reasoning_parser,
        )
        cached_blocks = engine.config.num_kv_blocks if engine.config.enable_prefix_caching else 0
        self._router = ReplicaRouter(len(replicas), engine.config.block_size, cached_blocks)
        self._large_body_thread = ThreadPoolExecutor(1, "large-requests")
        self._image_thread = ThreadPoolExecutor(1, "images")
        self._image_lock = asyncio.Lock()

    def _load_adapters(self, replicas: list[LLMEngine]) -> dict[str, bytes]:
        """The digest of each, by its name."""
        adapters = {}
        for number, module in enumerate(self.options.lora_modules or (), start=1):
            name, path = module.split("=", 1)
            if name in self.model_names:
                raise InputError(f"{name} names both the model and an adapter. Rename one.")
            for replica in replicas:
                adapters[name] = replica.load_adapter(LoRARequest(name, number, path))
        return adapters

    def name_in_reply(self, model: str) -> str:
        return model if model in self.adapters else self.model_name

    @property
    def failure(self) -> str | None:
        return next((thread.failure for thread in self.threads if thread.failure), None)

    def check_health(self) -> None:
        if self.failure or self.draining:
            raise ApiError(503, self.failure or "The server is shutting down.")

    def check_slots(self, count: int) -> None:
        self._live_replicas()
        if count > self.num_slots:
            message = f"The request makes {count:,} sequences, of at most {self.num_slots:,}."
            raise ApiError(400, f"{message} Split it, or raise --max-queue.", "prompt")
        if count > self.free_slots:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    async def admit(
        self, request: GenerationRequest, body_size: int, arrival: float
    ) -> RequestHandle:
        """Tokenises a request and queues it on a replica. The caller must close the handle."""
        self.engine.factory.check_generates()
        request.set_defaults(self.engine.sampling_defaults)
        prompts = request.prompts()
        params = request.sampling_params()
        num_sequences = len(prompts) * params.n
        # The stack gives back all that was taken: at once on any error, or else with the handle.
        with ExitStack() as taken:
            taken.enter_context(self._slots(num_sequences))
            abandoned = threading.Event()
            taken.callback(abandoned.set)
            has_images = any(take_images(prompt.get("messages"))[1] for prompt in prompts)
            # Requests with images take turns, since their tiles take tens of megabytes.
            async with self._image_lock if has_images else nullcontext():
                encode = partial(self._encode_all, prompts, request.encoding_options(), abandoned)
                encoded = await self.run_in_thread(encode, body_size, has_images)
                params = request.adapt(params, self.chat_format, encoded[0].text or "")
                route = self._router.route(encoded[0].tokens, num_sequences, self._live_replicas())
                replica = taken.enter_context(route)
                thread = self.threads[replica]
                prepare = partial(self._prepare, thread.engine, encoded, params, request)
                generations = await self.run_in_thread(prepare, body_size, has_images)
            submission = Submission(generations, arrival)
            thread.submit(submission)
            taken.callback(thread.abort, submission)
            # The engine appends the answer to this list.
            taken.callback(self._router.remember, replica, generations[0].root.tokens)
            return RequestHandle(submission, close=taken.pop_all().close)

    async def admit_pooling(
        self,
        encode: Callable[[], PoolingInputs],
        num_sequences: int,
        priority: int,
        client: str,
        body_size: int,
        arrival: float,
    ) -> RequestHandle:
        """`admit`, for embeddings and scores."""
        with ExitStack() as taken:
            taken.enter_context(self._slots(num_sequences))
            inputs = await self.run_in_thread(encode, body_size)
            route = self._router.route(inputs.tokens[0].ids, num_sequences, self._live_replicas())
            thread = self.threads[taken.enter_context(route)]
            prepare = partial(inputs.prepare, thread.engine, priority, client)
            submission = Submission(await self.run_in_thread(prepare, body_size), arrival)
            thread.submit(submission)
            taken.callback(thread.abort, submission)
            return RequestHandle(submission, close=taken.pop_all().close)

    def encode(self, prompt: Json, options: Json, min_limit: int = 0) -> EncodedPrompt:
        encoder = self.engine.encoder
        if "messages" in prompt:
            options = options | {"chat_template": self._chat_template}
        if "tools" in options:
            messages, tools = with_tools(prompt["messages"], options["tools"], self.chat_format)
            prompt, options = {"messages": messages}, options | {"tools": tools}
        return replace(encoder, max_len=max(min_limit, encoder.max_len)).encode(prompt, options)

    async def run_in_thread(
        self, work: Callable[[], T], body_size: int, has_images: bool = False
    ) -> T:
        """Large requests share a thread, as do those with images, to delay only each other."""
        executor = self._large_body_thread if body_size > LARGE_BODY_BYTES else None
        if has_images:
            executor = self._image_thread
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    @contextmanager
    def _slots(self, count: int) -> Iterator[None]:
        self.check_slots(count)
        self.free_slots -= count
        try:
            yield
        finally:
            self.free_slots += count

    def _live_replicas(self) -> list[int]:
        """While any replica lives it takes requests, although the server is no longer healthy."""
        alive = [index for index, thread in enumerate(self.threads) if not thread.failure]
        if self.draining or not alive:
            self.check_health()
        return [index for index in alive if not self.threads[index].is_stalled] or alive

    def _encode_all(
        self, prompts: list[Json], options: Json, abandoned: threading.Event
    ) -> list[EncodedPrompt]:
        results = []
        for index, prompt in enumerate(prompts):
            if abandoned.is_set() or self.draining:
                raise ApiError(503, "The server is shutting down.")
            with naming_prompt(index, len(prompts)):
                encoded = self.encode(prompt, options)
                tokens = self.engine.factory.check_tokens(encoded.tokens, "the prompt")
                results.append(encoded._replace(tokens=tokens))
        return results

    def _prepare(
        self,
        engine: LLMEngine,
        prompts: list[EncodedPrompt],
        params: SamplingParams,
        request: GenerationRequest,
    ) -> list[Generation]:
        adapter = self.adapters.get(request.model)
        generations = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                try:
                    generations.append(engine.prepare(prompt, params, index, adapter))
                except GrammarError as error:
                    raise ApiError(400, str(error), request.grammar_field) from None
        return generations
