"""KV blocks in Redis or Valkey. Whatever goes wrong there, the engine only computes more."""

import hashlib
import json
import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec

from minivllm.config.engine_config import STORE_PASSWORD_VARIABLE
from minivllm.config.resolved import ResolvedConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# In version 1 of the format, a value is a SHA-256 checksum and then the KV of one run of tokens.
KEY_PREFIX = b"minivllm:kv:1:"
# The last release whose kernels computed other bits than the one before. Keys depend on it.
NUMERICS_VERSION = "0.1.0"
CHECKSUM_BYTES = 32
EXPIRY_SECONDS = 24 * 3600
PAUSE_SECONDS = 10  # After a failure, requests do not wait for the store again for this long.
BATCH_BYTES = 4 << 20
MAX_QUEUED_BYTES = 512 << 20

_OPTIONS_THAT_AFFECT_KV = (
    *("dtype", "quantization", "group_size", "kv_cache_dtype", "arithmetic"),
    *("backend", "block_size", "sliding_window"),
)


def namespace(
    config: ResolvedConfig, checkpoint: Checkpoint, weights_digest: str, block_format: str
) -> bytes:
    """A digest of all that a block's bytes depend on, besides its tokens."""
    options = [getattr(config, name) for name in _OPTIONS_THAT_AFFECT_KV]
    # LongRoPE chooses its factors by the length limit.
    rope_len = config.max_model_len if checkpoint.spec.default_len else None
    facts = [NUMERICS_VERSION, checkpoint.config, weights_digest, block_format, options, rope_len]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def require_client() -> None:
    if not find_spec("redis"):
        raise InputError(
            "--kv-store needs a client. Run `pip install '.[redis]'` in minivllm's folder."
        )


class RedisStore:
    def __init__(self, url: str, timeout: float, block_bytes: int) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self.timeout = timeout
        self._url = url
        self._block_bytes = block_bytes
        self._batch_size = max(1, BATCH_BYTES // block_bytes)
        self._client = redis.Redis.from_url(
            url,
            password=os.environ.get(STORE_PASSWORD_VARIABLE),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=Retry(NoBackoff(), 0),
        )
        self._reader = ThreadPoolExecutor(2, "kv-reader")
        self._writer = ThreadPoolExecutor(1, "kv-writer")
        # Each count of blocks has one thread that adds to it, so neither needs a lock.
        self._num_queued = 0
        self._num_written = 0
        self._down_until = 0.0
        self._read_only_until = 0.0

    def fetch(self, keys: list[bytes], into: list[bytes]) -> Future[None] | None:
        return self._reader.submit(self._read, keys, into) if self._is_up else None

    def has_room(self, num_blocks: int) -> bool:
        backlog = self._num_queued - self._num_written
        fits = (backlog + num_blocks) * self._block_bytes <= MAX_QUEUED_BYTES
        return self._takes_writes and (fits or not backlog)

    def put(self, keys: list[bytes], values: list[bytes]) -> Future[bool]:
        self._num_queued += len(keys)
        return self._writer.submit(self._write, keys, values)

    def close(self) -> None:
        """Waits for the uploads, each of which ends at its first failure."""
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self._client.close()

    @property
    def _is_up(self) -> bool:
        return time.monotonic() >= self._down_until

    @property
    def _takes_writes(self) -> bool:
        return self._is_up and time.monotonic() >= self._read_only_until

    def _read(self, keys: list[bytes], into: list[bytes]) -> None:
        deadline = time.monotonic() + self.timeout
        try:
            for start in range(0, len(keys), self._batch_size):
                if not self._is_up or time.monotonic() > deadline:
                    return
                batch = keys[start : start + self._batch_size]
                for key, value in zip(
                    batch, self._client.mget(map(_redis_key, batch)), strict=True
                ):
                    if not isinstance(value, bytes):
                        return
                    checksum, data = value[:CHECKSUM_BYTES], value[CHECKSUM_BYTES:]
                    if len(data) != self._block_bytes or checksum != _checksum(key, data):
                        logger.warning("A block in the KV store is damaged, and will be replaced.")
                        return
                    into.append(data)
        except Exception as error:  # A server that is not Redis makes the client raise anything.
            self._pause(error)

    def _write(self, keys: list[bytes], values: list[bytes]) -> bool:
        from redis.exceptions import ResponseError

        try:
            pipeline = self._client.pipeline(transaction=False)
            for count, (key, data) in enumerate(zip(keys, values, strict=True), 1):
                if not self._takes_writes:
                    return False
                pipeline.set(_redis_key(key), _checksum(key, data) + data, ex=EXPIRY_SECONDS)
                if count % self._batch_size == 0 or count == len(keys):
                    pipeline.execute()
        except ResponseError as error:  # A full or read-only server still answers reads.
            self._warn("refuses writes, so it is only read", error)
            self._read_only_until = time.monotonic() + PAUSE_SECONDS
            return False
        except Exception as error:
            self._pause(error)
            return False
        finally:
            self._num_written += len(keys)
        return True

    def _pause(self, error: Exception) -> None:
        if self._is_up:
            self._warn("is left alone", error)
        self._down_until = time.monotonic() + PAUSE_SECONDS

    def _warn(self, state: str, error: Exception) -> None:
        cause = str(error)[-120:].rstrip(".") or type(error).__name__
        logger.warning(
            "The KV store at %s %s for %d s (%s).", self._url, state, PAUSE_SECONDS, cause
        )


def _redis_key(key: bytes) -> bytes:
    return KEY_PREFIX + key.hex().encode()


def _checksum(key: bytes, data: bytes) -> bytes:
    """The checksum covers the key, so that a sound value in the wrong place fails too."""
    digest = hashlib.sha256(key)
    digest.update(data)
    return digest.digest()
