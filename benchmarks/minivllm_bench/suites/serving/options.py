"""How `bench serve` talks to a server. Each field is a flag."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from minivllm.utils.options import (
    SWITCH,
    OptionType,
    choice,
    integer,
    number,
    option,
    require,
    text,
    validate,
)


def _base_url(value: Any) -> str:
    url = urlsplit(str(value))
    is_http = url.scheme in ("http", "https") and url.hostname and url.port != 0
    require(is_http and not (url.query or url.fragment or url.username), value)
    return str(value).rstrip("/").removesuffix("/v1")


def _json_object(value: Any) -> Any:
    content = json.loads(value) if isinstance(value, str) else value
    return require(isinstance(content, dict), content)


_URL = OptionType("a URL such as http://127.0.0.1:8000", _base_url, str, "URL")
_JSON = OptionType("a JSON object", _json_object, str, "JSON")


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    base_url: str | None = option(
        None, _URL, "The server to benchmark. If unset, a minivllm server is started for the run."
    )
    endpoint: str = option(
        "completions", choice("completions", "chat"), "completions sends token ids, chat text."
    )
    served_model_name: str | None = option(
        None, text("NAME"), "The model to request; the first that the server lists if unset."
    )
    api_key: str | None = option(None, text("KEY"), "A bearer token; MINIVLLM_API_KEY if unset.")
    vocab_size: int | None = option(
        None, integer(2), "Random token ids are below this; from the server or --model if unset."
    )
    ignore_eos: bool = option(True, SWITCH, "Ask for outputs of exact lengths, and check them.")
    extra_body: Mapping[str, Any] | None = option(
        None, _JSON, "Fields to add to each request's body. A null value removes a field."
    )
    timeout: float = option(600.0, number(0, above=True), "Seconds of silence that fail a request.")
    attainment: float = option(
        0.9, number(0, 1, above=True), "The share of requests that must meet --goodput, 0 to 1."
    )

    def __post_init__(self) -> None:
        validate(self)
