"""Rewrites the flags of `vllm bench` and `vllm serve` as ours, before they are parsed."""

import argparse
import json
import logging
import math
import re
import time
from collections.abc import Iterator
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NoReturn

from minivllm.config.vllm_keywords import as_engine_options, with_server_names
from minivllm.errors import InputError
from minivllm.utils.options import refuse_unknown
from minivllm_bench.workloads.options import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN

logger = logging.getLogger("minivllm.bench")

Flags = dict[str, Any]  # By name, with underscores. A flag that was not given is absent.

_RENAMED = {
    "--timed-trace-chunk-hash-size": "--trace-block-size",
    "--timed-trace-sec-multiplier": "--trace-time-unit",
    "--dataset": "--dataset-path",
    "--endpoint-type": "--backend",
    "--custom-skip-chat-template": "--skip-chat-template",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}
# The flag that takes each data set's file, and vLLM's defaults where the name implies them.
_DATASETS: dict[str, tuple[str | None, Flags]] = {
    "random": (None, {}),
    "prefix_repetition": (None, {"input_len": 256, "added_prefix_len": 256, "num_prefixes": 10}),
    "sharegpt": ("trace", {}),
    "burstgpt": ("trace", {}),
    "timed_trace": ("trace", {"self_timed": True, "trace_time_unit": "s"}),
    "custom": ("prompts", {}),
}
# Each belongs to the data set whose name it starts with. Scripts give those of several at once.
_DATASET_FLAGS = {
    "random_input_len": "input_len",
    "random_output_len": "output_len",
    "random_range_ratio": "range_ratio",
    "random_prefix_len": "added_prefix_len",
    "sharegpt_output_len": "output_len",
    "custom_output_len": "output_len",
    "prefix_repetition_output_len": "output_len",
    "prefix_repetition_num_prefixes": "num_prefixes",
    "prefix_repetition_suffix_len": "input_len",
    "prefix_repetition_prefix_len": "added_prefix_len",
}
# Flags of ours whose value may look like a flag, as in `bench ab -a --backend=cpu`.
_FREE_TEXT = ("-a", "-b", "--a", "--b", "--label", "--api-key")
_VALUES = (
    *("dataset_name", "dataset_path", "result_dir", "result_filename"),
    *("input_len", "output_len", "num_prefixes", "num_prompts", "max_concurrency"),
    *("trace_time_unit", "backend", "n"),
)
_SERVE_VALUES = (
    *("host", "port", "base_url", "endpoint"),
    *("served_model_name", "extra_body"),
)
_BODY_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "logprobs", "chat_template_kwargs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_IMPLIED = (  # These ask for what we do anyway, or for nothing that we need.
    *("save_detailed", "no_oversample", "disable_shuffle", "skip_chat_template"),
    *("disable_detokenize", "no_stream"),
)
_IGNORED_VALUES = (
    *("percentile_metrics", "metric_percentiles", "metadata", "num_warmups"),
    *("request_id_prefix", "ready_check_timeout_sec", "tokenizer_mode"),
)
_IGNORED_SWITCHES = ("disable_tqdm", "skip_tokenizer_init")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.")


def from_vllm(words: list[str]) -> list[str]:
    if words[:1] == ["record"]:
        return words
    words = _spread_adapters(words)
    if words[:1] in (["serve"], ["run-batch"]):
        return [words[0], *_from_vllm_serve(words[1:])]
    mode = words[1] if words[1:] and not words[1].startswith("-") else None
    if words[:1] != ["bench"] or mode in ("compare", "kernels", "startup"):
        return _spread_goodput(words)
    start = 2 if mode else 1
    parsed, rest = _parser(mode).parse_known_args(list(_respell(words[start:])))
    flags = vars(parsed)
    _choose_dataset(flags)
    _set_lengths(flags)
    _name_result(flags)
    if flags.pop("n", "1") != "1":
        raise InputError(
            "bench makes one output for each prompt. Drop --n, or raise --num-prompts."
        )
    if mode == "serve":
        _find_server(flags)
        _fill_body(flags)
    flags = as_engine_options(flags)
    if (is_timed := flags.pop("self_timed", None)) is not None:  # A sweep's switches take values.
        flags["trace_times"] = json.dumps(is_timed) if mode == "sweep" else is_timed
    ignorable = (*_IGNORED_VALUES, *_IGNORED_SWITCHES, "chat_template_kwargs")
    unused = [name for name in ignorable if name in flags]
    if flags.get("backend") == "vllm":
        unused.append("backend")
    if unused:
        logger.warning("Ignored vLLM's %s.", ", ".join(map(_flag, unused)))
    headers = [_word("header", header) for header in flags.pop("header", ())]
    kept = (_word(name, flags[name]) for name in flags if name not in (*unused, *_IMPLIED))
    return _spread_goodput([*words[:start], *kept, *headers, *rest])


def _from_vllm_serve(words: list[str]) -> list[str]:
    parser = _engine_parser()
    for name in ("enable_log_requests", "disable_log_requests"):
        parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction)
    parser.add_argument("--uvicorn-log-level")
    starts_with_model = bool(words) and not words[0].startswith("-")
    if starts_with_model or "--model" in words:  # Otherwise a second name is the model's own.
        parser.add_argument("--served-model-name", nargs="+")
    parsed, rest = parser.parse_known_args(list(_respell(words)))
    flags = vars(parsed)
    if flags.get("tokenizer") in rest:  # It names the model, which is an argument.
        del flags["tokenizer"]
    if flags.get("served_model_name", [])[1:]:
        raise InputError("--served-model-name takes one name. List several in a --config file.")
    flags = as_engine_options(with_server_names(flags))
    return [*(_word(name, value) for name, value in flags.items()), *rest]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _word(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return _flag(name if value else f"no_{name}")
    return f"{_flag(name)}={value}"


def _respell(words: list[str]) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if re.fullmatch(r"--[\w-]+", flag):
            flag = flag.replace("_", "-")
        if flag in _FREE_TEXT and not equals and (text := next(rest, None)) is not None:
            yield f"--{flag.lstrip('-')}={text}"
        else:
            yield _RENAMED.get(flag, flag) + equals + value


def _engine_parser() -> _Parser:
    """Takes the flags that `as_engine_options` translates."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--model")
    parser.add_argument("--tokenizer")
    parser.add_argument("--speculative-config", type=json_value)
    for name in ("enable_chunked_prefill", "trust_remote_code"):
        parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction)
    return parser


def _parser(mode: str | None) -> _Parser:
    """Takes vLLM's own flags, and those of ours that they bear on."""
    parser = _engine_parser()
    if mode == "serve":
        parser.add_argument("--header", nargs="*", action="extend")
    for name in (*_VALUES, *_IGNORED_VALUES, *(_SERVE_VALUES if mode == "serve" else ())):
        parser.add_argument(_flag(name), nargs="*" if name == "metadata" else None)
    for name in _BODY_FIELDS if mode == "serve" else ():
        parser.add_argument(_flag(name), type=json_value)
    for name in ("save_result", "append_result", *_IMPLIED, *_IGNORED_SWITCHES):
        parser.add_argument(_flag(name), action="store_true")
    for name in _DATASET_FLAGS:
        parser.add_argument(_flag(name), type=int if name.endswith("prefix_len") else str)
    parser.add_argument("--self-timed", action=argparse.BooleanOptionalAction)
    return parser


def json_value(word: str) -> Any:
    """argparse calls a wrong value by this function's name."""
    try:
        return json.loads(word)
    except ValueError:
        return float(word)  # Such as .5


def _choose_dataset(flags: Flags) -> None:
    is_named = bool(flags.keys() & {"dataset_name", "dataset_path"})
    path = flags.pop("dataset_path", None)
    name = flags.pop("dataset_name", "sharegpt" if path else "random")
    refuse_unknown([name], _DATASETS, "--dataset-name")
    file_flag, defaults = _DATASETS[name]
    if bool(file_flag) != bool(path):
        verb = "needs a" if file_flag else "takes no"
        raise InputError(f"--dataset-name {name} {verb} --dataset-path.")
    unused = []
    if file_flag:
        flags[file_flag] = path
        unused += ["input_len"] if flags.pop("input_len", None) else []
    for key in [key for key in _DATASET_FLAGS if key in flags]:
        value = flags.pop(key)
        if key.startswith(name) or not is_named:
            flags.setdefault(_DATASET_FLAGS[key], value)
        else:
            unused.append(key)
    if unused:
        logger.warning("--dataset-name %s ignores %s.", name, ", ".join(map(_flag, unused)))
    for key, value in defaults.items():
        flags.setdefault(key, value)
    if name == "custom" and "skip_chat_template" not in flags:
        logger.warning("Unlike vLLM, we put no chat template around a `prompt`. Give `messages`.")
    # vLLM takes these values for "all", "the file's own" and "no limit".
    if path and re.fullmatch(r"0|-\d+", flags.get("num_prompts", "")):
        flags["num_prompts"] = "all"
    for key, unset in (("output_len", "-1"), ("max_concurrency", "0")):
        if flags.get(key) == unset:
            del flags[key]


def _set_lengths(flags: Flags) -> None:
    """vLLM draws lengths around a mean, and puts its prefix before the prompt, not inside it."""
    if not flags.keys() & {"range_ratio", "added_prefix_len"}:
        return
    ratios = _range_ratios(flags.pop("range_ratio", "0"))
    prefix_len = flags.pop("added_prefix_len", 0)
    if prefix_len:
        flags["prefix_len"] = prefix_len
    if "turns" in flags:  # A session's prefix already comes before its new tokens.
        prefix_len = 0
    sides = ("input", DEFAULT_INPUT_LEN, prefix_len), ("output", DEFAULT_OUTPUT_LEN, 0)
    for side, (default, _), extra in sides:
        if not (ratios[side] or extra):
            continue
        mean = str(flags.get(f"{side}_len", default))
        if not mean.isdecimal():
            raise InputError(f"With vLLM's range ratio or prefix, --{side}-len is one number.")
        low = max(1, extra + math.floor(int(mean) * (1 - ratios[side])))
        flags[f"{side}_len"] = f"{low}:{extra + math.ceil(int(mean) * (1 + ratios[side]))}"


def _range_ratios(word: str) -> dict[str, float]:
    try:
        value = json_value(word)
        ratios = value if isinstance(value, dict) else {"input": value, "output": value}
        if all(0 <= ratios[side] < 1 for side in ("input", "output")):
            return ratios
    except (ValueError, TypeError, KeyError):
        pass
    raise InputError('--random-range-ratio is from 0 to below 1, or {"input": X, "output": X}.')


def _name_result(flags: Flags) -> None:
    given = {name: flags.pop(name) for name in list(flags) if "result" in name}
    if given:
        folder = Path(given.get("result_dir", "."))
        folder.mkdir(parents=True, exist_ok=True)
        name = given.get("result_filename") or time.strftime("bench-%Y%m%d-%H%M%S.json")
        path = folder / name
        if "append_result" in given and path.is_file():
            numbered = (folder.joinpath(name).with_stem(f"{Path(name).stem}-{n}") for n in count(2))
            path = next(other for other in numbered if not other.exists())
            logger.warning("A file holds one record, so --append-result writes %s.", path)
        flags["output_json"] = path


def _find_server(flags: Flags) -> None:
    if flags.get("backend") in ("vllm", "openai"):
        del flags["backend"]
    elif flags.get("backend") in ("openai-chat", "openai-embeddings"):
        flags.setdefault("endpoint", flags.pop("backend").removeprefix("openai-"))
    if flags.keys() & {"host", "port"}:
        host = flags.pop("host", "127.0.0.1").strip("[]")
        address = f"[{host}]" if ":" in host else host
        flags.setdefault("base_url", f"http://{address}:{flags.pop('port', 8000)}")
    # Our --model is opened for its tokenizer, so the server's name for it moves aside.
    tokenizer = flags.pop("tokenizer", None)
    if tokenizer and tokenizer != flags.get("model"):
        if "base_url" not in flags:
            raise InputError("Our own server uses the tokenizer of --model. Drop --tokenizer.")
        if "model" in flags:
            flags.setdefault("served_model_name", flags["model"])
        flags["model"] = tokenizer


def _fill_body(flags: Flags) -> None:
    is_chat = "chat" in flags.get("endpoint", "").lower().split("/")
    names = [name for name in _BODY_FIELDS if is_chat or name != "chat_template_kwargs"]
    fields = {name: flags.pop(name) for name in names if name in flags}
    if is_chat and "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if fields:
        try:
            flags["extra_body"] = json.dumps(fields | json.loads(flags.get("extra_body", "{}")))
        except (ValueError, TypeError):
            raise InputError("--extra-body must be a JSON object.") from None


def _spread_goodput(words: list[str]) -> list[str]:
    """Click gives a flag one value, and vLLM's users write `--goodput ttft:500 tpot:50`."""
    spread: list[str] = []
    for previous, word in pairwise(["", *words]):
        follows_goodput = spread[-2:-1] == ["--goodput"] or previous.startswith("--goodput=")
        if follows_goodput and re.match(r"\w+:", word):
            spread.append("--goodput")
        spread.append(word)
    return spread


def _spread_adapters(words: list[str]) -> list[str]:
    """Likewise for `--lora-modules a=PATH b=PATH`. Only `bench` takes a bare name."""
    pattern = r"[^-]" if words[:1] == ["bench"] else r"[^-].*=|\{"
    flags = "--lora-modules", "--lora_modules"
    spread: list[str] = []
    for word in words:
        if len(spread) > 1 and spread[-2] in flags and re.match(pattern, word):
            spread.append(flags[0])
        spread.append(word)
    return spread
