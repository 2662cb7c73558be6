"""The executor for a model in this process."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from minivllm.core.executor import Executor, GroupBlocks
from minivllm.core.step import StepPlan, StepResult
from minivllm.runtime.model_runner import ModelRunner

T = TypeVar("T")


class LocalExecutor(Executor):
    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.ranks = [runner.summary()]

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        """With one plan in flight there is no queue: the returned call does the work."""
        self.runner.observer = self.observer
        return partial(self.runner.execute, plan)

    def collective_rpc(self, function: Callable[..., T], *args: Any, slow: bool = False) -> list[T]:
        return [function(self.runner, *args)]

    def read_blocks(self, blocks: Sequence[GroupBlocks]) -> list[bytes]:
        return self.runner.kv.read(blocks)

    def write_blocks(self, blocks: Sequence[GroupBlocks], values: Sequence[bytes]) -> None:
        self.runner.kv.write(blocks, values)

    def close(self) -> None:
        del self.runner  # An open stream may keep the engine alive, but not the model.


def local_runner(executor: Executor) -> ModelRunner:
    """For a tool that looks inside the model, and so needs it in this process."""
    assert isinstance(executor, LocalExecutor)
    return executor.runner
