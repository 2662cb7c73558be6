"""The responses that a later request may fetch or continue."""

import json
import threading
from collections import OrderedDict

from minivllm.server.errors import ApiError
from minivllm.server.request_body import Json


class ResponseStore:
    """It drops the least recently used. Each has all its input, so it outlives those before it."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, str] = OrderedDict()  # As ASCII, a byte to a character.
        self._num_bytes = 0
        self._lock = threading.Lock()  # Whole replies are built on other threads.

    def put(self, response: Json, input_items: list[Json]) -> bool:
        """Returns whether it fits."""
        entry = json.dumps([response, input_items])
        if len(entry) > self._max_bytes or not self._max_entries:
            return False
        with self._lock:
            self._entries[response["id"]] = entry
            self._num_bytes += len(entry)
            while len(self._entries) > self._max_entries or self._num_bytes > self._max_bytes:
                self._num_bytes -= len(self._entries.popitem(last=False)[1])
        return True

    def get(self, response_id: str, field: str | None = None) -> tuple[Json, list[Json]]:
        """A response and its input. `field` is the one that named it."""
        with self._lock:
            entry = self._find(response_id, field)
            self._entries.move_to_end(response_id)
        response, input_items = json.loads(entry)
        return response, input_items

    def size(self, response_id: str | None) -> int:
        return len(self._entries.get(response_id or "", ""))

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._num_bytes -= len(self._find(response_id, None))
            del self._entries[response_id]

    def _find(self, response_id: str, field: str | None) -> str:
        if response_id in self._entries:
            return self._entries[response_id]
        message = (
            f"The response {response_id[:80]!r} is not stored: it never was, or has been deleted "
            "or dropped for newer ones. Send the whole conversation as input."
        )
        is_previous = field == "previous_response_id"  # OpenAI gives that one a 400 and a code.
        code = "previous_response_not_found" if is_previous else None
        raise ApiError(400 if is_previous else 404, message, field, code)
