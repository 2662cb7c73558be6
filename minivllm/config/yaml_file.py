"""Engine options in YAML: reads a file or `name=value` words, and edits a file in place."""

import contextlib
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.files import check_writable, locked, read_text, without_fence, write_atomically

Validator = Callable[..., object]  # Takes a file's options as keywords, and raises if one is wrong.

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
_TAG = "tag:yaml.org,2002:"
_LOOKS_TYPED = {_TAG + kind for kind in ("float", "int", "bool")}
_TEXT_KEYS = {
    *("model", "speculative_model", "kv_store", "ray_address", "length_history", "swap_dir"),
    *("host", "served_model_name", "api_key", "chat_template", "tokenizer"),
}
# Outside quotes and comments, a character that passes for a space, for nothing or for a colon.
_LOOKALIKE = re.compile(
    "^[^#\"'\n]*?([\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff\uff1a])", re.MULTILINE
)


def read_options(path: Path, check: Validator) -> dict[str, Any]:
    """`check` runs here, so that its error can name the file."""
    from ruamel.yaml.constructor import DuplicateKeyError
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    source = without_fence(read_text(path, MAX_CONFIG_BYTES))
    try:
        stored = _load_mapping(source).items()
        # A key with no value keeps its default.
        options = {name: _unquote(name, value) for name, value in stored if value is not None}
        version = options.pop("schema_version", CONFIG_VERSION)
        if version != CONFIG_VERSION:
            raise InputError(f"schema_version {version!r} is not known. Upgrade minivllm.")
        check(**options)
    except DuplicateKeyError as error:
        line = error.problem_mark.line + 1
        raise InputError(f"{path}: an option is set again on line {line}. Keep one.") from None
    except MarkedYAMLError as error:
        _blame_lookalike(source, path)
        line = error.problem_mark.line + 1
        raise InputError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except (ValueError, YAMLError, RecursionError) as error:  # A bad date is a plain ValueError.
        _blame_lookalike(source, path)
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
    return options


def _blame_lookalike(source: str, path: Path) -> None:
    """YAML takes it for a letter, and then fails on something that seems unrelated."""
    if match := _LOOKALIKE.search(source):
        line = source.count("\n", 0, match.end()) + 1
        found = f"{unicodedata.name(match[1]).lower()} (U+{ord(match[1]):04X})"
        raise InputError(f"{path}, line {line}: YAML takes the {found} for a letter. Retype it.")


def read_assignments(words: Sequence[str], check: Validator) -> dict[str, Any]:
    """Options from words that are each `name=value`, or the name of a YAML file."""
    options: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if Path(word).is_file() or word.endswith((".yaml", ".yml")):
            options |= read_options(Path(word), check)
        elif equals:
            name = _option_name(key)
            options[name] = _unquote(name, value)
        else:
            raise InputError(f"Expected a YAML file or pairs such as block_size=32, not {word!r}.")
    return options


def check_updatable(path: Path) -> None:
    check_writable(path)
    _read_for_update(path)


def update_config(path: Path, options: Mapping[str, Any]) -> None:
    """Sets these options, and keeps the file's other keys, their spelling and its comments."""
    with locked(path, wait=True):
        write_atomically(path, _with_options(_read_for_update(path), options))


def _with_options(source: str, options: Mapping[str, Any]) -> str:
    from ruamel.yaml import YAML
    from ruamel.yaml.comments import CommentedMap

    editor = YAML(typ="rt")
    editor.preserve_quotes = True
    editor.width = MAX_CONFIG_BYTES  # No line is wrapped.
    # A round trip drops comments above `---`, so the lines above the first key are only copied.
    lines = source.splitlines(keepends=True)
    root = _yaml_1_1().compose("".join(lines))
    start = root.start_mark.line if root else len(lines)
    document = editor.load("".join(lines[start:])) or CommentedMap(schema_version=CONFIG_VERSION)
    document.fa.set_block_style()
    spellings = {_option_name(key): key for key in document}
    for name, value in options.items():
        document[spellings.get(name, name)] = value
    edited = io.StringIO()
    editor.dump(document, edited)
    return "".join(lines[:start]) + edited.getvalue()


def _read_for_update(path: Path) -> str:
    from ruamel.yaml.error import YAMLError

    source = read_text(path, MAX_CONFIG_BYTES) if path.is_file() else ""
    try:
        _load_mapping(source)
    except (ValueError, YAMLError, RecursionError):
        _blame_lookalike(source, path)
        raise InputError(f"{path} is not a YAML file of options, so it is left as it is.") from None
    return source.removesuffix("\n") + "\n" if source else ""


def _yaml_1_1() -> Any:
    """YAML 1.1, which vLLM reads too, has `yes` and `off` as booleans."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MantissaNoDotYAML1_1Warning

    warnings.simplefilter("ignore", MantissaNoDotYAML1_1Warning)  # 1e-3 is a number all the same.
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)
    return yaml


def _load_mapping(source: str) -> dict[str, Any]:
    yaml = _yaml_1_1()
    root = yaml.compose(source)
    if root is None or root.tag == _TAG + "null":
        return {}
    if root.id != "mapping" or any(key.id != "scalar" for key, _ in root.value):
        raise InputError("expected lines of `option: value`, such as `block_size: 32`.")
    for key, value in root.value:
        key.value = _option_name(key.value)  # Makes block-size a duplicate of block_size.
        for node in value.value if value.id == "sequence" else [value]:
            if key.value in _TEXT_KEYS and node.tag in _LOOKS_TYPED:
                node.tag = _TAG + "str"  # A folder may be named 1e-4 or n, and a key may be 0123.
    return {str(key): value for key, value in yaml.constructor.construct_document(root).items()}


def _option_name(key: object) -> str:
    return str(key).strip().lower().lstrip("-").replace("-", "_")


def _unquote(name: str, value: Any) -> Any:
    """Templating tools quote every value, so "32" is 32 unless the option takes text."""
    from ruamel.yaml.error import YAMLError

    if isinstance(value, str) and name not in _TEXT_KEYS:
        with contextlib.suppress(YAMLError):
            return _yaml_1_1().load(value)
    return value
