"""Finds out what a server serves, and words requests for it."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm_bench.driver.loop import Job
from minivllm_bench.suites.serving.client import Endpoint, Json, message_of, open_session
from minivllm_bench.suites.serving.options import ClientOptions

UNKNOWN_LIMIT = 1 << 30
SMALL_VOCABULARY = 1000  # Every real model has these ids.
# After a space, each is one token in common vocabularies.
_WORDS = """time year people way day man thing woman life child world school state family student
group country problem hand part place case week company system program question work number night
point home water room mother area money story fact month lot right study book eye job word business
issue side kind head house service friend father power hour game line end member law car city"""
WORDS = _WORDS.split()


@dataclass(frozen=True)
class Served:
    name: str
    owner: str | None
    max_len: int
    vocab_size: int


def headers_for(options: ClientOptions) -> dict[str, str]:
    key = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
    return {"Content-Type": "application/json", **key}


def discover(url: str, options: ClientOptions, model: str | None) -> Served:
    """`model` is the checkpoint that the user says it runs, if they do."""
    listed = asyncio.run(_list_models(url, options))
    name = options.served_model_name or (listed[0].get("id") if listed else model)
    if not name:
        raise InputError(f"{url} lists no model. Give --served-model-name.")
    entry = next((one for one in listed if one.get("id") == name), {})
    meta = entry.get("meta") or {}  # llama.cpp's.
    vocab_size = options.vocab_size or entry.get("vocab_size") or meta.get("n_vocab")
    if not vocab_size:
        vocab_size = Checkpoint(model).spec.vocab_size if model else SMALL_VOCABULARY
    max_len = entry.get("max_model_len") or meta.get("n_ctx") or UNKNOWN_LIMIT
    return Served(name, entry.get("owned_by"), max_len, vocab_size)


async def _list_models(url: str, options: ClientOptions) -> list[Json]:
    try:
        async with (
            open_session(headers_for(options), min(options.timeout, 30)) as session,
            session.get(f"{url}/v1/models", allow_redirects=False) as response,
        ):
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "no answer"
        raise InputError(f"Cannot reach {url} ({cause}). Check --base-url.") from error
    if response.status in (401, 403):
        raise InputError(f"{url} refused us: {message_of(body)} Give --api-key.")
    try:
        return [one for one in json.loads(body)["data"] if isinstance(one, dict)]
    except (ValueError, LookupError, TypeError):
        return []


def endpoint_for(
    url: str, options: ClientOptions, served: Served, decode: Callable[[list[int]], str] | None
) -> Endpoint:
    """With no `decode`, the prompts are random, and any words will do."""
    chat = options.endpoint == "chat"

    def body(job: Job) -> Json:
        prompt: Json = {"prompt": job.prompt}
        if chat:
            text = (
                decode(job.prompt)
                if decode
                else " ".join(WORDS[i % len(WORDS)] for i in job.prompt)
            )
            prompt = {"messages": [{"role": "user", "content": text}]}
        fields: dict[str, Any] = {
            "model": served.name,
            **prompt,
            "max_tokens": job.output_len,
            "temperature": 0,
            "ignore_eos": options.ignore_eos or None,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        } | dict(options.extra_body or {})
        return {name: value for name, value in fields.items() if value is not None}

    route = "/v1/chat/completions" if chat else "/v1/completions"
    return Endpoint(
        url + route, headers_for(options), options.timeout, body, not chat, options.ignore_eos
    )
