"""The `ray` back end: workers are actors in a placement group."""

import os
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from minivllm.config.engine_config import EngineConfig
from minivllm.distributed.pool import WorkerDied
from minivllm.distributed.ray_cluster import cluster
from minivllm.errors import InputError
from minivllm.worker.worker import Worker
from minivllm_kernels.shapes import ceil_div

PLACEMENT_SECONDS = 60
EXIT_SECONDS = 10


class _Actor:
    def __init__(self, home: str | None) -> None:
        if home:
            os.environ["HOME"] = home
        self._worker = Worker()

    def dispatch(self, method: str, *args: Any) -> Any:
        return self._worker.dispatch(method, *args)

    def location(self) -> tuple[str, int]:
        import ray

        return ray.util.get_node_ip_address(), os.getpid()


@dataclass
class ActorHandle:
    actor: Any
    device: str
    threads: int
    address: str
    pid: int

    def call(self, method: str, *args: Any) -> Future[Any]:
        from ray.exceptions import RayTaskError

        def forward(done: Future[Any]) -> None:
            error = done.exception()
            if error is None:
                future.set_result(done.result())
            elif isinstance(error, RayTaskError):
                future.set_exception(error.cause)
            else:
                future.set_exception(WorkerDied(f"ended, or its node did ({type(error).__name__})"))

        future = Future[Any]()
        dispatch = self.actor.dispatch
        if method == "is_waiting":
            dispatch = dispatch.options(concurrency_group="health")
        dispatch.remote(method, *args).future().add_done_callback(forward)
        return future


class RayPool:
    def __init__(self, config: EngineConfig, world_size: int, replica: int) -> None:
        self.workers: list[ActorHandle] = []
        self._placement_group: Any = None
        self._must_disconnect = cluster.connect(config, world_size * config.data_parallel_size)
        try:
            self._start_actors(config, world_size)
        except BaseException:
            self.kill()
            raise

    def _start_actors(self, config: EngineConfig, world_size: int) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        has_gpus = any(node.get("GPU") for node in nodes)
        wants_cpu = "cpu" in (config.device, config.backend)
        on_gpu = not wants_cpu and (config.device != "auto" or has_gpus)
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
        ranks_per_node = ceil_div(world_size * config.data_parallel_size, len(cores))
        threads = config.threads or max(1, min(cores) // ranks_per_node)
        bundle = {"CPU": 1.0, "GPU": 1.0} if on_gpu else {"CPU": float(threads)}

        room = sum(min(node.get(key, 0) // bundle[key] for key in bundle) for node in nodes)
        if room >= world_size:
            self._placement_group = ray.util.placement_group([bundle] * world_size, "PACK")
        if not (self._placement_group and self._placement_group.wait(PLACEMENT_SECONDS)):
            each = "a GPU" if on_gpu else f"{threads} CPU(s)"
            raise InputError(
                f"The Ray cluster has no room for {world_size} rank(s) of {each} each. "
                "Add nodes or free some, or lower the parallel sizes or --threads."
            )

        actor_class: Any = ray.remote(concurrency_groups={"health": 1})(_Actor)
        home = os.environ.get("HOME") if cluster.is_ours else None
        actors = [
            actor_class.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, index),
            ).remote(home)
            for index in range(world_size)
        ]
        try:
            locations = ray.get([actor.location.remote() for actor in actors])
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(
                f"A worker did not start ({cause}). Install minivllm on every node."
            ) from error
        for actor, location in zip(actors, locations, strict=True):
            self.workers.append(
                ActorHandle(actor, "cuda:0" if on_gpu else "cpu", threads, *location)
            )
        self.workers.sort(key=lambda worker: worker.address)  # A stage then keeps to one node.

    def kill(self) -> None:
        import ray

        if ray.is_initialized():
            local_processes = []
            for worker in self.workers:
                if worker.address == ray.util.get_node_ip_address():
                    with suppress(psutil.Error):
                        local_processes.append(psutil.Process(worker.pid))
                ray.kill(worker.actor)
            if self._placement_group:
                ray.util.remove_placement_group(self._placement_group)
            deadline = time.monotonic() + EXIT_SECONDS
            while any(map(_is_alive, local_processes)) and time.monotonic() < deadline:
                time.sleep(0.05)
        if self._must_disconnect:
            self._must_disconnect = False
            cluster.disconnect()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
