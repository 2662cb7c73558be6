"""Changes some options of a YAML file, and keeps the rest of it as its owner wrote it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from minivllm.config.config_reader import CONFIG_VERSION, MAX_CONFIG_BYTES, option_name
from minivllm.errors import InputError
from minivllm.utils.files import check_writable, read_text, write_atomically


def check_updatable(path: Path) -> None:
    check_writable(path)
    _read(path)


def update_config(path: Path, options: Mapping[str, Any]) -> None:
    source, stored = _read(path)
    names = {option_name(str(key)): key for key in stored}
    changes = {names.get(name, name): value for name, value in options.items()}
    if not stored:
        changes = {"schema_version": CONFIG_VERSION} | changes
    for key, value in changes.items():
        source = _set(source, str(key), value)
    try:
        in_place = yaml.safe_load(source) == stored | changes
    except yaml.YAMLError:
        in_place = False
    # A layout that a line's edit would break, such as {a: 1}, is written afresh.
    write_atomically(
        path, source if in_place else yaml.safe_dump(stored | changes, sort_keys=False)
    )


def _set(source: str, key: str, value: Any) -> str:
    line = re.compile(rf"^(['\"]?{re.escape(key)}['\"]?[ \t]*:)[^#\n]*?([ \t]+#.*)?$", re.MULTILINE)
    edited, found = line.subn(lambda match: f"{match[1]} {value}{match[2] or ''}", source)
    if found:
        return edited
    return source + "\n" * (source[-1:] not in ("", "\n")) + f"{key}: {value}\n"


def _read(path: Path) -> tuple[str, dict[Any, Any]]:
    source = read_text(path, MAX_CONFIG_BYTES) if path.is_file() else ""
    try:
        stored = yaml.safe_load(source)
    except (yaml.YAMLError, RecursionError):
        stored = False
    if not isinstance(stored, dict | None):
        raise InputError(f"{path} is not a YAML file of options, so it is left as it is.")
    return source, stored or {}
