"""Reads engine options from a YAML file, or from `name=value` words."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from minivllm.errors import InputError
from minivllm.utils.files import read_text

Check = Callable[..., object]  # Takes a file's options, so that its error can name the file.

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
_TEXTS = {"kv_store", "ray_address", "model", "speculative_model", "length_history", "swap_dir"}


def read_options(path: Path, check: Check) -> dict[str, Any]:
    source = read_text(path, MAX_CONFIG_BYTES)
    try:
        options = _parse_options(source)
        version = options.pop("schema_version", CONFIG_VERSION)
        if version != CONFIG_VERSION:
            raise InputError(f"schema_version {version!r} is not known. Upgrade minivllm.")
        check(**options)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({error.problem}).") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None
    return options


def _parse_options(source: str) -> dict[str, Any]:
    """Reads pair by pair, because a YAML loader lets a repeated key win in silence."""
    loader = yaml.SafeLoader(source)
    root = loader.get_single_node()
    if root is None or root.value == "":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError("expected lines of `option: value`, such as `block_size: 32`.")
    options: dict[str, Any] = {}
    for key, value in root.value:
        name = option_name(str(key.value))
        if name in options:
            raise InputError(f"{name} is set again on line {key.start_mark.line + 1}. Keep one.")
        options[name] = loader.construct_object(value, deep=True)
    # A key with no value leaves its default.
    return {name: _unquote(name, value) for name, value in options.items() if value is not None}


def read_assignments(words: Sequence[str], check: Check) -> dict[str, Any]:
    """Options from words that are each `name=value`, or the name of a YAML file."""
    options: dict[str, Any] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if Path(word).is_file() or word.endswith((".yaml", ".yml")):
            options |= read_options(Path(word), check)
        elif equals:
            options[option_name(name)] = _unquote(option_name(name), value)
        else:
            raise InputError(f"Expected a YAML file or pairs such as block_size=32, not {word!r}.")
    return options


def option_name(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_")


def _unquote(name: str, value: Any) -> Any:
    """Templating tools quote every value: "32" is 32 wherever text is not wanted."""
    if isinstance(value, str) and name not in _TEXTS:
        if re.fullmatch(r"[\d.]+e-?\d+", value):  # A number everywhere but in YAML 1.1.
            return float(value)
        with contextlib.suppress(yaml.YAMLError):
            return yaml.safe_load(value)
    return value
