"""The server's options. Each field is a flag of `serve`, and a key of its YAML file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minivllm.utils.options import (
    SIZE,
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

API_KEY_VARIABLE = "MINIVLLM_API_KEY"
# vLLM's names for the formats in text/chat_formats.py.
TOOL_CALL_PARSERS = (
    *("hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "llama4_json", "mistral"),
    *("gemma4", "functiongemma", "openai"),
)
REASONING_PARSERS = "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss"


def _names(value: Any) -> str | list[str]:
    names = list(map(text().convert, value if isinstance(value, list | tuple) else [value]))
    return names[0] if len(names) == 1 else require(names, names)


_NAMES = OptionType("a name or a list of names", _names, str, "NAME")


def _lora_module(value: Any) -> str:
    """vLLM also takes a JSON object with a name and a path."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if isinstance(value, dict):
        name, path = (text().convert(value.get(key)) for key in ("name", "path"))
        value = require("=" not in name, f"{name}={path}")
    name, _, path = text().convert(value).partition("=")
    return require(name and path, f"{name}={path}")


def _lora_modules(value: Any) -> list[str]:
    modules = list(map(_lora_module, value if isinstance(value, list | tuple) else [value]))
    return require(len({one.partition("=")[0] for one in modules}) == len(modules), modules)


_LORAS = OptionType("NAME=PATH, each with a name of its own", _lora_modules, list[str], "NAME=PATH")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", text("ADDRESS"), "Where to listen; 0.0.0.0 for every network.")
    port: int = option(8000, integer(0, 65535), "0 takes any free port.")
    served_model_name: str | Sequence[str] | None = option(
        None, _NAMES, "What clients call the model. --config may list several."
    )
    lora_modules: Sequence[str] | None = option(
        None, _LORAS, "PEFT adapters. A request chooses one by giving its name as the model."
    )
    api_key: str | None = option(
        None, text("KEY"), f"Clients must send it as a bearer token. Safer in {API_KEY_VARIABLE}."
    )
    chat_template: str | None = option(None, text("FILE"), "A Jinja file, in place of the model's.")
    tool_call_parser: str = option(
        "auto",
        choice("auto", *TOOL_CALL_PARSERS),
        "How the model writes tool calls; auto reads the chat template.",
    )
    reasoning_parser: str = option(
        "auto",
        choice("auto", "none", *REASONING_PARSERS),
        "How the model marks its reasoning; none leaves it in the content.",
    )
    enable_auto_tool_choice: bool = option(False, SWITCH, "Accepted for vLLM's sake; always on.")
    max_queue: int = option(1024, integer(0), "Most sequences that wait beyond --max-num-seqs.")
    max_body_size: int = option(8 << 20, SIZE, "Most bytes in a request.")
    response_store_entries: int = option(1000, integer(0), "Most that /v1/responses keeps.")
    response_store_size: int = option(64 << 20, SIZE, "Most bytes that /v1/responses keeps.")
    client_timeout: float = option(
        60.0,
        number(0, above=True),
        "Seconds that a client may take to send, or go without reading.",
    )
    drain_timeout: int = option(30, integer(1), "Seconds that open requests get after SIGTERM.")
    log_requests: bool = option(False, SWITCH, "Log each request's body, prompts included.")
    disable_uvicorn_access_log: bool = option(False, SWITCH, "Log only the requests that fail.")
    disable_log_stats: bool = option(False, SWITCH, "Log no line of throughput every 10 seconds.")
    enable_debug_routes: bool = option(False, SWITCH, "Add /debug/profile and /debug/snapshot.")

    def __post_init__(self) -> None:
        validate(self)
