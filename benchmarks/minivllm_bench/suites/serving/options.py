"""How `bench serve` talks to a server. Each field is a flag."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from minivllm.utils.options import (
    SWITCH,
    OptionType,
    integer,
    number,
    option,
    require,
    text,
    validate,
)

ENDPOINT_PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
}
SECRET_OPTIONS = ("api_key", "header")  # Records leave these out.


def _base_url(value: Any) -> str:
    url = urlsplit(str(value))
    is_http = url.scheme in ("http", "https") and url.hostname and url.port != 0
    require(is_http and not (url.query or url.fragment or url.username), value)
    return str(value).rstrip("/").removesuffix("/v1")


def _endpoint(value: Any) -> str:
    name = str(value).strip()
    if name.lower() in ENDPOINT_PATHS:
        return name.lower()
    path = "/" + name.strip("/")
    require(re.fullmatch(r"[\w/.:-]*/(completions|embeddings)", path), path)
    return next((name for name, usual in ENDPOINT_PATHS.items() if path == usual), path)


def _json_object(value: Any) -> Any:
    content = json.loads(value) if isinstance(value, str) else value
    return require(isinstance(content, dict), content)


def _headers(pairs: Any) -> list[str]:
    return [require(re.fullmatch(r" *[\w.-]+ *=[ -~]*", pair, re.ASCII), pair) for pair in pairs]


_HEADERS = OptionType("NAME=VALUE", _headers, list[str], "NAME=VALUE")
_ADAPTERS = OptionType(
    "names of adapters", lambda names: list(map(text().convert, names)), list[str], "NAME"
)
_URL = OptionType("a URL such as http://127.0.0.1:8000", _base_url, str, "URL")
_ENDPOINT = OptionType(
    "completions, chat, embeddings, or a path that ends in /completions or /embeddings",
    _endpoint,
    str,
    "NAME",
)
_JSON = OptionType("a JSON object", _json_object, str, "JSON")


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    base_url: str | None = option(
        None, _URL, "The server to benchmark. If unset, a minivllm server is started for the run."
    )
    endpoint: str = option(
        "completions",
        _ENDPOINT,
        "completions or embeddings send token ids, and chat text. Or a path.",
    )
    served_model_name: str | None = option(
        None, text("NAME"), "The model to request; --model, or else the server's first, if unset."
    )
    lora_modules: Sequence[str] | None = option(
        None, _ADAPTERS, "Adapters to request in turn. With no --base-url, give each as NAME=PATH."
    )
    api_key: str | None = option(
        None, text("KEY"), "A bearer token; MINIVLLM_API_KEY or OPENAI_API_KEY if unset."
    )
    header: Sequence[str] | None = option(None, _HEADERS, "A header for each request. Repeatable.")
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
        ends_in_v1 = str(self.base_url).rstrip("/").endswith("/v1")
        validate(self)
        if ends_in_v1 and self.endpoint.startswith("/"):  # base_url has just lost its /v1.
            object.__setattr__(self, "endpoint", "/v1" + self.endpoint.removeprefix("/v1"))

    @property
    def adapters(self) -> list[str]:
        return [module.partition("=")[0] for module in self.lora_modules or ()]

    @property
    def path(self) -> str:
        return ENDPOINT_PATHS.get(self.endpoint, self.endpoint)

    @property
    def embeds(self) -> bool:
        return self.path.endswith("/embeddings")

    @property
    def headers(self) -> dict[str, str]:
        authorization = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        pairs = (pair.split("=", 1) for pair in self.header or ())
        given = {name.strip().title(): value.strip() for name, value in pairs}
        return {"Content-Type": "application/json", **authorization, **given}
