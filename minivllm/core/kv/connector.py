"""The tier after swap: prompts' blocks, in a store that other engines use too.

A new request waits outside the scheduler while its blocks are fetched. They enter the pool as
cached blocks, so admission finds them as it would any others.
"""

import hashlib
import math
import time
from collections import OrderedDict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple, Protocol

from minivllm.core.kv.manager import KVManager
from minivllm.core.request import Request
from minivllm.core.step import FREED, Executor, Span, StepPlan

KEYS_REMEMBERED = 100_000
TRUST_SECONDS = 60  # Then a block in use is sent again: the store may have lost it.
IDLE_WAIT_SECONDS = 0.01  # Then the loop may take other requests.


class Store(Protocol):
    """No method raises, and only `close` waits."""

    timeout: float

    def fetch(self, keys: list[bytes], into: list[bytes]) -> Future[None] | None:
        """Appends sound values up to the first that is missing. None if the store is down."""

    def has_room(self, blocks: int) -> bool: ...

    def put(self, keys: list[bytes], values: list[bytes]) -> Future[bool]: ...

    def close(self) -> None: ...


class BlockAccess(Executor, Protocol):
    def read_blocks(self, blocks: list[int]) -> list[bytes]: ...

    def write_blocks(self, blocks: list[int], contents: list[bytes]) -> None: ...


class _Fetch(NamedTuple):
    request: Request
    first: int  # The index of the first block that was asked for.
    keys: list[bytes]
    values: list[bytes]
    done: Future[None]
    deadline: float


class SharedTier:
    def __init__(
        self, store: Store, kv: KVManager, executor: BlockAccess, namespace: bytes
    ) -> None:
        """`namespace` stands for all but the tokens that a block's bytes depend on."""
        self.store, self._kv, self._executor, self.namespace = store, kv, executor, namespace
        self.fetching: dict[int, _Fetch] = {}
        self._stored: OrderedDict[bytes, tuple[float, Future[bool] | None]] = OrderedDict()

    def hold_back(self, request: Request) -> bool:
        """Whether the request now waits for a fetch."""
        reusable, first = self._kv.reusable_blocks(request), self._kv.cached_blocks(request)
        keys, values = self._keys(request, reusable)[first:], list[bytes]()
        if not (done := keys and self.store.fetch(keys, values)):
            return False
        deadline = time.monotonic() + self.store.timeout
        self.fetching[request.id] = _Fetch(request, first, keys, values, done, deadline)
        return True

    def arrivals(self, may_wait: bool) -> list[Request]:
        """Those whose fetch is over. One that is late takes what has come so far."""
        if may_wait:
            wait([one.done for one in self.fetching.values()], IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        now = time.monotonic()
        over = [one for one in self.fetching.values() if one.done.done() or now > one.deadline]
        for fetch in over:
            del self.fetching[fetch.request.id]
            fetch.done.cancel()
            self._adopt(fetch, fetch.values[:])
        return [fetch.request for fetch in over]

    def offer(self, request: Request, span: Span) -> None:
        """Uploads a prompt's blocks after its last span, or before a window frees them."""
        is_due = (
            span.end <= request.num_prompt if self._kv.window else span.end == request.num_prompt
        )
        if not is_due:
            return
        keys = self._keys(request, span.end // self._kv.block_size)
        pairs = zip(keys, span.blocks, strict=False)
        new = {key: block for key, block in pairs if block != FREED and not self._is_stored(key)}
        if new and self.store.has_room(len(new)):
            contents = self._executor.read_blocks(list(new.values()))
            self._remember(list(new), self.store.put(list(new), contents))

    def _adopt(self, fetch: _Fetch, values: list[bytes]) -> None:
        for key in fetch.keys[len(values) :]:  # Expired, evicted or damaged.
            self._stored.pop(key, None)
        self._remember(fetch.keys[: len(values)], None)
        if placed := self._kv.adopt(fetch.request, fetch.first, len(values)):
            if any(transfers := self._kv.take_transfers()):  # What they held goes to swap first.
                self._executor.execute(StepPlan((), transfers))
            self._executor.write_blocks(
                list(placed.values()), [values[index - fetch.first] for index in placed]
            )

    def _is_stored(self, key: bytes) -> bool:
        since, upload = self._stored.get(key, (-math.inf, None))
        failed = upload and upload.done() and not upload.result()
        return time.monotonic() - since < TRUST_SECONDS and not failed

    def _remember(self, keys: list[bytes], upload: Future[bool] | None) -> None:
        self._stored.update(dict.fromkeys(keys, (time.monotonic(), upload)))
        while len(self._stored) > KEYS_REMEMBERED:
            self._stored.popitem(last=False)

    def _keys(self, request: Request, count: int) -> list[bytes]:
        """Nothing can confirm a hit here, so the chain is of digests that do not collide."""
        keys, size = [self.namespace], self._kv.block_size
        for index in range(count):
            content = repr(request.block_content(index, size)).encode()
            keys.append(hashlib.sha256(keys[-1] + content).digest())
        return keys[1:]
