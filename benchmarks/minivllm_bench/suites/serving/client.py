"""Sends requests to a server at their arrival times, and records when each token comes."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp

from minivllm.errors import InputError
from minivllm.utils.progress import ProgressCallback
from minivllm_bench.driver.jobs import Job, Timing
from minivllm_bench.suites.serving.connections import CLIENT_ERRNOS, Connections
from minivllm_bench.suites.serving.endpoint import Endpoint, Json, error_message
from minivllm_bench.suites.serving.events import Event, EventParser
from minivllm_kernels.shapes import ceil_div

LAG_PROBE_SECONDS = 0.05
_DELTA_TEXT_KEYS = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # From JSON of the wrong shape.


@dataclass
class ClientRun:
    """One pass over some jobs. Times are in seconds from its start."""

    endpoint: Endpoint
    timings: list[Timing] = field(default_factory=list)
    duration: float = 0.0
    cpu_share: float = 0.0  # The client's use of one core, which is all that it can use.
    loop_lags: list[float] = field(default_factory=list)  # How late the event loop woke up.
    token_count_sources: set[str] = field(default_factory=set)
    num_queued: int = 0  # Requests that waited for the client to have a connection to spare.
    num_resent: int = 0
    _num_done: int = 0
    _client_fault: str | None = None

    async def send_all(
        self, jobs: Sequence[Job], concurrency: int | None, report: ProgressCallback
    ) -> None:
        options = self.endpoint.options
        bodies = [self.endpoint.body(job, row) for row, job in enumerate(jobs)]
        # For each free concurrency slot, the time at which it became free.
        self._free_slots = asyncio.Queue[float]()
        for _ in range(min(concurrency or len(jobs), len(jobs))):
            self._free_slots.put_nowait(0.0)
        self._start = time.perf_counter()
        cpu_start = time.process_time()
        async with Connections(options.headers, options.timeout) as connections:
            monitor = asyncio.create_task(self._monitor(report, len(jobs)))
            async with asyncio.TaskGroup() as tasks:
                for job, body in zip(jobs, bodies, strict=True):
                    await asyncio.sleep(max(0, job.arrival - self._now()))
                    admitted = max(job.arrival, await self._free_slots.get())
                    if self._client_fault:
                        break
                    timing = Timing(len(job.prompt), job.output_len, job.arrival, admitted, 0)
                    self.timings.append(timing)
                    tasks.create_task(self._send(connections, body, timing))
            monitor.cancel()
        if self._client_fault:
            raise InputError(
                f"The client, not the server, could not connect ({self._client_fault}). "
                "Set a lower --max-concurrency."
            )
        self.num_queued = connections.num_queued
        self.num_resent = connections.num_resent
        self.cpu_share = (time.process_time() - cpu_start) / self._now()

    def _now(self) -> float:
        return time.perf_counter() - self._start

    async def _monitor(self, report: ProgressCallback, num_jobs: int) -> None:
        while True:
            due = self._now() + LAG_PROBE_SECONDS
            await asyncio.sleep(LAG_PROBE_SECONDS)
            self.loop_lags.append(self._now() - due)
            report(self._num_done, num_jobs)

    async def _send(self, connections: Connections, body: bytes, timing: Timing) -> None:
        def mark_submitted() -> None:
            timing.submitted = self._now()

        stream = ResponseStream(self.endpoint)
        parser = EventParser()
        mark_submitted()
        try:
            async with await connections.post(self.endpoint.url, body, mark_submitted) as reply:
                if reply.status != 200:
                    raise InputError(f"HTTP {reply.status}: {error_message(await reply.read())}")
                async for piece in reply.content.iter_any():
                    for event in parser.feed(piece, self._now()):
                        stream.add_event(event)
                for event in parser.close(self._now()):
                    stream.add_event(event)
            self.token_count_sources.add(stream.finish(timing, self._now()))
        except InputError as error:
            timing.error = str(error)
        except (aiohttp.ClientError, TimeoutError, *_MALFORMED) as error:
            timing.error = f"{type(error).__name__}: {error}"
            if isinstance(error, OSError) and error.errno in CLIENT_ERRNOS:
                self._client_fault = os.strerror(error.errno)
        self.duration = self._now()
        self._free_slots.put_nowait(self.duration)
        self._num_done += 1


@dataclass
class ResponseStream:
    """One response's events. A chunk may hold any number of tokens, so `usage` counts them."""

    endpoint: Endpoint
    # For each chunk that has tokens: its time, and the tokens so far if the server said.
    chunks: list[tuple[float, int | None]] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    has_finish_reason: bool = False

    def add_event(self, event: Event) -> None:
        if event.type == b"error":
            raise InputError(f"An error in the stream: {error_message(event.data)}")
        # Events of other types are pings and the like, unless they hold a chunk.
        is_chunk = event.type == b"message" or b'"choices"' in event.data
        if not is_chunk or event.data.strip() in (b"", b"[DONE]"):
            return
        chunk = json.loads(event.data.decode(errors="replace"))
        if chunk.get("error") or not ("choices" in chunk or "usage" in chunk):
            raise InputError(f"An error in the stream: {error_message(event.data)}")
        usage = chunk.get("usage") or {}
        for choice in chunk.get("choices") or ():
            self.has_finish_reason |= bool(choice.get("finish_reason"))
            if self._has_tokens(choice, usage.get("completion_tokens")):
                self.chunks.append((event.time, usage.get("completion_tokens")))
        self.usage = usage or self.usage

    def _has_tokens(self, choice: Json, num_tokens: int | None) -> bool:
        delta = choice.get("delta")
        texts = [choice.get("text")] if delta is None else map(delta.get, _DELTA_TEXT_KEYS)
        if any(texts):
            return True
        if num_tokens is not None:
            return num_tokens > (self.usage.get("completion_tokens") or 0)
        if choice.get("finish_reason"):
            return False
        # Empty text is a token that is part of a character, but a chat's first chunk is its role.
        return delta is None or (bool(self.chunks) and "content" in delta)

    def finish(self, timing: Timing, now: float) -> str:
        """Fills in and checks the timing. Returns what its tokens were counted by."""
        if not self.has_finish_reason:
            raise InputError("The stream ended with no finish_reason.")
        timing.token_times, source = self._token_times(now)

        num_prompt = self.usage.get("prompt_tokens", timing.input_len)
        if self.endpoint.is_chat:
            timing.input_len = num_prompt
        elif num_prompt - timing.input_len not in (0, 1):  # A server may add a BOS token.
            raise InputError(
                f"Sent {timing.input_len} prompt tokens and the server counted {num_prompt}."
            )
        details = self.usage.get("prompt_tokens_details") or {}
        timing.cached_tokens = details.get("cached_tokens") or 0

        num_tokens = len(timing.token_times)
        if not num_tokens or (self.endpoint.options.ignore_eos and num_tokens != timing.asked_len):
            raise InputError(
                f"Asked for {timing.asked_len} tokens and got {num_tokens}, by {source}. "
                "If the server has no ignore_eos, add --no-ignore-eos."
            )
        return source

    def _token_times(self, now: float) -> tuple[list[float], str]:
        times = [chunk_time for chunk_time, _ in self.chunks]
        totals = [total for _, total in self.chunks if total is not None]
        num_tokens = self.usage.get("completion_tokens")
        if num_tokens is None:
            return times, "chunks, as the server gave no usage"
        if totals and len(totals) == len(times) and totals[-1] == num_tokens:
            token_times: list[float] = []
            for chunk_time, total in zip(times, totals, strict=True):
                token_times += [chunk_time] * (total - len(token_times))
            return token_times, "the server's usage in each chunk"
        # Only the total is known, so the tokens are spread evenly from the first chunk to the last.
        times = times or [now]
        indices = [ceil_div(i * (len(times) - 1), num_tokens - 1 or 1) for i in range(num_tokens)]
        return [times[index] for index in indices], "the server's usage at the end"
