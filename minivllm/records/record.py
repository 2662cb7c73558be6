"""The JSON records that commands write. docs/records.md gives their fields."""

import json
import unicodedata
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from minivllm._version import __version__
from minivllm.errors import InputError
from minivllm.records.git import git_state
from minivllm.utils.files import read_text, reading, without_prose

Record = dict[str, Any]  # As a writer builds it. reader.py returns typed records.

SCHEMA_VERSION = 1
MAX_RECORD_BYTES = 1 << 30


def new_record(kind: str, **content: Any) -> Record:
    return {
        "schema_version": SCHEMA_VERSION,
        "kind": kind,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "minivllm_version": __version__,
        "git": git_state(),
        **content,
    }


def dump_record(record: Record) -> str:
    """JSON with a line for each top-level key, so that raw samples do not take a line each."""
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}"
        for key, value in record.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_json(path: Path) -> Record:
    """Any JSON object, such as a config.json. A record of an unknown version is refused."""
    try:
        with reading(path):
            content = json.loads(without_prose(read_text(path, MAX_RECORD_BYTES)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {json_problem(error)}") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    check_version(content, str(path))
    return content


def json_problem(error: json.JSONDecodeError) -> str:
    """Names a character that only looks like a space or a quote, or a line of prose."""
    found = error.doc[error.pos : error.pos + 1]
    detail = "" if found.isascii() else f", and found {unicodedata.name(found, ascii(found))}"
    line = error.doc[error.pos : error.pos + 40].partition("\n")[0]
    is_prose = error.colno == 1 and (found.isalpha() or found in ("#", "*", "`"))
    advice = f" Remove the text {line!r}." if is_prose else ""
    return f"not valid JSON ({error.msg}{detail}).{advice}"


def is_record(content: Record) -> bool:
    return "schema_version" in content and isinstance(content.get("kind"), str)


def check_version(content: Record, name: str) -> None:
    if is_record(content) and content["schema_version"] != SCHEMA_VERSION:
        raise InputError(
            f"{name} has schema_version {content['schema_version']!r}, and this minivllm reads "
            f"{SCHEMA_VERSION}. Upgrade minivllm."
        )
