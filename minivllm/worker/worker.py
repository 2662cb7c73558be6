"""What one worker does. The driver calls these methods, on every rank in the same order."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.core.step import Span, StepPlan, StepResult
from minivllm.distributed.pool import RankInfo
from minivllm.loader.checkpoint import Checkpoint
from minivllm.model.shard import Layout
from minivllm.profiling.limits import Probes
from minivllm.runtime.memory import peak_memory, process_memory, reset_peak_memory
from minivllm.runtime.model_runner import on_device
from minivllm.runtime.startup import Startup
from minivllm.snapshots.recorder import MemoryRecorder, memory_snapshot
from minivllm.utils.logs import configure_logging
from minivllm.utils.progress import silent
from minivllm.worker.communicator import Links, host_store, join_store
from minivllm.worker.decoder import ShardDecoder
from minivllm.worker.timer import RankClock
from minivllm.worker.weights import ShardWeights
from minivllm_kernels.cpu import jobs


class Rank:
    def __init__(self) -> None:
        self._store: Any = None
        self._recording = ExitStack()
        self._recorder: MemoryRecorder | None = None
        self._clock = RankClock()

    def is_waiting(self) -> bool:
        """For another rank. This is the one method that is called while others run."""
        return self._clock.is_waiting

    def host_meeting(self, address: str) -> int:
        self._store, port = host_store(address)
        return port

    def load(self, config: EngineConfig, seat: RankInfo) -> tuple[EngineConfig, int]:
        """Returns the options as they were settled here, and how many blocks fit."""
        configure_logging()
        logging.getLogger("minivllm").setLevel(logging.ERROR if seat.rank else logging.WARNING)
        checkpoint, layout = Checkpoint.configured(config), Layout.of(config)
        self._shard = shard = layout.shard(checkpoint.spec, seat.rank)
        self._startup = startup = Startup(config, checkpoint, shard.spec, seat.ranks_on_machine)
        startup.weights = ShardWeights(startup.weights, shard)
        store = self._store or join_store(*seat.meeting)
        links = Links(layout, seat, startup.ops.device, store, self._clock)
        self._decoder = ShardDecoder.around(startup.load(silent), shard, links, startup.dtype)
        return startup.config, startup.count_blocks(self._decoder)

    def start(self, blocks: int) -> dict[str, Any]:
        # Collectives inside a CUDA graph have not been tried.
        is_whole = self._shard.layout.ranks == 1
        self._executor = executor = self._startup.start(self._decoder, blocks, graphs=is_whole)
        layers = self._shard.layers
        return {
            "stage": self._shard.stage,
            "layers": [layers[0], layers[-1]],
            "device": self._startup.config.device,
            "kernels": executor.describe(),
            "weight_bytes": executor.weight_bytes,
            "block_bytes": executor.block_bytes,
            "entry_bytes": executor.entry_bytes(),
            "block_layout": executor.block_layout,
        }

    def execute(self, plan: StepPlan) -> StepResult | None:
        if not self._shard.is_first and any(one.pictures for one in plan.spans):
            plan = replace(plan, spans=tuple(replace(one, pictures=()) for one in plan.spans))
        with self._clock.timed("step"):
            result = self._executor.execute(plan)
        return result if self._answers else None

    @property
    def _answers(self) -> bool:
        return self._shard.is_last and self._shard.part == 0

    def logits_of(self, span: Span) -> Any:
        with torch.inference_mode(), on_device(self._decoder.ops.device):
            logits = self._executor.logits_of(span)
        return logits.cpu().numpy() if self._answers else None

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return self._executor.read_blocks(blocks)

    def write_blocks(self, blocks: list[int], contents: list[bytes]) -> None:
        self._executor.write_blocks(blocks, contents)

    def prepare_replays(self) -> None:
        self._executor.prepare_replays()

    def weights_digest(self) -> str:
        return self._startup.checkpoint.weights_digest()

    def limits(self) -> dict[str, Any]:
        config = self._startup.config
        return Probes(
            config.device, self._decoder.ops.threads, config.dtype, config.arithmetic
        ).limits()

    def memory(self) -> dict[str, int]:
        return process_memory(self._startup.config.device)

    def open_accounts(self, profiling: bool) -> None:
        reset_peak_memory(self._startup.config.device)
        self._clock.start(self._decoder.ops.device, profiling)
        if (ops := self._native_ops) and profiling:
            ops.log = bytearray()

    def close_accounts(self) -> dict[str, Any]:
        peaks = peak_memory(self._startup.config.device)
        return self._clock.stop() | peaks | {"kernel_seconds": self._kernel_seconds()}

    def _kernel_seconds(self) -> dict[str, float]:
        if not (ops := self._native_ops) or ops.log is None:
            return {}
        log, ops.log = np.frombuffer(ops.log).reshape(-1, 4), None
        totals = np.bincount(log[:, 0].astype(int), log[:, 3] - log[:, 2])
        return {jobs.NAMES[job]: float(seconds) for job, seconds in enumerate(totals) if seconds}

    @property
    def _native_ops(self) -> Any:
        return self._decoder.ops if self._decoder.ops.capabilities.native_timers else None

    def record_memory(self, options: dict[str, Any] | None) -> None:
        """None stops it."""
        self._recording.close()
        self._recorder = None
        if options is not None:
            recording = memory_snapshot(device=self._startup.config.device, **options)
            self._recorder = self._recording.enter_context(recording)

    def snapshot(self) -> dict[str, Any]:
        assert self._recorder
        return self._recorder.take()
