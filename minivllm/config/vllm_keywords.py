"""Keywords of vLLM scripts that are not engine options of ours."""

from collections.abc import Mapping
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.options import SWITCH, check, choice, refuse_unknown

# Each is ignored if it has one of these values, which ask for nothing that we lack.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "trust_remote_code": (True, False),  # No model that we run needs its repository's code.
    "disable_log_stats": (True, False),
    "distributed_executor_backend": (None,),
    "enable_chunked_prefill": (True, None),
    "seed": (None,),
}
_LOG_LEVELS = choice("trace", "debug", "info", "warning", "error", "critical")


def with_server_names(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a file for `vllm serve`, with the server's options as we spell them."""
    options = dict(keys)
    for negated in [name for name in keys if name.startswith("no_")]:
        if check(negated, options.pop(negated), SWITCH):  # As in vLLM, false gives no flag.
            name = negated.removeprefix("no_")
            if options.setdefault(name, False):
                raise InputError(f"{negated} and {name} are both set. Keep one.")
    for name, means_logging in (("enable_log_requests", True), ("disable_log_requests", False)):
        if name in options:
            value = check(name, options.pop(name), SWITCH)
            options.setdefault("log_requests", value == means_logging)
    level = check("uvicorn_log_level", options.pop("uvicorn_log_level", "info"), _LOG_LEVELS)
    if level in ("warning", "error", "critical"):
        options.setdefault("disable_uvicorn_access_log", True)
    match options.get("api_key"):
        case [only]:
            options["api_key"] = only
        case [_, *_]:
            raise InputError("The server takes one api_key, not several. Keep one.")
    match options.get("served_model_name"):
        case [only]:
            options["served_model_name"] = only
    return options


def as_engine_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    options = {
        name: value for name, value in keywords.items() if value not in _HARMLESS.get(name, ())
    }
    if "enable_chunked_prefill" in options:
        raise InputError("Chunked prefill is always on. Raise max_num_batched_tokens instead.")
    tokenizer = options.pop("tokenizer", None)
    if tokenizer is not None and str(tokenizer) != str(options.get("model")):
        raise InputError(f"A model runs with its own tokenizer. Drop the tokenizer {tokenizer}.")
    speculative = options.pop("speculative_config", None)
    return options | _speculative_options(speculative)


def _speculative_options(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Translates vLLM's `speculative_config`. The n-gram sizes are ours to choose."""
    if not isinstance(config, Mapping | None):
        raise InputError('speculative_config is a dict, such as {"method": "ngram"}.')
    keys = dict(config or {})
    known = ("method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    refuse_unknown(keys, known, "key of speculative_config")
    method = keys.get("method", "draft_model")
    if keys and not (method == "ngram" or (method == "draft_model" and keys.get("model"))):
        raise InputError('speculative_config needs {"method": "ngram"}, or a draft "model".')
    options = {
        "speculative_model": "ngram" if method == "ngram" else keys.get("model"),
        "num_speculative_tokens": keys.get("num_speculative_tokens"),
    }
    return {name: value for name, value in options.items() if value is not None}
