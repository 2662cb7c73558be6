"""OpenAI's batch files: a request to a line, and its result on the same line of the output."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from minivllm.errors import InputError
from minivllm.records.record import json_problem
from minivllm.utils.files import read_text, without_fence

Json = dict[str, Any]

MAX_BATCH_BYTES = 1 << 30
_SHAPE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


@dataclass
class BatchLine:
    number: int
    id: str  # A digest of the line and the model, by which a later run knows the result.
    text: str
    custom_id: str | None = None
    problem: str | None = None  # Why the line is no request.


def read_batch(path: Path, model: str) -> list[BatchLine]:
    lines: list[BatchLine] = []
    first_use: dict[str | None, int] = {}  # By custom_id.
    has_objects = False
    # `splitlines` would also split at the U+2028 that a JSON string may hold.
    for number, text in enumerate(without_fence(read_text(path, MAX_BATCH_BYTES)).split("\n"), 1):
        if not (text := text.strip().removeprefix("\ufeff")):  # Joined files keep their BOMs.
            continue
        digest = hashlib.sha256(json.dumps([model, len(lines), text]).encode()).hexdigest()
        lines.append(line := BatchLine(number, f"batch_req_{digest[:32]}", text))
        try:
            request = json.loads(text)
        except json.JSONDecodeError as error:
            line.problem = f"The line is {json_problem(error)}"
            continue
        except (ValueError, RecursionError):
            line.problem = "The JSON is nested too deep, or has too long a number."
            continue
        if isinstance(request, dict):
            has_objects = True
            line.custom_id = request.get("custom_id")
        line.problem = _problem(request)
        if not isinstance(line.custom_id, str):
            line.custom_id = None
        elif (first := first_use.setdefault(line.custom_id, number)) != number:
            line.problem = f"custom_id repeats that of line {first}. Give each its own."
    if not has_objects:
        raise InputError(f"{path} has no requests. Write each on one line, as {_SHAPE}.")
    return lines


def _problem(request: Any) -> str | None:
    if not isinstance(request, dict):
        return f"A request is a JSON object, as in {_SHAPE}."
    for name, kind in (("custom_id", str), ("url", str), ("body", dict)):
        if not isinstance(request.get(name), kind):
            return f"{name} must be {'a string' if kind is str else 'a JSON object'}."
    if str(request.get("method", "POST")).upper() != "POST":
        return "method must be POST."
    if request["body"].get("stream"):
        return "A batch cannot stream. Leave out stream."
    return None


def result_line(line: BatchLine, status: int, body: Json) -> Json:
    """A failure is in the response, where OpenAI puts it, and in `error`, where vLLM does."""
    error = None
    if status != 200:
        code = body["error"].get("code") or body["error"]["type"]
        error = {"code": code, "message": body["error"]["message"], "line": line.number}
    response = {"status_code": status, "request_id": line.id.removeprefix("batch_"), "body": body}
    return {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}


class BatchOutput:
    """Results are only appended, so any interruption leaves whole lines and at most part of one."""

    def __init__(self, path: Path, lines: list[BatchLine]) -> None:
        self._path = path
        self._file: TextIO | None = None  # A run that has no result leaves no file.
        self.num_done = self.num_failed = 0
        if path.is_file():
            with self._writing(), path.open("rb") as file:
                size = sum(self._take_earlier(text, lines) for text in file)
                if size < file.tell():
                    os.truncate(path, size)

    def _take_earlier(self, text: bytes, lines: list[BatchLine]) -> int:
        """Checks a line of an earlier run, and returns how many of its bytes stay."""
        where = f"Cannot resume {self._path}: its line {self.num_done + 1:,}"
        advice = "Delete the file, or name another."
        is_expected = self.num_done < len(lines)
        start = json.dumps({"id": lines[self.num_done].id})[:-1].encode() if is_expected else b""
        if not (is_expected and start.startswith(text[: len(start)])):
            raise InputError(f"{where} is not a result of this input and model. {advice}")
        if not text.endswith(b"\n"):
            return 0
        try:
            self._count(json.loads(text))
        except (ValueError, KeyError):
            raise InputError(f"{where} is damaged. {advice}") from None
        return len(text)

    def append(self, result: Json) -> None:
        with self._writing():
            self._file = self._file or self._path.open("a")
            self._file.write(json.dumps(result) + "\n")
            self._file.flush()
        self._count(result)

    def close(self) -> None:
        if self._file:
            with self._writing():
                self._file.close()

    def _count(self, result: Json) -> None:
        self.num_failed += result["error"] is not None
        self.num_done += 1

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}.") from error
