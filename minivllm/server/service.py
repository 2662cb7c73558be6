"""Between the routes and the engine: admits an order, and hands back its tokens."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from minivllm.engine.generation import OutputBuilder, output_builders
from minivllm.engine.llm_engine import Assembly
from minivllm.engine.prompts import Encoded, blaming
from minivllm.outputs import RequestOutput, StreamChunk
from minivllm.server.engine_thread import EngineLoop, Job
from minivllm.server.errors import ApiError
from minivllm.server.grammar import Grammars
from minivllm.server.metrics import Metrics, Registry
from minivllm.server.options import ServerOptions
from minivllm.server.protocol import GenerationRequest, Json
from minivllm.server.router import ReplicaRouter
from minivllm.utils.files import read_text
from minivllm.vision.images import take_images

T = TypeVar("T")

MAX_TEMPLATE_BYTES = 1 << 20
LARGE_BYTES = 128 << 10


def read_template(options: ServerOptions) -> str | None:
    return options.chat_template and read_text(Path(options.chat_template), MAX_TEMPLATE_BYTES)


class Service:
    def __init__(self, replicas: list[Assembly], options: ServerOptions) -> None:
        self.parts = parts = replicas[0]  # They share all but their engines.
        self.options = options
        self.model_name = options.served_model_name or parts.config.model
        self.registry = Registry(self.model_name)
        self.loops = [
            EngineLoop(one, Metrics(self.registry, one, index))
            for index, one in enumerate(replicas)
        ]
        self._router = ReplicaRouter(
            len(replicas), parts.config.tokens_per_block, parts.config.num_kv_blocks or 0
        )
        self.draining = False
        self._slow_lane = ThreadPoolExecutor(1, "large-requests")
        self._image_lane, self._image_turn = ThreadPoolExecutor(1, "images"), asyncio.Lock()
        self._template, limits = read_template(options), parts.engine.limits
        self.grammars = parts.tokenizer and Grammars(
            parts.tokenizer, limits.vocab_size, limits.eos_ids
        )
        self._seats = self._free_seats = (
            len(replicas) * parts.config.max_num_seqs + options.max_queue
        )

    @property
    def failure(self) -> str | None:
        return next((loop.failure for loop in self.loops if loop.failure), None)

    def check_health(self) -> None:
        if self.failure or self.draining:
            raise ApiError(503, self.failure or "The server is shutting down.")

    def _living(self) -> list[int]:
        """While any replica lives it takes requests, although the server is no longer healthy."""
        living = [index for index, loop in enumerate(self.loops) if not loop.failure]
        if self.draining or not living:
            self.check_health()
        return [index for index in living if not self.loops[index].is_stalled] or living

    def check_room(self, sequences: int) -> None:
        self._living()
        if sequences > self._seats:
            message = f"The prompts and n make {sequences:,} sequences, of at most {self._seats:,}."
            raise ApiError(400, message, "prompt")
        if sequences > self._free_seats:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def encode(self, prompt: Json, encoding: Json, limit: int = 0) -> Encoded:
        template = {"chat_template": self._template} if "messages" in prompt else {}
        prompts = self.parts.prompts
        return replace(prompts, max_len=max(limit, prompts.max_len)).encode(
            prompt, encoding | template
        )

    async def aside(self, size: int, work: Callable[[], T], images: bool = False) -> T:
        """Off the event loop. Large requests share one thread, and those with images another, so
        that they delay only each other."""
        lane = self._image_lane if images else self._slow_lane if size > LARGE_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    async def admit(self, order: GenerationRequest, size: int, arrival: float) -> RequestHandle:
        """The caller must close the ticket."""
        seats, abandoned = len(order.prompts) * order.params.n, threading.Event()
        self.check_room(seats)
        self._free_seats -= seats
        images = any(take_images(prompt.get("messages"))[1] for prompt in order.prompts)
        replica = None
        try:
            # In turns, since an image's tiles take tens of megabytes until they are embedded.
            async with self._image_turn if images else nullcontext():
                prompts = await self.aside(
                    size, partial(self._encode_all, order, abandoned), images
                )
                replica = self._router.take(prompts[0].tokens, seats, self._living())
                prepare = partial(self._prepare, order, prompts, replica)
                builders = await self.aside(size, prepare, images)
        except BaseException:
            abandoned.set()
            if replica is not None:
                self._router.release(replica, seats)
            self._free_seats += seats
            raise
        job = Job(builders, arrival, replica)
        self.loops[replica].submit(job)
        return RequestHandle(self, job)

    def release(self, job: Job) -> None:
        self._free_seats += len(job.builders)
        self._router.release(job.replica, len(job.builders))
        self.loops[job.replica].cancel(job)

    def _encode_all(self, order: GenerationRequest, abandoned: threading.Event) -> list[Encoded]:
        prompts = []
        for index, prompt in enumerate(order.prompts):
            if abandoned.is_set() or self.draining:
                raise ApiError(503, "The server is shutting down.")
            with blaming(index, len(order.prompts)):
                encoded = self.encode(prompt, order.encoding)
                prompts.append(
                    encoded._replace(
                        tokens=self.parts.engine.known_tokens(encoded.tokens, "the prompt")
                    )
                )
        return prompts

    def _prepare(
        self, order: GenerationRequest, prompts: list[Encoded], replica: int
    ) -> list[OutputBuilder]:
        builders, engine = [], self.loops[replica].parts.engine
        for index, (text, tokens, pictures) in enumerate(prompts):
            with blaming(index, len(prompts)):
                request = engine.prepare(tokens, order.params, pictures)
                builders += output_builders(index, request, text, self.parts.tokenizer)
        if order.schema is not None:
            if not self.grammars:
                raise ApiError(400, "response_format needs a tokenizer.", "response_format")
            guide = self.grammars.guide(order.schema)
            for builder in builders:
                builder.request.guide = guide.copy()
        return builders


class RequestHandle:
    def __init__(self, service: Service, job: Job) -> None:
        self._service, self._job = service, job
        firsts = (one for one in job.builders if one.request.id == one.request.root_id)
        self.outputs: list[RequestOutput] = [builder.output for builder in firsts]

    async def chunks(self) -> AsyncGenerator[list[StreamChunk], None]:
        """All that have come since the last time."""
        results, remaining = self._job.results, len(self._job.builders)
        while remaining:
            waiting = [await results.get(), *(results.get_nowait() for _ in range(results.qsize()))]
            if chunks := [one for one in waiting if isinstance(one, StreamChunk)]:
                remaining -= sum(chunk.finish_reason is not None for chunk in chunks)
                yield chunks
            for one in waiting:
                if isinstance(one, ApiError):
                    raise one

    async def finish(self) -> None:
        async for _ in self.chunks():
            pass

    def close(self, error: ApiError | None = None) -> None:
        """Aborts what is left."""
        self._service.release(self._job)
        if error:
            self._service.registry.count_error(error)
