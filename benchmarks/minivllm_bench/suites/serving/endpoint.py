"""Asks a server what it serves, and builds the bodies of requests to it."""

import asyncio
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.utils.options import refuse_unknown
from minivllm_bench.suites.serving.connections import open_session
from minivllm_bench.suites.serving.options import ClientOptions

logger = logging.getLogger("minivllm.bench")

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
    # For the chat route: a turn's text or messages, from its new tokens, its job and its turn.
    content: Callable[[list[int], int, int], str | list[Any]] = lambda ids, *_: common_words(ids)
    asks_for_token_ids: bool = False  # Those of its answers, for the history of a session.

    @property
    def is_chat(self) -> bool:
        return self.options.path.endswith("/chat/completions")

    @property
    def url(self) -> str:
        return self.base_url + self.options.path

    def messages(self, tokens: list[int], session: int, turn: int) -> list[Any]:
        content = self.content(tokens, session, turn)
        return [{"role": "user", "content": content}] if isinstance(content, str) else content

    def body(self, prompt: list[Any], output_len: int, session: int = 0) -> bytes:
        """`prompt` is messages on the chat route, and token ids otherwise."""
        models = self.options.adapters or [self.model.name]
        fields = {
            "model": models[session % len(models)],
            "messages" if self.is_chat else "prompt": prompt,
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": self.options.ignore_eos or None,
            "return_token_ids": self.asks_for_token_ids or None,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **(self.options.extra_body or {}),
        }
        if self.options.embeds:
            fields = {"model": fields["model"], "input": prompt, "encoding_format": "base64"}
            fields |= self.options.extra_body or {}
        fields = {name: value for name, value in fields.items() if value is not None}
        return json.dumps(fields).encode()


def error_message(body: bytes) -> str:
    """One line from an error response, in OpenAI's format or any other."""
    try:
        content = json.loads(body)
        error = content.get("error", content)
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, AttributeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300]


def find_served_model(url: str, options: ClientOptions, config: EngineConfig | None) -> ServedModel:
    """`config` has the user's --model, if any. It fills in what the server does not say."""
    models = asyncio.run(_list_models(url, options))
    name = options.served_model_name or _choose(models, config.model if config else None, url)
    if models:
        ids = [str(model["id"]) for model in models]
        refuse_unknown(options.adapters, ids, "name in --lora-modules")
    entry = next((model for model in models if model["id"] == name), {})
    llama_cpp = entry.get("meta") or {}
    vocab_size = options.vocab_size or entry.get("vocab_size") or llama_cpp.get("n_vocab")
    if config and not vocab_size:
        try:
            vocab_size = Checkpoint.configured(config, may_pool=True).spec.vocab_size
        except InputError:  # It may be a name that only the server knows, or a family we lack.
            message = "Cannot open %s here, so token ids stay below %d; --vocab-size changes that."
            logger.warning(message, config.model, MIN_VOCAB_SIZE)
    max_len = entry.get("max_model_len") or llama_cpp.get("n_ctx") or UNKNOWN_MAX_LEN
    return ServedModel(name, entry.get("owned_by"), max_len, vocab_size or MIN_VOCAB_SIZE)


def _choose(models: list[Json], wanted: str | None, url: str) -> str:
    """The id of the listed model that --model names, or with no --model, of the first."""
    ids: list[str] = [str(model["id"]) for model in models]
    if not (wanted and ids):
        if name := wanted or next(iter(ids), None):
            return name
        raise InputError(f"{url} lists no model. Give --served-model-name.")
    # vLLM lists each model under its served name, with its checkpoint as `root`.
    for spelling in (str, _full_name, _last_name):
        for key in ("id", "root"):
            matches = [one for one in models if spelling(str(one.get(key))) == spelling(wanted)]
            # Several names for one checkpoint are one model.
            if len({one.get("root") or one["id"] for one in matches}) == 1:
                return matches[0]["id"]
    if len(ids) > 1:
        listed = ", ".join(ids[:20])
        raise InputError(f"{wanted} is not one model of those at {url}: {listed}. Name one.")
    logger.warning("%s lists only %s, so that is taken for %s.", url, ids[0], wanted)
    return ids[0]


def _full_name(name: str) -> str:
    """The same for each spelling of one folder, or of one name. Ollama adds `:latest`."""
    return os.path.realpath(os.path.expanduser(name)).casefold().removesuffix(":latest")


def _last_name(name: str) -> str:
    return os.path.basename(_full_name(name)).removesuffix(".gguf")


async def _list_models(url: str, options: ClientOptions) -> list[Json]:
    root = options.path.rpartition("/")[0].removesuffix("/chat")
    try:
        async with (
            open_session(options.headers, min(options.timeout, MAX_LISTING_SECONDS)) as session,
            session.get(f"{url}{root}/models", allow_redirects=False) as response,
        ):
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "no answer"
        raise InputError(f"Cannot reach {url} ({cause}). Check --base-url.") from error
    if response.status in (401, 403):
        raise InputError(f"{url} refused access: {error_message(body)} Give --api-key.")
    try:
        return [
            model for model in json.loads(body)["data"] if isinstance(model, dict) and "id" in model
        ]
    except (ValueError, LookupError, TypeError):
        return []
