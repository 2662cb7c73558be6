"""One rank of a divided model. The driver calls the same methods on every rank, in one order."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from minivllm.config.engine_config import EngineConfig
from minivllm.config.resolved import ResolvedConfig
from minivllm.core.executor import RankSummary
from minivllm.core.step import StepPlan, StepResult
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.model.shard import ParallelLayout
from minivllm.runtime.memory import peak_memory, reset_peak_memory
from minivllm.runtime.startup import Startup
from minivllm.utils.logs import configure_logging, explain
from minivllm.utils.progress import silent
from minivllm.worker.communicator import Communicator, RankInfo, host_store
from minivllm.worker.decoder import ShardDecoder
from minivllm.worker.timer import RankTimer
from minivllm.worker.weights import ShardWeights

T = TypeVar("T")


class Worker:
    def __init__(self) -> None:
        self._store: Any = None
        self._timer = RankTimer()

    def dispatch(self, method: str, *args: Any) -> Any:
        """Calls a method by name. Any error becomes one that the driver can unpickle."""
        try:
            return getattr(self, method)(*args)
        except Exception as error:
            kind = type(error) if type(error) in (InputError, MemoryError) else RuntimeError
            raise kind(explain(error)) from error

    def is_waiting(self) -> bool:
        """Whether this rank waits for another. This alone is called while other methods run."""
        return self._timer.is_waiting

    def host_store(self, address: str) -> int:
        self._store, port = host_store(address)
        return port

    def load(self, config: EngineConfig, block_size: int, info: RankInfo) -> int:
        """Loads this rank's shard, and returns the `num_kv_blocks` that fit beside it."""
        configure_logging()
        logging.getLogger("minivllm").setLevel(logging.ERROR if info.rank else logging.WARNING)
        checkpoint = Checkpoint.configured(config, may_pool=True)
        layout = ParallelLayout.of(config)
        self._shard = layout.shard(checkpoint.spec, info.rank)
        startup = Startup(config, checkpoint, block_size, self._shard, info.ranks_on_machine)
        startup.weights = ShardWeights(startup.weights, self._shard)
        communicator = Communicator(layout, info, startup.ops.device, self._store, self._timer)
        self._decoder = ShardDecoder(
            **startup.load(silent).as_fields(),
            shard=self._shard,
            communicator=communicator,
            dtype=startup.ops.activation_dtype(startup.dtype),
        )
        self._startup = startup
        return startup.count_blocks(self._decoder)

    def start(self, num_kv_blocks: int) -> tuple[ResolvedConfig, RankSummary]:
        # Collectives inside a CUDA graph have not been tried.
        is_whole_model = self._shard.layout.world_size == 1
        self._runner = self._startup.finish(self._decoder, num_kv_blocks, is_whole_model)
        return self._runner.config, self._runner.summary()

    def execute(self, plan: StepPlan) -> StepResult | None:
        if not self._shard.is_first and any(span.images for span in plan.spans):
            plan = replace(plan, spans=tuple(replace(span, images=()) for span in plan.spans))
        with self._timer.timed("step"):
            result = self._runner.execute(plan)
        # Every rank of the last stage samples the same tokens, and its first sends them.
        return result if self._shard.is_last and self._shard.tensor_rank == 0 else None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return function(self._runner, *args)

    def start_timer(self, profiling: bool) -> None:
        reset_peak_memory(self._runner.config.device)
        self._timer.start(self._decoder.ops, profiling)

    def stop_timer(self) -> dict[str, Any]:
        device = self._runner.config.device
        place = {
            "stage": self._shard.stage,
            "layers": [self._shard.layers[0], self._shard.layers[-1]],
            "device": device,
        }
        return place | self._timer.stop() | peak_memory(device)
