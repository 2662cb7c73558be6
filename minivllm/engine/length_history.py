"""The lengths that an engine has served, kept in a file, and the block size that suits them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.records.record import dump_record, new_record, read_json
from minivllm.utils.files import check_writable, locked, write_atomically
from minivllm_kernels.shapes import round_up

logger = logging.getLogger(__name__)

KIND = "length_history"
DEFAULT_BLOCK_SIZE = 16
# The most waste at which each size is chosen. Blocks of 8 leave half of a CPU's vector idle, and
# blocks past 64 are no faster and make prefix hits coarse.
_MAX_WASTE = {64: 0.02, 32: 0.02, 16: 0.15, 8: 1.0}


@dataclass
class LengthHistory:
    lengths: Counter[int] = field(default_factory=Counter)  # Of prompt and output together.
    output_tokens: int = 0

    def add(self, prompt: int, output: int) -> None:
        self.lengths[prompt + output] += 1
        self.output_tokens += output

    @classmethod
    def read(cls, path: Path) -> LengthHistory:
        """A file that is not there yet, or is empty, is an empty history."""
        if not path.exists() or path.stat().st_size == 0:
            return cls()
        from minivllm.records.reader import validate  # pydantic is slow to import.
        from minivllm.records.schemas.tune import LengthHistoryFields

        record = read_json(path)
        if record.get("kind") != KIND:
            raise InputError(f"{path} is not a length history. Name another file.")
        stored = validate(record, LengthHistoryFields, str(path), "Remove it to start again.")
        lengths = {int(length): count for length, count in stored["lengths"].items()}
        return cls(Counter(lengths), stored["output_tokens"])

    def move_to(self, path: Path) -> None:
        """Add these counts to the file's, and start from none. Engines may share a file."""
        with locked(path, wait=True):
            stored = self.read(path)
            lengths = dict(sorted((stored.lengths + self.lengths).items()))
            outputs = stored.output_tokens + self.output_tokens
            record = new_record(KIND, output_tokens=outputs, lengths=lengths)
            write_atomically(path, dump_record(record))
        self.lengths, self.output_tokens = Counter(), 0


def waste_at_finish(lengths: Mapping[int, int], block_size: int) -> float:
    """The share of their blocks' slots that requests leave empty, by the count of each length."""
    slots = sum(round_up(length, block_size) * count for length, count in lengths.items())
    return 1 - sum(length * count for length, count in lengths.items()) / slots


def resolve_block_size(config: EngineConfig) -> int:
    """Also checks the history's file, so that a mistake in it is found before a model loads."""
    lengths: Counter[int] = Counter()
    if config.length_history:
        check_writable(Path(config.length_history))
        lengths = LengthHistory.read(Path(config.length_history)).lengths
    if config.block_size != "auto":
        return config.block_size
    if config.num_kv_blocks:
        logger.warning("The pool's bytes follow the block size. --kv-cache-memory would fix them.")
    if not lengths:
        reason = "is empty so far" if config.length_history else "is not set"
        logger.info("Block size %d, because --length-history %s.", DEFAULT_BLOCK_SIZE, reason)
        return DEFAULT_BLOCK_SIZE
    size = next(
        size for size, limit in _MAX_WASTE.items() if waste_at_finish(lengths, size) <= limit
    )
    message = "Block size %d, which wastes %.1f%% on %d past request(s)."
    logger.info(message, size, 100 * waste_at_finish(lengths, size), lengths.total())
    return size
