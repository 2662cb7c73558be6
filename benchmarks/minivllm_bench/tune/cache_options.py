"""The limits within which `tune cache` recommends. Each field is a flag."""

from dataclasses import dataclass

from minivllm.utils.options import SIZE, option, validate


@dataclass(frozen=True, kw_only=True)
class CacheLimits:
    max_pool: int | None = option(
        None,
        SIZE,
        "The largest KV pool to recommend. If unset, the largest of --sizes, or else half of a "
        "CPU's memory, or a GPU's default pool.",
    )
    max_swap: int | None = option(
        None,
        SIZE,
        "The most swap to recommend; 0 for none. If unset, 4 times --max-pool on a CPU, and half "
        "of the host's memory on a GPU.",
    )

    def __post_init__(self) -> None:
        validate(self)
