"""An executor that runs each plan on a group of workers, and ends them all if one fails."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import accumulate, pairwise
from math import ceil
from pathlib import Path
from typing import Any, NoReturn

from minivllm.config.engine_config import EngineConfig
from minivllm.core.observer import Observer
from minivllm.core.step import Span, StepPlan, StepResult
from minivllm.distributed.pool import RankInfo, Worker, WorkerDied, WorkerPool
from minivllm.distributed.processes import Processes
from minivllm.distributed.ray_actors import Actors
from minivllm.errors import GenerationError, InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.model.shard import Layout

BLAME_SECONDS = 2.0  # To learn who failed first: a death also breaks the others' collectives.
SLICE_SECONDS = 0.25

Pending = Future[list[Future[Any]]]


class WorkerGroup:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, replica: int) -> None:
        self.layout, self.observer = Layout.of(config), Observer()
        self.depth, self._patience = self.layout.pipeline, config.worker_timeout
        self.failure: str | None = None
        on_ray = config.distributed_executor_backend == "ray"
        if config.load_format != "dummy" and not config.ray_address:
            checkpoint.weight_files()  # Downloaded once, and not by every rank.
        crew: WorkerPool = (Actors if on_ray else Processes)(config, self.layout.ranks, replica)
        self.workers: list[Worker] = crew.workers
        # Ctrl-C strikes only the main thread, so from another a call reaches every rank or none.
        self._dispatcher = ThreadPoolExecutor(1, "dispatcher")
        self._end = weakref.finalize(self, _end, crew, self._dispatcher)
        try:
            self.config = self._start(config)
        except BaseException:
            self.close()
            raise

    def _start(self, config: EngineConfig) -> EngineConfig:
        address = self.workers[0].address
        [port] = self._results(self._send("host_meeting", [(address,)]), None)
        folder = Path(config.model).expanduser()
        model = str(folder.resolve()) if folder.is_dir() else config.model
        machines = Counter(one.address for one in self.workers)
        loads = [
            (
                replace(config, model=model, device=one.device, threads=one.threads),
                RankInfo(rank, one.address, machines[one.address], meeting=(address, port)),
            )
            for rank, one in enumerate(self.workers)
        ]
        settled, fitting = zip(*self._results(self._send("load", loads), None), strict=True)
        blocks = min(fitting)  # Ranks may differ in their free memory, but not in their blocks.
        facts = self.ask("start", blocks, patient=True)
        self.ranks: list[dict[str, Any]] = [
            {"rank": rank, "address": one.address, "pid": one.pid} | own
            for rank, (one, own) in enumerate(zip(self.workers, facts, strict=True))
        ]
        return replace(settled[0], model=config.model, num_kv_blocks=blocks, kv_cache_memory=None)

    def close(self) -> None:
        self.failure = self.failure or "The workers have been stopped."
        self._end()

    def check(self) -> None:
        """Raises if a worker has failed, which an idle engine would not notice."""
        self.ask("is_waiting")

    def ask(self, method: str, *arguments: Any, patient: bool = False) -> list[Any]:
        pending = self._send(method, [arguments] * len(self.workers))
        return self._results(pending, None if patient else self._patience)

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        pending = self._send("execute", [(plan,)] * len(self.workers))

        def result() -> StepResult:
            with self.observer.phase("forward"):
                return self._results(pending, self._patience)[-self.layout.tensor]

        return result

    def execute(self, plan: StepPlan) -> StepResult:
        return self.submit(plan)()

    def describe(self) -> str:
        nodes = len({worker.address for worker in self.workers})
        return (
            f"{self.ranks[0]['kernels']} a rank; {self.layout.describe()}"
            + f" on {nodes} nodes" * (nodes > 1)
        )

    @property
    def weight_bytes(self) -> int:
        return sum(rank["weight_bytes"] for rank in self.ranks)

    @property
    def block_bytes(self) -> int:
        return sum(rank["block_bytes"] for rank in self.ranks)

    @property
    def block_layout(self) -> str:
        return repr([self.layout, *(rank["block_layout"] for rank in self.ranks)])

    def entry_bytes(self) -> tuple[float, float]:
        return self.ranks[-1]["entry_bytes"]

    def prepare_replays(self) -> None:
        self.ask("prepare_replays", patient=True)

    def logits_of(self, span: Span) -> Any:
        import torch

        return torch.tensor(self.ask("logits_of", span)[-self.layout.tensor])

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        """Each block is every rank's part of it, end to end."""
        return [b"".join(parts) for parts in zip(*self.ask("read_blocks", blocks), strict=True)]

    def write_blocks(self, blocks: list[int], contents: list[bytes]) -> None:
        bounds = pairwise(accumulate((rank["block_bytes"] for rank in self.ranks), initial=0))
        parts = [(blocks, [one[start:end] for one in contents]) for start, end in bounds]
        self._results(self._send("write_blocks", parts), self._patience)

    def ask_first(self, method: str) -> Any:
        return self._results(self._send(method, [()]), None)[0]

    def open_accounts(self, profiling: bool = False) -> None:
        self.ask("open_accounts", profiling)

    def close_accounts(self, busy_seconds: float) -> list[dict[str, Any]]:
        """A bubble is time in which the engine had requests, and the rank nothing to do."""
        rows = []
        for rank, own in zip(self.ranks, self.ask("close_accounts"), strict=True):
            spent = own["compute_seconds"], own["collective_seconds"]
            bubble = None if None in spent else max(0.0, busy_seconds - sum(spent))
            facts = {
                key: rank[key]
                for key in ("rank", "stage", "layers", "address", "device", "weight_bytes")
            }
            rows.append(facts | own | {"bubble_seconds": bubble})
        return rows

    def _send(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Pending:
        """To as many ranks as there are arguments for."""
        if self.failure:
            raise GenerationError(self.failure)
        pairs = list(zip(self.workers, arguments, strict=False))
        return self._dispatcher.submit(lambda: [worker.call(method, *own) for worker, own in pairs])

    def _results(self, pending: Pending, patience: float | None) -> list[Any]:
        if self.failure:
            raise GenerationError(self.failure)
        futures = pending.result()
        # Counted in slices, so that time in which the driver itself was suspended is one slice.
        slices = ceil(patience / SLICE_SECONDS) if patience else 1
        for _ in range(slices):
            done, unfinished = wait(futures, patience and patience / slices, FIRST_EXCEPTION)
            if any(future.exception() for future in done):
                break
            if not unfinished:
                return [future.result() for future in futures]
        self._fail(futures)

    def _fail(self, futures: list[Future[Any]]) -> NoReturn:
        try:
            error = self._blame(futures)
            self.failure = str(error)
        finally:
            self.close()
        raise error

    def _blame(self, futures: list[Future[Any]]) -> Exception:
        probes = [worker.call("is_waiting") for worker in self.workers]
        wait(probes, BLAME_SECONDS)

        def failed(ranks: Sequence[int], what: str) -> GenerationError:
            workers = self.workers
            names = (f"{at} (process {workers[at].pid} on {workers[at].address})" for at in ranks)
            return GenerationError(f"Rank {' or '.join(names)} {what}")

        for rank, probe in enumerate(probes):
            if probe.done() and isinstance(death := probe.exception(), WorkerDied):
                return failed([rank], f"{death}.")
        for rank, future in enumerate(futures):
            if future.done() and (error := future.exception()):
                # These are about the user's options, whichever rank found them out.
                if isinstance(error, InputError | MemoryError):
                    return error
                return failed([rank], f"failed: {error}")
        # Those that wait for another rank are not to blame, nor are those that have finished.
        # On a GPU a rank cannot tell that it waits, so several may be named.
        silent = [rank for rank, probe in enumerate(probes) if not probe.done()]
        stuck = [
            rank
            for rank, future in enumerate(futures)
            if rank not in silent and not (future.done() or probes[rank].result())
        ]
        late = f"gave no answer for {self._patience:g} s. If that is usual, raise --worker-timeout."
        return failed(silent or stuck or range(len(futures)), late)


def _end(crew: WorkerPool, dispatcher: ThreadPoolExecutor) -> None:
    crew.kill()
    dispatcher.shutdown(wait=False, cancel_futures=True)
