"""KV blocks in Redis or Valkey. Whatever goes wrong there, the engine only computes more."""

import hashlib
import json
import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec

from minivllm._version import __version__
from minivllm.config.engine_config import STORE_PASSWORD_VARIABLE, EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

PREFIX = b"minivllm:kv:1:"  # With the version of the format: a SHA-256, and then the block's bytes.
CHECKSUM_BYTES = 32
EXPIRY_SECONDS = 24 * 3600
PAUSE_SECONDS = 10  # After a failure, requests do not wait for the store again for this long.
BATCH_BYTES, MOST_QUEUED_BYTES = 4 << 20, 512 << 20

_AFFECT_KV = (
    *("dtype", "quantization", "group_size", "kv_cache_dtype", "arithmetic"),
    *("backend", "block_size", "sliding_window"),
)


def namespace(config: EngineConfig, checkpoint: Checkpoint, weights: str, layout: str) -> bytes:
    """For a settled config."""
    spec = checkpoint.spec
    options = [getattr(config, name) for name in _AFFECT_KV]
    reach = (
        config.max_model_len if spec.default_len else None
    )  # It chooses that kind of RoPE's factors.
    parts = [__version__, checkpoint.config, weights, layout, options, reach]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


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

        self.timeout, self._url, self._block_bytes = timeout, url, block_bytes
        self._batch = max(1, BATCH_BYTES // block_bytes)
        self._client = redis.Redis.from_url(
            url,
            password=os.environ.get(STORE_PASSWORD_VARIABLE),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=Retry(NoBackoff(), 0),
        )
        self._reader, self._writer = (
            ThreadPoolExecutor(2, "kv-reader"),
            ThreadPoolExecutor(1, "kv-writer"),
        )
        self._queued = self._written = 0  # Blocks. One thread adds to each.
        self._down_until = 0.0

    def fetch(self, keys: list[bytes], into: list[bytes]) -> Future[None] | None:
        return self._reader.submit(self._read, keys, into) if self._is_up else None

    def has_room(self, blocks: int) -> bool:
        backlog = self._queued - self._written
        return self._is_up and (
            not backlog or (backlog + blocks) * self._block_bytes <= MOST_QUEUED_BYTES
        )

    def put(self, keys: list[bytes], values: list[bytes]) -> Future[bool]:
        self._queued += len(keys)
        return self._writer.submit(self._write, keys, values)

    def close(self) -> None:
        """Waits for the uploads, each of which ends at its first failure."""
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self._client.close()

    @property
    def _is_up(self) -> bool:
        return time.monotonic() >= self._down_until

    def _read(self, keys: list[bytes], into: list[bytes]) -> None:
        deadline = time.monotonic() + self.timeout
        try:
            for start in range(0, len(keys), self._batch):
                if not self._is_up or time.monotonic() > deadline:
                    return
                part = keys[start : start + self._batch]
                for key, value in zip(part, self._client.mget(map(_name, part)), strict=True):
                    if not isinstance(value, bytes):
                        return
                    data = value[CHECKSUM_BYTES:]
                    if len(data) != self._block_bytes or value[:CHECKSUM_BYTES] != _checksum(
                        key, data
                    ):
                        logger.warning("A block in the KV store is damaged, and will be replaced.")
                        return
                    into.append(data)
        except Exception as error:  # Also what a server that is not Redis makes the client raise.
            self._pause(error)

    def _write(self, keys: list[bytes], values: list[bytes]) -> bool:
        try:
            pipeline = self._client.pipeline(transaction=False)
            for count, (key, data) in enumerate(zip(keys, values, strict=True), 1):
                if not self._is_up:
                    return False
                pipeline.set(_name(key), _checksum(key, data) + data, ex=EXPIRY_SECONDS)
                if count % self._batch == 0 or count == len(keys):
                    pipeline.execute()
        except Exception as error:
            self._pause(error)
            return False
        finally:
            self._written += len(keys)
        return True

    def _pause(self, error: Exception) -> None:
        if self._is_up:
            cause = str(error)[-120:].rstrip(".") or type(error).__name__
            logger.warning(
                "The KV store at %s is left alone for %d s (%s).", self._url, PAUSE_SECONDS, cause
            )
        self._down_until = time.monotonic() + PAUSE_SECONDS


def _name(key: bytes) -> bytes:
    return PREFIX + key.hex().encode()


def _checksum(key: bytes, data: bytes) -> bytes:
    """It covers the key, so that a sound value in the wrong place fails too."""
    digest = hashlib.sha256(key)
    digest.update(data)
    return digest.digest()
