"""Asks a server what it serves, and builds the bodies of requests to it."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm_bench.driver.loop import Job
from minivllm_bench.suites.serving.options import ClientOptions

Json = dict[str, Any]

UNKNOWN_MAX_LEN = 1 << 30
MIN_VOCAB_SIZE = 1000  # Every real model has this many token ids.
MAX_LISTING_SECONDS = 30
# After a space, each of these words is one token in common vocabularies.
_WORDS = """time year people way day man thing woman life child world school state family student
group country problem hand part place case week company system program question work number night
point home water room mother area money story fact month lot right study book eye job word business
issue side kind head house service friend father power hour game line end member law car city"""
WORDS = _WORDS.split()


@dataclass(frozen=True)
class ServedModel:
    name: str
    owner: str | None = None
    max_len: int = UNKNOWN_MAX_LEN
    vocab_size: int = MIN_VOCAB_SIZE


def common_words(token_ids: list[int]) -> str:
    """Text for a random prompt, of about as many tokens in any vocabulary."""
    return " ".join(WORDS[token % len(WORDS)] for token in token_ids)


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    options: ClientOptions
    model: ServedModel
    decode: Callable[[list[int]], str] = common_words

    @property
    def is_chat(self) -> bool:
        return self.options.endpoint == "chat"

    @property
    def url(self) -> str:
        return self.base_url + ("/v1/chat/completions" if self.is_chat else "/v1/completions")

    def body(self, job: Job) -> bytes:
        prompt: Json = {"prompt": job.prompt}
        if self.is_chat:
            prompt = {"messages": [{"role": "user", "content": self.decode(job.prompt)}]}
        fields = {
            "model": self.model.name,
            **prompt,
            "max_tokens": job.output_len,
            "temperature": 0,
            "ignore_eos": self.options.ignore_eos or None,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **(self.options.extra_body or {}),
        }
        fields = {name: value for name, value in fields.items() if value is not None}
        return json.dumps(fields).encode()


def open_session(api_key: str | None, timeout: float) -> aiohttp.ClientSession:
    """`timeout` limits each wait for the next byte, not the whole request."""
    authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json", **authorization},
        timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        read_bufsize=1 << 20,
    )


def error_message(body: bytes) -> str:
    """One line from an error response, in OpenAI's format or any other."""
    try:
        content = json.loads(body)
        error = content.get("error", content)
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, AttributeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300]


def find_served_model(url: str, options: ClientOptions, checkpoint: str | None) -> ServedModel:
    """`checkpoint` is the user's --model, if any. It fills in what the server does not say."""
    models = asyncio.run(_list_models(url, options))
    name = options.served_model_name or (models[0].get("id") if models else checkpoint)
    if not name:
        raise InputError(f"{url} lists no model. Give --served-model-name.")
    entry = next((model for model in models if model.get("id") == name), {})
    llama_cpp = entry.get("meta") or {}
    vocab_size = options.vocab_size or entry.get("vocab_size") or llama_cpp.get("n_vocab")
    if not vocab_size:
        vocab_size = Checkpoint(checkpoint).spec.vocab_size if checkpoint else MIN_VOCAB_SIZE
    max_len = entry.get("max_model_len") or llama_cpp.get("n_ctx") or UNKNOWN_MAX_LEN
    return ServedModel(name, entry.get("owned_by"), max_len, vocab_size)


async def _list_models(url: str, options: ClientOptions) -> list[Json]:
    try:
        async with (
            open_session(options.api_key, min(options.timeout, MAX_LISTING_SECONDS)) as session,
            session.get(f"{url}/v1/models", allow_redirects=False) as response,
        ):
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "no answer"
        raise InputError(f"Cannot reach {url} ({cause}). Check --base-url.") from error
    if response.status in (401, 403):
        raise InputError(f"{url} refused access: {error_message(body)} Give --api-key.")
    try:
        return [model for model in json.loads(body)["data"] if isinstance(model, dict)]
    except (ValueError, LookupError, TypeError):
        return []
