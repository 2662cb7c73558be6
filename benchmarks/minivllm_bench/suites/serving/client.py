"""Sends requests to a server at their arrival times, and records when each token comes."""

import asyncio
import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import aiohttp

from minivllm.errors import InputError
from minivllm.utils.progress import ProgressCallback
from minivllm_bench.driver.jobs import Arrivals, Job, Timing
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
    num_stand_ins: int = 0  # Answers that came with no token ids, which a history needed.
    _num_done: int = 0
    _client_fault: str | None = None

    async def send_all(
        self, jobs: Sequence[Job], concurrency: int | None, report: ProgressCallback
    ) -> None:
        options = self.endpoint.options
        self._jobs = jobs
        self._arrivals = arrivals = Arrivals(jobs, concurrency)
        self.timings = arrivals.timings
        self._answered = asyncio.Event()
        self._chats: dict[int, list[Any]] = {}  # Each session's messages so far.
        first_bodies = [self._body(job, session, 0) for session, job in enumerate(jobs)]
        num_requests = sum(1 + len(job.later_turns) for job in jobs)
        self._start = time.perf_counter()
        cpu_start = time.process_time()
        async with Connections(options.headers, options.timeout) as connections:
            monitor = asyncio.create_task(self._monitor(report, num_requests))
            async with asyncio.TaskGroup() as tasks:
                while await self._wait_until_due():
                    index, job = arrivals.take(self._now())
                    session, turn = self.timings[index].session, self.timings[index].turn
                    body = self._body(job, session, turn) if turn else first_bodies[session]
                    tasks.create_task(self._send(connections, body, index, job))
            monitor.cancel()
        if self._client_fault:
            raise InputError(
                f"The client, not the server, could not connect ({self._client_fault}). "
                "Set a lower --max-concurrency."
            )
        self.num_queued = connections.num_queued
        self.num_resent = connections.num_resent
        self.cpu_share = (time.process_time() - cpu_start) / self._now()

    async def _wait_until_due(self) -> bool:
        """Returns whether there is another request to send."""
        await asyncio.sleep(0)  # The last request goes out first.
        while not (self._arrivals.finished or self._client_fault):
            wait = self._arrivals.next_time() - self._now()
            if wait <= 0:
                return True
            self._answered.clear()  # An answer frees a slot, or starts a think time.
            with suppress(TimeoutError):
                async with asyncio.timeout(wait if wait < math.inf else None):
                    await self._answered.wait()
        return False

    def _body(self, job: Job, session: int, turn: int) -> bytes:
        if not self.endpoint.is_chat:
            return self.endpoint.body(job.prompt, job.output_len, session)
        tokens = self._jobs[session].later_turns[turn - 1].tokens if turn else job.prompt
        chat = self._chats.setdefault(session, [])
        chat += self.endpoint.messages(tokens, session, turn)
        return self.endpoint.body(chat, job.output_len, session)

    def _add_to_history(self, index: int, job: Job, stream: "ResponseStream") -> None:
        timing = self.timings[index]
        num_tokens = len(timing.token_times)
        if self.endpoint.is_chat:
            self._chats[timing.session].append({"role": "assistant", "content": stream.text})
        elif len(stream.token_ids) == num_tokens:
            self._arrivals.add_tokens(index, stream.token_ids)
        else:  # The text, encoded again, would have another length.
            self._arrivals.add_tokens(index, list(islice(cycle(job.prompt), num_tokens)))
            self.num_stand_ins += 1

    def _now(self) -> float:
        return time.perf_counter() - self._start

    async def _monitor(self, report: ProgressCallback, num_jobs: int) -> None:
        while True:
            due = self._now() + LAG_PROBE_SECONDS
            await asyncio.sleep(LAG_PROBE_SECONDS)
            self.loop_lags.append(self._now() - due)
            report(self._num_done, num_jobs)

    async def _send(self, connections: Connections, body: bytes, index: int, job: Job) -> None:
        timing = self.timings[index]

        def mark_submitted() -> None:
            timing.submitted = self._now()

        stream = ResponseStream(self.endpoint)
        parser = EventParser()
        mark_submitted()
        try:
            async with await connections.post(self.endpoint.url, body, mark_submitted) as reply:
                if reply.status != 200:
                    raise InputError(f"HTTP {reply.status}: {error_message(await reply.read())}")
                if self.endpoint.options.embeds:
                    stream.add_embedding(await reply.read(), self._now())
                async for piece in reply.content.iter_any():
                    for event in parser.feed(piece, self._now()):
                        stream.add_event(event)
                for event in parser.close(self._now()):
                    stream.add_event(event)
            self.token_count_sources.add(stream.finish(timing, self._now()))
            if job.later_turns:
                self._add_to_history(index, job, stream)
        except InputError as error:
            timing.error = str(error)
        except (aiohttp.ClientError, TimeoutError, *_MALFORMED) as error:
            timing.error = f"{type(error).__name__}: {error}"
            if isinstance(error, OSError) and error.errno in CLIENT_ERRNOS:
                self._client_fault = os.strerror(error.errno)
        self.duration = self._now()
        self._arrivals.finish(index, self.duration)
        self._answered.set()
        self._num_done += 1


@dataclass
class ResponseStream:
    """One response's events. A chunk may hold any number of tokens, so `usage` counts them."""

    endpoint: Endpoint
    # For each chunk that has tokens: its time, and the tokens so far if the server said.
    chunks: list[tuple[float, int | None]] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    has_finish_reason: bool = False
    token_ids: list[int] = field(default_factory=list)
    text: str = ""  # Of a chat's answer.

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
            self.token_ids += choice.get("token_ids") or ()
            self.text += str((choice.get("delta") or {}).get("content") or "")
            if self._has_tokens(choice, usage.get("completion_tokens")):
                self.chunks.append((event.time, usage.get("completion_tokens")))
        self.usage = usage or self.usage

    def add_embedding(self, body: bytes, now: float) -> None:
        """An embedding comes whole, and is timed as an output of one token."""
        reply = json.loads(body)
        if not (reply.get("data") and reply["data"][0]["embedding"]):
            raise InputError(f"The reply has no embedding: {error_message(body)}")
        self.usage = (reply.get("usage") or {}) | {"completion_tokens": 1}
        self.chunks.append((now, None))
        self.has_finish_reason = True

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
