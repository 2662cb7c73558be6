"""How `bench serve` speaks to a server. Each field is a flag."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from minivllm.utils.options import (
    SWITCH,
    Kind,
    choice,
    integer,
    number,
    option,
    require,
    text,
    validate,
)


def _root(value: Any) -> str:
    parts = urlsplit(str(value))
    known = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    require(known and not (parts.query or parts.fragment or parts.username), value)
    return str(value).rstrip("/").removesuffix("/v1")


def _object(value: Any) -> Any:
    content = json.loads(value) if isinstance(value, str) else value
    return require(isinstance(content, dict), content)


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    base_url: str | None = option(
        None,
        Kind("a URL such as http://127.0.0.1:8000", _root, str, "URL"),
        "The server to load. If unset, ours is started with the engine options, and stopped after.",
    )
    endpoint: str = option(
        "completions",
        choice("completions", "chat"),
        "completions sends token ids; chat sends text.",
    )
    served_model_name: str | None = option(None, text("NAME"), "The first that it lists if unset.")
    api_key: str | None = option(None, text("KEY"), "A bearer token; MINIVLLM_API_KEY if unset.")
    vocab_size: int | None = option(
        None, integer(2), "Random ids are below this; from the server or --model if unset."
    )
    ignore_eos: bool = option(True, SWITCH, "Ask for outputs of exact lengths, and check them.")
    extra_body: Mapping[str, Any] | None = option(
        None,
        Kind("a JSON object", _object, str, "JSON"),
        "More fields for each request; null drops one.",
    )
    timeout: float = option(600.0, number(0, above=True), "Seconds of silence that fail a request.")
    attainment: float = option(
        0.9,
        number(0, 1, above=True),
        "Share of requests that must meet --goodput at the highest rate.",
    )

    def __post_init__(self) -> None:
        validate(self)
