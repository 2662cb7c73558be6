"""An executor that runs each plan on a pool of workers, and ends them all if one fails."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from minivllm.config.engine_config import EngineConfig
from minivllm.config.resolved import ResolvedConfig
from minivllm.core.executor import Executor, GroupBlocks
from minivllm.core.step import StepPlan, StepResult
from minivllm.distributed.pool import WorkerDied, WorkerPool
from minivllm.distributed.processes import ProcessPool
from minivllm.distributed.ray_actors import RayPool
from minivllm.errors import GenerationError, InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.gguf.locate import locate
from minivllm.model.shard import ParallelLayout
from minivllm.runtime.model_runner import ModelRunner
from minivllm.worker.communicator import RankInfo

T = TypeVar("T")
Call = Callable[[], list[Future[Any]]]  # Sends to the ranks, and returns their pending answers.
Dispatched = SimpleQueue[list[Future[Any]] | Exception]  # It gets what its call returned or raised.

DIAGNOSIS_SECONDS = 2.0  # To learn who failed first, since a death breaks the others' collectives.
POLL_SECONDS = 0.25


class DistributedExecutor(Executor):
    """Every rank gets the same plan and has the same block ids, so they cannot disagree."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, block_size: int, replica: int
    ) -> None:
        self._layout = ParallelLayout.of(config)
        self._timeout = config.worker_timeout
        self.depth = self._layout.pipeline
        if config.load_format != "dummy" and not config.ray_address:
            checkpoint.weight_files()  # They are downloaded once, and not by every rank.
        pool_class = RayPool if config.distributed_executor_backend == "ray" else ProcessPool
        pool: WorkerPool = pool_class(config, self._layout.world_size, replica)
        self.workers = pool.workers
        self._calls: SimpleQueue[tuple[Call, Dispatched] | None] = SimpleQueue()
        Thread(target=_dispatch, args=(self._calls,), name="dispatcher", daemon=True).start()
        self._shut_down = weakref.finalize(self, _shut_down, pool, self._calls)
        try:
            self.config = self._start(config, block_size)
        except BaseException:
            self.close()
            raise

    def _start(self, config: EngineConfig, block_size: int) -> ResolvedConfig:
        host = self.workers[0].address
        [port] = self._wait(self._send("host_store", [(host,)]), slow=True)
        found = locate(config.model)
        path = found if isinstance(found, Path) else Path(config.model).expanduser()
        model = str(path.absolute()) if path.exists() else config.model
        ranks_by_machine = Counter(worker.address for worker in self.workers)
        arguments = []
        for rank, worker in enumerate(self.workers):
            own_config = replace(config, model=model, device=worker.device, threads=worker.threads)
            info = RankInfo(rank, worker.address, ranks_by_machine[worker.address], (host, port))
            arguments.append((own_config, block_size, info))
        # Ranks may differ in their free memory, but not in their number of blocks.
        num_kv_blocks = min(self._wait(self._send("load", arguments), slow=True))
        configs, self.ranks = zip(*self._call_all("start", num_kv_blocks, slow=True), strict=True)
        return ResolvedConfig.of(config, **asdict(configs[0]) | {"model": config.model})

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        dispatched = self._send("execute", [(plan,)] * len(self.workers))

        def wait_for_result() -> StepResult:
            with self.observer.phase("forward"):
                return self._wait(dispatched)[-self._layout.tensor]  # The last stage's first rank.

        return wait_for_result

    def collective_rpc(self, function: Callable[..., T], *args: Any, slow: bool = False) -> list[T]:
        return self._call_all("call", function, *args, slow=slow)

    def first_rank_rpc(self, function: Callable[[Any], T]) -> T:
        return self._wait(self._send("call", [(function,)]), slow=True)[0]

    def read_blocks(self, blocks: Sequence[GroupBlocks]) -> list[bytes]:
        """Each value is every rank's part of it, end to end."""
        by_rank = self.collective_rpc(_read_blocks, blocks)
        return [b"".join(parts) for parts in zip(*by_rank, strict=True)]

    def write_blocks(self, blocks: Sequence[GroupBlocks], values: Sequence[bytes]) -> None:
        offsets = accumulate((rank.stored_block_bytes for rank in self.ranks), initial=0)
        arguments = [
            (_write_blocks, blocks, [value[start:end] for value in values])
            for start, end in pairwise(offsets)
        ]
        self._wait(self._send("call", arguments))

    def start_rank_timers(self, profiling: bool = False) -> None:
        self._call_all("start_timer", profiling)

    def stop_rank_timers(self, busy_seconds: float) -> list[dict[str, Any]]:
        rows = self._call_all("stop_timer")
        for rank, row in enumerate(rows):
            row["rank"] = rank
            row["address"] = self.workers[rank].address
            row["weight_bytes"] = self.ranks[rank].weight_bytes
            # A bubble is time in which the engine had requests, and this rank nothing to do.
            spent = row["compute_seconds"], row["collective_seconds"]
            row["bubble_seconds"] = None if None in spent else max(0.0, busy_seconds - sum(spent))
        return rows

    def check_health(self) -> None:
        self._call_all("is_waiting")

    def close(self) -> None:
        self.failure = self.failure or "The workers have been stopped."
        self._shut_down()

    def describe(self) -> str:
        text = f"{self.ranks[0].kernels} a rank; {self._layout.describe()}"
        num_nodes = len({worker.address for worker in self.workers})
        return f"{text} on {num_nodes} nodes" if num_nodes > 1 else text

    @property
    def block_format(self) -> str:
        """Keys in KV stores are made from this text, so its wording is part of their format."""
        layout = "Layout(tensor={tensor}, pipeline={pipeline}, spreads_experts={expert_parallel})"
        formats = ", ".join(repr(rank.block_format) for rank in self.ranks)
        return f"[{layout.format(**asdict(self._layout))}, {formats}]"

    def _call_all(self, method: str, *args: Any, slow: bool = False) -> list[Any]:
        return self._wait(self._send(method, [args] * len(self.workers)), slow)

    def _send(self, method: str, args_by_rank: Sequence[tuple[Any, ...]]) -> Dispatched:
        """Calls as many ranks as there are arguments for, and does not wait."""
        if self.failure:
            raise GenerationError(self.failure)
        calls = list(zip(self.workers, args_by_rank, strict=False))
        dispatched = Dispatched()
        self._calls.put((lambda: [rank.call(method, *args) for rank, args in calls], dispatched))
        return dispatched

    def _wait(self, dispatched: Dispatched, slow: bool = False) -> list[Any]:
        if self.failure:
            raise GenerationError(self.failure)
        futures = dispatched.get()
        if isinstance(futures, Exception):
            raise futures
        # The timeout is counted in polls, so that a suspended driver does not blame its workers.
        num_polls = math.ceil(self._timeout / POLL_SECONDS)
        poll_seconds = None if slow else self._timeout / num_polls
        for _ in range(num_polls):
            done, unfinished = wait(futures, poll_seconds, FIRST_EXCEPTION)
            if any(future.exception() for future in done):
                break
            if not unfinished:
                return [future.result() for future in futures]
        try:
            error = self._diagnose(futures)
            self.failure = str(error)
        finally:
            self.close()
        raise error

    def _diagnose(self, futures: list[Future[Any]]) -> Exception:
        """The error that names the rank at fault: a dead one, a failed one, or a hung one."""
        probes = [worker.call("is_waiting") for worker in self.workers]
        wait(probes, DIAGNOSIS_SECONDS)
        for rank, probe in enumerate(probes):
            if probe.done() and isinstance(probe.exception(), WorkerDied):
                return self._blame([rank], f"{probe.exception()}.")
        for rank, future in enumerate(futures):
            error = future.exception() if future.done() else None
            if isinstance(error, InputError | MemoryError):  # The user's options are at fault.
                return error
            if error:
                return self._blame([rank], f"failed: {error}")
        # A rank that has finished, or waits for another, is not to blame. On a GPU a rank cannot
        # tell that it waits, so several may be named.
        suspects = [rank for rank, probe in enumerate(probes) if not probe.done()] or [
            rank
            for rank, future in enumerate(futures)
            if not (future.done() or probes[rank].result())
        ]
        late = f"gave no answer for {self._timeout:g} s. If that is usual, raise --worker-timeout."
        return self._blame(suspects or range(len(futures)), late)

    def _blame(self, ranks: Sequence[int], fault: str) -> GenerationError:
        workers = {rank: self.workers[rank] for rank in ranks}
        names = (f"{rank} (process {w.pid} on {w.address})" for rank, w in workers.items())
        return GenerationError(f"Rank {' or '.join(names)} {fault}")


def _read_blocks(runner: ModelRunner, blocks: Sequence[GroupBlocks]) -> list[bytes]:
    return runner.kv.read(blocks)


def _write_blocks(runner: ModelRunner, blocks: Sequence[GroupBlocks], values: list[bytes]) -> None:
    runner.kv.write(blocks, values)


def _dispatch(calls: SimpleQueue[tuple[Call, Dispatched] | None]) -> None:
    """Ctrl-C strikes only the main thread, so a call from this one reaches every rank or none.

    A thread pool would not do: Ctrl-C inside its `submit` can leave a lock held for good.
    """
    while item := calls.get():
        call, dispatched = item
        try:
            dispatched.put(call())
        except Exception as error:
            dispatched.put(error)


def _shut_down(pool: WorkerPool, calls: SimpleQueue[Any]) -> None:
    pool.kill()
    calls.put(None)
