"""Shares the KV of prompts with other engines, through an external store.

A new request waits outside the scheduler while its blocks are fetched. They enter the pool as
cached blocks, so admission finds them as it would any others.
"""

import hashlib
import time
from collections import OrderedDict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from minivllm.core.executor import Executor
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.request import Request
from minivllm.core.step import Span, StepPlan

MAX_KNOWN_KEYS = 100_000
REUPLOAD_SECONDS = 60  # After this long, the store may have lost a block, so it is sent again.
IDLE_WAIT_SECONDS = 0.01  # An idle engine waits this long for a fetch before it looks for work.


class KVStore(Protocol):
    """No method raises, and only `close` blocks."""

    timeout: float

    def fetch(self, keys: list[bytes], into: list[bytes]) -> Future[None] | None:
        """Appends values up to the first that is missing or damaged. None if the store is down."""

    def has_room(self, num_blocks: int) -> bool: ...

    def put(self, keys: list[bytes], values: list[bytes]) -> Future[bool]: ...

    def close(self) -> None: ...


class _Fetch(NamedTuple):
    request: Request
    first_block: int
    keys: list[bytes]
    values: list[bytes]  # The store's thread appends to this list.
    future: Future[None]
    deadline: float


@dataclass
class KVConnector:
    store: KVStore
    kv: KVCacheManager
    executor: Executor
    namespace: bytes  # A digest of all that a block's bytes depend on, besides its tokens.

    def __post_init__(self) -> None:
        self.fetches: dict[int, _Fetch] = {}  # By request id.
        # When each key was last seen in the store or sent to it, and the upload if it was sent.
        self._known: OrderedDict[bytes, tuple[float, Future[bool] | None]] = OrderedDict()

    def start_fetch(self, request: Request) -> bool:
        """Asks for the blocks that are not cached here. Returns whether the request must wait."""
        first_block = len(self.kv.find_cached_prefix(request)[0])
        keys = self._keys(request, self.kv.max_cached_blocks(request))[first_block:]
        values: list[bytes] = []
        future = self.store.fetch(keys, values) if keys else None
        if future is None:
            return False
        deadline = time.monotonic() + self.store.timeout
        self.fetches[request.id] = _Fetch(request, first_block, keys, values, future, deadline)
        return True

    def finish_fetches(self, may_wait: bool) -> list[Request]:
        """The requests that can now be scheduled. A late fetch gives what has come so far."""
        if may_wait:
            futures = [fetch.future for fetch in self.fetches.values()]
            wait(futures, IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        ready = []
        for fetch in list(self.fetches.values()):
            if fetch.future.done() or time.monotonic() > fetch.deadline:
                del self.fetches[fetch.request.id]
                fetch.future.cancel()
                self._write_to_pool(fetch, fetch.values.copy())
                ready.append(fetch.request)
        return ready

    def upload(self, request: Request, span: Span) -> None:
        """Sends a prompt's blocks after its last span, or after each if a window frees them."""
        is_prompt_chunk = span.end < request.num_prompt
        if not (span.end == request.num_prompt or (is_prompt_chunk and any(self.kv.windows))):
            return
        keys = self._keys(request, span.end // self.kv.block_size)
        new = {
            key: blocks
            for index, key in enumerate(keys)
            if not self._is_stored(key) and (blocks := self.kv.find_blocks(request, index))
        }
        if new and self.store.has_room(len(new)):
            values = self.executor.read_blocks(list(new.values()))
            self._remember(list(new), self.store.put(list(new), values))

    def _write_to_pool(self, fetch: _Fetch, values: list[bytes]) -> None:
        self._remember(fetch.keys[: len(values)], None)
        for missing_key in fetch.keys[len(values) :]:
            self._known.pop(missing_key, None)
        indices = range(fetch.first_block, fetch.first_block + len(values))
        added = self.kv.add_cached_blocks(fetch.request, indices)
        if not added:
            return
        transfers = self.kv.take_transfers()
        if any(transfers):  # What the blocks held is swapped out before they are overwritten.
            self.executor.execute(StepPlan((), transfers))
        added_values = [values[index - indices.start] for index in added]
        self.executor.write_blocks(list(added.values()), added_values)

    def _is_stored(self, key: bytes) -> bool:
        if key not in self._known:
            return False
        since, upload = self._known[key]
        has_failed = upload and upload.done() and not upload.result()
        return time.monotonic() - since < REUPLOAD_SECONDS and not has_failed

    def _remember(self, keys: list[bytes], upload: Future[bool] | None) -> None:
        self._known.update(dict.fromkeys(keys, (time.monotonic(), upload)))
        while len(self._known) > MAX_KNOWN_KEYS:
            self._known.popitem(last=False)

    def _keys(self, request: Request, num_blocks: int) -> list[bytes]:
        """The store has no tokens to confirm a hit with, so keys are cryptographic digests."""
        keys = [self.namespace]
        for index in range(num_blocks):
            content = repr(request.block_content(index, self.kv.block_size)).encode()
            keys.append(hashlib.sha256(keys[-1] + content).digest())
        return keys[1:]
