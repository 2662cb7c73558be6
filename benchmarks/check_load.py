"""Loads every route at once on loopback, with disconnects and malformed bodies among the requests.

One server has the default model and two adapters, and two more have an embedder and a reranker.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import typer

from check_server import scrape_metrics, server
from minivllm import EngineConfig

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_NUM_SEQS, MAX_QUEUE = 256, 768
GAUGES = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
WORDS = ["harbour", "ledger", "rain", "seven", "why", "the", "blue", "tide", "keeps", "north"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOL = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
# Where the routes put what the model computed. Ids, times and cache hits differ from run to run.
RESULT_KEYS = {"text", "content", "delta", "arguments", "input", "partial_json"}
RESULT_KEYS |= {"embedding", "relevance_score", "tokens", "input_tokens"}


class Call(NamedTuple):
    url: str
    body: dict[str, Any]
    length_key: str | None = None  # For a route that generates, and so can stream.


def save_adapters(folder: Path) -> list[str]:
    """Returns the values of --lora-modules."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(EngineConfig.model)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config, adapter_name="one")
    model.add_adapter("two", config)
    model.save_pretrained(folder)
    return [f"{name}={folder / name}" for name in ("one", "two")]


def make_calls(generator: str, embedder: str, reranker: str, rng: random.Random) -> list[Call]:
    """A call of each kind, on one new text."""
    text = " ".join(rng.choices(WORDS, k=rng.randint(2, 12)))
    model = {"model": rng.choice([EngineConfig.model, "one", "two"])}
    greedy = model | {"temperature": 0}
    messages = {"messages": [{"role": "user", "content": text}]}
    forced = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    chat = f"{generator}/v1/chat/completions"
    return [
        Call(f"{generator}/v1/completions", model | {"prompt": text, "seed": 1}, "max_tokens"),
        Call(f"{generator}/generate", greedy | {"prompt": text}, "max_tokens"),
        Call(chat, greedy | messages | {"guided_regex": "[a-z ]+"}, "max_tokens"),
        Call(chat, greedy | messages | forced, "max_tokens"),
        Call(f"{generator}/v1/responses", greedy | {"input": text}, "max_output_tokens"),
        Call(f"{generator}/v1/messages", greedy | messages, "max_tokens"),
        Call(f"{generator}/v1/messages/count_tokens", model | messages),
        Call(f"{generator}/tokenize", {"prompt": text}),
        Call(f"{embedder}/v1/embeddings", {"input": [text, text * 3]}),
        Call(f"{reranker}/v1/rerank", {"query": text, "documents": WORDS[:3]}),
    ]


def results(value: Any, key: str = "") -> list[str]:
    if isinstance(value, dict):
        is_result = key == "input"  # A tool call's arguments.
        return [
            part for k, item in value.items() for part in results(item, key if is_result else k)
        ]
    if isinstance(value, list):
        return [part for item in value for part in results(item, key)]
    return [str(value)] if key in RESULT_KEYS and value is not None else []


async def answer(http: aiohttp.ClientSession, call: Call, stream: bool) -> str:
    """All that the model computed for a call, however a stream was cut into events."""
    body = call.body | ({call.length_key: 24, "stream": stream} if call.length_key else {})
    async with http.post(call.url, json=body) as response:
        response.raise_for_status()
        text = await response.text()
    if body.get("stream"):
        lines = [line.removeprefix("data: ") for line in text.splitlines() if line[:7] == "data: {"]
        return "".join(results([json.loads(line) for line in lines]))
    return "".join(results(json.loads(text)))


async def disconnect(http: aiohttp.ClientSession, call: Call, rng: random.Random) -> None:
    """Starts a long request, and hangs up at its first line or after a moment."""
    stream = bool(call.length_key) and rng.random() < 0.5
    body = call.body | ({call.length_key: 4000, "stream": stream} if call.length_key else {})
    timeout = None if stream else rng.random() * (1 if call.length_key else 0.05)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout), http.post(call.url, json=body) as response:
            await response.content.readline()
            response.close()


def malformed(call: Call, rng: random.Random) -> bytes:
    whole = json.dumps(call.body).encode()
    inputs = call.body.keys() & {"prompt", "messages", "input", "documents"}
    wrong = call.body | {key: rng.choice([[{"role": 7}], 1.5, [[-1]]]) for key in inputs}
    return rng.choice([whole[:-3], b"[" * 5000, json.dumps(wrong).encode()])


async def send_load(urls: list[str], pids: list[int], num_requests: int, num_clients: int) -> bool:
    """Returns whether every answer was right, and the servers' memory stayed flat."""
    rng = random.Random(0)
    calls = [call for _ in range(3) for call in make_calls(*urls, rng)]
    indices = iter(range(num_requests))  # All clients draw from this one iterator.
    outcomes: Counter[str] = Counter()
    resident_mib = []

    async def send(index: int) -> str:
        number, stream = rng.randrange(len(calls)), rng.random() < 0.5
        call = calls[number]
        if index % 5 == 0:
            await disconnect(http, call, rng)
            return "disconnected"
        if index % 20 == 1:
            async with http.post(call.url, data=malformed(call, rng)) as response:
                return f"malformed, answered {response.status}"
        is_right = await answer(http, call, stream) == expected[number][stream]
        return "right" if is_right else f"WRONG at {call.url}"

    async def client() -> None:
        for index in indices:
            outcome = await send(index)
            outcomes[outcome] += 1
            if outcomes.total() % (num_requests // 4) == 0:
                resident_mib.append(
                    sum(psutil.Process(pid).memory_info().rss for pid in pids) >> 20
                )
                print(f"{outcomes.total()} done: {resident_mib[-1]} MiB resident", flush=True)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        # The cpu back end is batch-invariant, so load must not change an idle server's answers.
        expected = [
            [await answer(http, call, stream) for stream in (False, True)] for call in calls
        ]
        assert all(map(all, expected)), "An empty answer would be equal to any other."
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(num_clients)))
    print(dict(outcomes), f"in {time.perf_counter() - start:.0f} s")
    all_right = outcomes.keys() == {"right", "disconnected", "malformed, answered 400"}
    return all_right and resident_mib[-1] < 1.02 * resident_mib[1]


async def have_every_slot(generator: str, embedder: str, reranker: str) -> list[bool]:
    """A request for as many sequences as a server has slots gets a 429 if one is still held."""
    texts = ["a"] * (MAX_NUM_SEQS + MAX_QUEUE)
    bodies = {
        f"{generator}/v1/completions": {"prompt": texts, "max_tokens": 1},
        f"{embedder}/v1/embeddings": {"input": texts},
        f"{reranker}/v1/rerank": {"query": "a", "documents": texts},
    }
    async with aiohttp.ClientSession() as http:
        return [(await http.post(url, json=body)).status == 200 for url, body in bodies.items()]


def main(num_requests: int = 2000, num_clients: int = 200) -> None:
    flags = "--max-num-seqs", str(MAX_NUM_SEQS), "--max-queue", str(MAX_QUEUE)
    with ExitStack() as stack:
        adapters = save_adapters(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        # Three servers share the cores, so the small ones take a thread each.
        small = [[model, "--threads", "1"] for model in (EMBEDDER, RERANKER)]
        models = [["--lora-modules", *adapters], *small]
        started = [stack.enter_context(server(*model, *flags)) for model in models]
        urls, pids = map(list, zip(*started, strict=True))
        passed = asyncio.run(send_load(urls, pids, num_requests, num_clients))
        time.sleep(1)
        held = {name: sum(scrape_metrics(url)[name] for url in urls) for name in GAUGES}
        are_free = asyncio.run(have_every_slot(*urls))
    print(held, "and every slot is free" if all(are_free) else f"and slots are free: {are_free}")
    sys.exit(0 if passed and all(are_free) and not any(held.values()) else 1)


if __name__ == "__main__":
    typer.run(main)
