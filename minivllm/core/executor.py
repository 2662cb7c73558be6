"""The one interface between the engine and whatever runs its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from minivllm.core.observer import Observer
from minivllm.core.step import StepPlan, StepResult

T = TypeVar("T")

# The blocks that hold one run of `block_size` tokens: an id, or NULL_BLOCK, for each cache group.
GroupBlocks = Sequence[int]


@dataclass(frozen=True)
class RankSummary:
    """What one rank reports once its part of the model is loaded."""

    kernels: str  # Such as "avx2, 8 threads".
    weight_bytes: int
    weight_itemsizes: tuple[float, float]  # Bytes for one weight: in the layers, and in the head.
    block_bytes: int
    stored_block_bytes: int  # The length of each value that `read_blocks` gives.
    block_format: str  # Differs wherever the bytes of a stored block would.


class Executor(ABC):
    """Runs plans on one or more ranks. A model in this process is one rank.

    The defaults suit a simulated executor, which has no model and so no ranks.
    """

    depth = 1  # Plans that can be in flight at once: one for each pipeline stage.
    ranks: Sequence[RankSummary] = ()
    observer = Observer()
    failure: str | None = None  # Why the executor can take no more work.

    @abstractmethod
    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Queues a plan, and returns a function that waits for its result. Plans run in order."""

    def execute(self, plan: StepPlan) -> StepResult:
        return self.submit(plan)()

    def collective_rpc(self, function: Callable[..., T], *args: Any, slow: bool = False) -> list[T]:
        """Calls `function(model_runner, *args)` on every rank. A slow call has no timeout."""
        return []

    def first_rank_rpc(self, function: Callable[[Any], T]) -> T:
        """Calls `function(model_runner)` on rank 0 alone, with no timeout."""
        return self.collective_rpc(function, slow=True)[0]

    def read_blocks(self, blocks: Sequence[GroupBlocks]) -> list[bytes]:
        """For each run of tokens, its KV in every layer and rank, as a KV store keeps it."""
        return []

    def write_blocks(self, blocks: Sequence[GroupBlocks], values: Sequence[bytes]) -> None:
        """The inverse of `read_blocks`."""
        return

    def start_rank_timers(self, profiling: bool = False) -> None:
        """Worker processes time themselves, since no observer reaches into them."""
        return

    def stop_rank_timers(self, busy_seconds: float) -> list[dict[str, Any]]:
        """A row for each worker process. `busy_seconds` is how long the engine had requests."""
        return []

    def check_health(self) -> None:
        """Raises if a rank has failed, which an idle engine would not notice."""
        return

    def close(self) -> None:
        """Frees the model, and ends any worker processes."""
        return

    def describe(self) -> str:
        return self.ranks[0].kernels

    @property
    def weight_bytes(self) -> int:
        return sum(rank.weight_bytes for rank in self.ranks)

    @property
    def block_bytes(self) -> int:
        return sum(rank.block_bytes for rank in self.ranks)

    @property
    def block_format(self) -> str:
        return self.ranks[0].block_format
