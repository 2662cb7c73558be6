"""Sends jobs to a server on their schedule, and notes when each token comes."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from minivllm.errors import InputError
from minivllm.utils.progress import Report
from minivllm_bench.driver.loop import Job, Timing

Json = dict[str, Any]

WATCH_SECONDS = 0.05
_TOKEN_KEYS = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")


@dataclass(frozen=True)
class Endpoint:
    url: str
    headers: dict[str, str]
    timeout: float  # For the next byte.
    body: Callable[[Job], Json]
    sends_ids: bool
    exact: bool  # An output of another length than was asked for has failed.


@dataclass
class Run:
    timings: list[Timing] = field(default_factory=list)
    duration: float = 0.0
    cpu_share: float = 0.0  # Of one core, which is all that the client can use.
    loop_lags: list[float] = field(default_factory=list)  # How late the client woke from sleeps.
    count_sources: set[str] = field(default_factory=set)


def open_session(headers: dict[str, str], timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        read_bufsize=1 << 20,
    )


async def load(
    endpoint: Endpoint, jobs: Sequence[Job], concurrency: int | None, report: Report
) -> Run:
    bodies = [json.dumps(endpoint.body(job)).encode() for job in jobs]
    run, places = Run(), asyncio.Queue[float]()  # When each free place became free.
    for _ in range(min(concurrency or len(jobs), len(jobs))):
        places.put_nowait(0.0)
    start, cpu, done = time.perf_counter(), time.process_time(), 0

    def now() -> float:
        return time.perf_counter() - start

    async def send(timing: Timing, body: bytes) -> None:
        nonlocal done
        timing.submitted = now()
        try:
            await _exchange(session, endpoint, body, _Stream(timing, now), run)
        except (
            aiohttp.ClientError,
            TimeoutError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
        ) as error:
            timing.error = (
                str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            )
        places.put_nowait(now())
        run.duration, done = now(), done + 1

    async def watch() -> None:
        while True:
            due = now() + WATCH_SECONDS
            await asyncio.sleep(WATCH_SECONDS)
            run.loop_lags.append(now() - due)
            report(done, len(jobs))

    async with open_session(endpoint.headers, endpoint.timeout) as session:
        watcher = asyncio.create_task(watch())
        async with asyncio.TaskGroup() as sending:
            for job, body in zip(jobs, bodies, strict=True):
                await asyncio.sleep(max(0, job.arrival - now()))
                admitted = max(job.arrival, await places.get())
                run.timings.append(
                    Timing(len(job.prompt), job.output_len, job.arrival, admitted, 0)
                )
                sending.create_task(send(run.timings[-1], body))
        watcher.cancel()
    run.cpu_share = (time.process_time() - cpu) / now()
    return run


async def _exchange(
    session: aiohttp.ClientSession, endpoint: Endpoint, body: bytes, stream: _Stream, run: Run
) -> None:
    async with session.post(endpoint.url, data=body, allow_redirects=False) as response:
        if response.status != 200:
            raise InputError(f"HTTP {response.status}: {message_of(await response.read())}")
        async for line in response.content:
            if line.startswith((b"data:", b"error:")):
                stream.take(line.partition(b":")[2].strip())
    run.count_sources.add(stream.settle(endpoint))


def message_of(body: bytes) -> str:
    try:
        error = (content := json.loads(body)).get("error", content)
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, AttributeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300]


@dataclass
class _Stream:
    """A chunk may hold any number of tokens, so the server's own counts decide."""

    timing: Timing
    now: Callable[[], float]
    chunks: list[tuple[float, int | None]] = field(default_factory=list)  # With the tokens so far.
    usage: Json = field(default_factory=dict)
    ended: bool = False

    def take(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            return
        event = json.loads(payload)
        if event.get("error") or not ("choices" in event or "usage" in event):
            raise InputError(f"An error in the stream: {message_of(payload)}")
        before, usage = self.usage.get("completion_tokens") or 0, event.get("usage") or {}
        self.usage = usage or self.usage
        for choice in event.get("choices") or ():
            self.ended |= bool(choice.get("finish_reason"))
            delta, count = choice.get("delta"), usage.get("completion_tokens")
            # A chunk with only a role is no token. One with empty text is: half a character.
            has_text = any(map(delta.get, _TOKEN_KEYS)) if delta is not None else choice.get("text")
            silent = not choice.get("finish_reason") and (
                delta is None or (self.chunks and "content" in delta)
            )
            if has_text or (silent if count is None else count > before):
                self.chunks.append((self.now(), count))

    def settle(self, endpoint: Endpoint) -> str:
        """Gives each token a time. Returns where their count came from."""
        timing, chunks = self.timing, self.chunks or [(self.now(), None)]
        if not self.ended:
            raise InputError("The stream ended with no finish_reason.")
        count, counts = self.usage.get("completion_tokens"), [total for _, total in chunks]
        if count is None:
            count, source = len(self.chunks), "chunks, as the server gave no usage"
        elif None not in counts and counts[-1] == count:
            source = "the server's usage in each chunk"
        else:
            source = "the server's usage at the end"
        if source.endswith("each chunk"):
            for when, total in chunks:
                timing.token_times += [when] * ((total or 0) - len(timing.token_times))
        else:
            spread = (-(-index * (len(chunks) - 1) // max(1, count - 1)) for index in range(count))
            timing.token_times = [chunks[index][0] for index in spread]
        read = self.usage.get("prompt_tokens", timing.input_len)
        # A server may add a BOS to ids.
        if endpoint.sends_ids and read - timing.input_len not in (0, 1):
            raise InputError(
                f"Sent {timing.input_len} prompt tokens and the server counted {read}."
            )
        timing.input_len = timing.input_len if endpoint.sends_ids else read
        timing.cached_tokens = (self.usage.get("prompt_tokens_details") or {}).get(
            "cached_tokens"
        ) or 0
        if count == 0 or (endpoint.exact and count != timing.asked_len):
            raise InputError(
                f"Asked for {timing.asked_len} tokens and got {count}, by {source}. "
                "If the server has no ignore_eos, add --no-ignore-eos."
            )
        return source
