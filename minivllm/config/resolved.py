"""The options that an engine really runs with, as against those that were asked for."""

from dataclasses import FrozenInstanceError, asdict
from functools import partial
from typing import Any, Self

from minivllm.config.engine_config import EngineConfig


class ResolvedConfig(EngineConfig):
    """Every `auto` and default has its value for this model and device.

    The one exception is `arithmetic`, which stays `auto` on a back end that offers no choice. This
    class adds no field, so it compares and serialises as an `EngineConfig`.
    """

    __slots__ = ("_requested",)  # As a slot, it stays out of `vars`.

    block_size: int
    threads: int
    max_model_len: int
    max_num_batched_tokens: int
    num_kv_blocks: int

    @classmethod
    def of(cls, config: EngineConfig, **values: Any) -> Self:
        resolved = cls(**asdict(config) | values)
        object.__setattr__(resolved, "_requested", config.requested)
        return resolved

    @property
    def requested(self) -> EngineConfig:
        # A copy that `dataclasses.replace` made is a new request, with its values as they stand.
        return getattr(self, "_requested", None) or EngineConfig(**asdict(self))

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(self.of, **asdict(self)), (self.requested,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EngineConfig) and asdict(self) == asdict(other)

    __hash__ = EngineConfig.__hash__
