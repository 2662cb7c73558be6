"""Conversations in text: ShareGPT's, OpenAI's `messages`, and AIPerf's rows and `turns`."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from minivllm.errors import InputError
from minivllm.text.prompt_file import as_number, lower_keys
from minivllm.utils.options import check, integer
from minivllm_bench.workloads.options import DEFAULT_OUTPUT_LEN, MAX_LENGTH
from minivllm_bench.workloads.traces.columns import Columns, find_roles, is_output_length
from minivllm_bench.workloads.traces.sessions import is_missing
from minivllm_bench.workloads.traces.trace import Trace, Units, left_out, turns_left_out

Json = dict[str, Any]
JsonValues = Iterable[tuple[str, Any]]  # Each value follows its place in the file: "line 3".

TEXT_KEYS = (
    "conversations",
    "messages",
    "prompt_token_ids",
    "prompt",
    "text_input",
    "text",
    "texts",
)
_USER_ROLES = {"human", "user"}
_ASSISTANT_ROLES = {"gpt", "assistant", "chatgpt", "bing", "bard", "function_call"}
_STAND_IN = "The-answer-goes-here"


class Encoder(NamedTuple):
    text: Callable[[str], list[int]]  # Adds no special tokens.
    first_text: Callable[[str], list[int]]  # For the plain text that opens a session.
    render_chat: Callable[[list[Any]], str] | None = None


class _Turn(NamedTuple):
    new: Any  # Text, messages or token ids: what comes between the last answer and this one.
    answer: str | None = None
    num_messages: int = 0  # Counted only in ShareGPT, which may have messages in no turn.


def flatten_turns(items: JsonValues) -> Iterator[tuple[str, Any]]:
    """Gives each of an object's `turns` as a row of that session."""
    for place, item in items:
        fields = lower_keys(item) if isinstance(item, dict) else {}
        if not (isinstance(fields.get("turns"), list) and fields["turns"]):
            yield place, item
            continue
        turns = fields.pop("turns")
        key = find_roles(list(fields)).get("session", ["session_id"])[0]
        session = {key: place if is_missing(fields.get(key)) else fields[key]}
        for number, turn in enumerate(turns, 1):
            own = lower_keys(turn) if isinstance(turn, dict) else {"text": turn}
            yield f"{place}, turn {number}", (fields if number == 1 else {}) | own | session


def read_conversations(items: JsonValues, name: str, encoder: Encoder, units: Units) -> Trace:
    """Without `units.sessions`, each conversation gives only its first turn."""
    reader = _Reader(encoder, units.sessions)
    for place, item in items:
        try:
            reader.add(place, item)
        except InputError as error:
            raise InputError(f"{name}, {place}: {error}") from None
    if not reader.places:
        raise InputError(f"{name} holds no conversation with a question and its answer.")
    keys = reader.keys
    if "conversations" in keys:
        format = "ShareGPT"
    elif "text_input" in keys or (keys.keys() & {"text", "texts"} and "output_length" in keys):
        format = "AIPerf"
    else:
        format = "messages" if "messages" in keys else "prompts"
    columns = Columns(
        file=name,
        format=format,
        names=reader.names,
        values={role: [row.get(role) for row in reader.rows] for role in reader.names},
        place=reader.places.__getitem__,
        units=units,
        all_names=list(reader.unused),
        notes=reader.notes(),
        prompts=reader.prompts,
        texts=reader.texts,
    )
    return replace(columns.to_trace(), format=format)


def num_turns(messages: list[Any]) -> int:
    return len(_split_messages(messages))


class _Reader:
    """Makes a row of each turn, with its new tokens."""

    def __init__(self, encoder: Encoder, all_turns: bool) -> None:
        self._encoder = encoder
        self._all_turns = all_turns
        self.names = {"input": "input_length", "output": "output_length"}
        self.names |= {"session": "session_id"} if all_turns else {}
        self.rows: list[Json] = []  # Values by role.
        self.places: list[str] = []
        self.prompts: list[list[int]] = []
        self.texts: list[Any] = []
        self.keys: Json = {}
        self.unused: Json = {}
        self._last_messages: dict[str, list[Any]] = {}  # For each session that has begun.
        self._unanswered: list[str] = []  # These two hold places.
        self._stray_messages: list[str] = []
        self._num_left_out = 0
        self._num_without_length = 0

    def add(self, place: str, item: Any) -> None:
        fields = lower_keys(item) if isinstance(item, dict) else {}
        fields = {key: value for key, value in fields.items() if value is not None}
        self.keys |= dict.fromkeys(fields)
        key = next((key for key in TEXT_KEYS if key in fields), None)
        if key is None:
            raise InputError('expected an object with "conversations", "messages" or "text".')
        content = fields.pop(key)
        row = {}
        for role, (field, *_) in find_roles(list(fields)).items():
            if role in ("time", "date", "delay", "session"):
                self.names.setdefault(role, field)
                row[role] = fields.pop(field)
        session = place if is_missing(row.get("session")) else str(row["session"])
        turns = self._turns(key, content, self._last_messages.get(session))
        if not turns:
            self._unanswered.append(place)
        elif key == "conversations":
            self._stray_messages += [place] * (len(content) - sum(t.num_messages for t in turns))
        for turn in turns:
            is_first = session not in self._last_messages
            self._last_messages[session] = content if key == "messages" else []
            if not (is_first or self._all_turns):
                self._num_left_out += 1
                continue
            tokens = self._encode(key, turn.new, is_first)
            lengths = {"input": len(tokens), "output": self._output_len(turn, fields)}
            self.rows.append(row | lengths | {"session": session})
            self.places.append(place)
            self.prompts.append(tokens)
            self.texts.append(None if key == "prompt_token_ids" else turn.new)
            row = {"delay": row.get("delay")}  # The time is the first turn's.
        self.unused |= dict.fromkeys(field for field in fields if field != "id")

    def notes(self) -> list[str]:
        dropped = {
            "conversation(s) with no answered question": self._unanswered,
            "message(s) outside any answered turn": self._stray_messages,
        }
        notes = [turns_left_out(self._num_left_out)] if self._num_left_out else []
        notes += [left_out(len(at), what, at[0]) for what, at in dropped.items() if at]
        if 0 < self._num_without_length < len(self.rows):
            notes.append(
                f"{self._num_without_length:,} turn(s) have no answer or output length, "
                f"and get {DEFAULT_OUTPUT_LEN[0]} tokens."
            )
        return notes

    def _turns(self, key: str, content: Any, last_messages: list[Any] | None) -> list[_Turn]:
        if key == "conversations":
            return _split_sharegpt(content, with_system=self._all_turns)
        if key == "messages":
            turns = _split_messages(content)
            # A log repeats the whole history in each request of a session.
            if last_messages and content[: len(last_messages)] == last_messages:
                return turns[num_turns(last_messages) :] or turns[-1:]
            return turns
        if key == "texts" and isinstance(content, list):
            content = " ".join(map(str, content))
        is_ids = isinstance(content, list) and all(type(id) is int and id >= 0 for id in content)
        if not (content and (is_ids if key == "prompt_token_ids" else isinstance(content, str))):
            raise InputError(f'"{key}" is empty or of the wrong type.')
        return [_Turn(content)]

    def _encode(self, key: str, new: Any, is_first: bool) -> list[int]:
        encoder = self._encoder
        if key == "prompt_token_ids":
            return list(new)
        if key != "messages":
            return (encoder.first_text if is_first and key != "conversations" else encoder.text)(
                new
            )
        if not encoder.render_chat:
            raise InputError("messages need a chat template.")
        if is_first:
            return encoder.text(encoder.render_chat(new))
        # What the template writes after an answer closes it, holds the turn, and opens the next.
        history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
        _, found, text = encoder.render_chat(history + new).partition(_STAND_IN)
        if not found:
            raise InputError("The chat template leaves out earlier answers. Drop --turns.")
        return encoder.text(text)

    def _output_len(self, turn: _Turn, fields: Json) -> int:
        if turn.answer:
            return max(1, len(self._encoder.text(turn.answer)))
        for key in fields:
            if key == "max_tokens" or is_output_length(key):
                return int(check(key, as_number(fields.pop(key)), integer(1, MAX_LENGTH)))
        self._num_without_length += 1
        return DEFAULT_OUTPUT_LEN[0]


def _split_sharegpt(conversation: Any, with_system: bool) -> list[_Turn]:
    """Its questions that have answers. The first is a user's, right before its answer."""
    try:
        messages = list(map(_role_and_text, conversation))
    except (AttributeError, KeyError, TypeError):
        raise InputError('expected "conversations" with "from" and "value" in each turn.') from None
    turns: list[_Turn] = []
    asked: list[tuple[str, str]] = []  # The messages since the last answer.
    for role, text in messages:
        if role not in _ASSISTANT_ROLES:
            asked.append((role, text))
            continue
        if turns:
            parts = [part for _, part in asked if part]
        elif asked and asked[-1][0] in _USER_ROLES and asked[-1][1]:
            parts = [part for who, part in asked if with_system and who == "system"] + [
                asked[-1][1]
            ]
        else:
            parts = []
        if parts and text:
            turns.append(_Turn("\n".join(parts), text, len(parts) + 1))
        asked = []
    return turns


def _role_and_text(message: Json) -> tuple[str, str]:
    message = lower_keys(message)
    text = message.get("value") or message.get("content")
    return str(message.get("from") or message["role"]).lower(), text if isinstance(
        text, str
    ) else ""


def _split_messages(messages: Any) -> list[_Turn]:
    """A turn ends at each answer. An answer before any user's message is part of the prompt."""
    is_list = isinstance(messages, list) and messages
    if not (is_list and all(isinstance(one, dict) and "role" in one for one in messages)):
        raise InputError('expected "messages" with a "role" in each.')
    turns: list[_Turn] = []
    new: list[Json] = []
    for is_answer, group in groupby(messages, lambda one: one["role"] == "assistant"):
        if is_answer and any(one["role"] not in ("system", "developer") for one in new):
            turns.append(_Turn(new, "".join(map(_answer_text, group))))
            new = []
        else:
            new += group
    return [*turns, _Turn(new)] if new else turns


def _answer_text(message: Json) -> str:
    """What the model wrote, calls of tools included."""
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = [str(part.get("text") or "" if isinstance(part, dict) else part) for part in parts]
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else call
        texts.append(json.dumps(function, ensure_ascii=False))
    return "".join(texts)
