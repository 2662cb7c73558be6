"""The `ray` back end: workers are actors, on an existing cluster or on a local one of our own."""

import logging
import os
import secrets
import site
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from minivllm.config.engine_config import EngineConfig
from minivllm.distributed.pool import Host, WorkerDied
from minivllm.errors import InputError
from minivllm.utils import host
from minivllm_kernels.shapes import ceil_div

PLACEMENT_SECONDS = 60
EXIT_SECONDS = 10
_SPARE_TOKEN = secrets.token_hex(32)
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


class _Actor:
    def __init__(self, home: str | None) -> None:
        if home:
            os.environ["HOME"] = home
        self._host = Host()

    def run(self, method: str, *arguments: Any) -> Any:
        return self._host.run(method, *arguments)

    def answer(self, method: str) -> Any:
        return self._host.run(method)

    def place(self) -> tuple[str, int]:
        import ray

        return ray.util.get_node_ip_address(), os.getpid()


class Actor:
    def __init__(self, handle: Any, device: str, threads: int, place: tuple[str, int]) -> None:
        self.handle, self.device, self.threads = handle, device, threads
        self.address, self.pid = place

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        from ray.exceptions import RayTaskError

        def settle(done: Future[Any]) -> None:
            if (error := done.exception()) is None:
                future.set_result(done.result())
            elif isinstance(error, RayTaskError):
                future.set_exception(error.cause)
            else:
                future.set_exception(WorkerDied(f"ended, or its node did ({type(error).__name__})"))

        future = Future[Any]()
        aside = self.handle.answer.options(concurrency_group="aside")
        remote = aside.remote if method == "is_waiting" else self.handle.run.remote
        remote(method, *arguments).future().add_done_callback(settle)
        return future


class Actors:
    _users = 0  # Of a connection that we made.
    _home: tempfile.TemporaryDirectory[str] | None = None  # Set while the cluster is our own.

    def __init__(self, config: EngineConfig, ranks: int, replica: int) -> None:
        if not find_spec("ray"):
            raise InputError(
                "Ray is not installed. Run `pip install '.[ray]'` in minivllm's folder."
            )
        self.workers: list[Actor] = []
        self._group: Any = None
        self._connected = self._connect(config, ranks * config.data_parallel_size)
        try:
            self._place(config, ranks)
        except BaseException:
            self.kill()
            raise

    def _connect(self, config: EngineConfig, everyone: int) -> bool:
        """False if the program had connected by itself."""
        address = config.ray_address or os.environ.get("RAY_ADDRESS")
        is_local = address in (None, "", "local")
        # On a local cluster, this keeps every one of Ray's ports on loopback.
        with _environment(
            _QUIET | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if is_local else {})
        ):
            import ray

            if ray.is_initialized() and not Actors._users:
                return False
            if not ray.is_initialized() and is_local:
                Actors._home = _start_local(
                    max(host.usable_cores(), everyone * (config.threads or 1))
                )
            elif not ray.is_initialized():
                try:
                    ray.init(address, logging_level=logging.ERROR)
                except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                    cause = str(error).partition("\n")[0].rstrip(".")
                    raise InputError(
                        f"Cannot join the Ray cluster at {address} ({cause})."
                    ) from error
        Actors._users += 1
        return True

    def _place(self, config: EngineConfig, ranks: int) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wants_cpu = config.device == "cpu" or config.backend == "cpu"
        on_gpu = not wants_cpu and (
            config.device != "auto" or any(node.get("GPU") for node in nodes)
        )
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
        threads = config.threads or max(
            1, min(cores) // ceil_div(ranks * config.data_parallel_size, len(cores))
        )
        bundle = {"CPU": 1.0, "GPU": 1.0} if on_gpu else {"CPU": float(threads)}
        room = sum(
            min(node.get(name, 0) // need for name, need in bundle.items()) for node in nodes
        )
        if room >= ranks:
            self._group = ray.util.placement_group([bundle] * ranks, "PACK")
        if not (self._group and self._group.wait(PLACEMENT_SECONDS)):
            each = "a GPU" if on_gpu else f"{threads} CPU(s)"
            raise InputError(
                f"The Ray cluster has no room for {ranks} rank(s) of {each} each. "
                "Add nodes or free some, or lower the parallel sizes or --threads."
            )
        actor: Any = ray.remote(concurrency_groups={"aside": 1})(_Actor)
        home = os.environ.get("HOME") if Actors._home else None
        handles = [
            actor.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            ).remote(home)
            for index in range(ranks)
        ]
        try:
            places = ray.get([handle.place.remote() for handle in handles])
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(
                f"A worker did not start ({cause}). Install minivllm on every node."
            ) from error
        workers = (
            Actor(handle, "cuda:0" if on_gpu else "cpu", threads, place)
            for handle, place in zip(handles, places, strict=True)
        )
        self.workers = sorted(
            workers, key=lambda one: one.address
        )  # So that a stage keeps to a node.

    def kill(self) -> None:
        import ray

        if ray.is_initialized():
            here = ray.util.get_node_ip_address()
            nearby = []
            for worker in self.workers:
                with suppress(psutil.Error):
                    nearby += [psutil.Process(worker.pid)] if worker.address == here else []
                ray.kill(worker.handle)
            if self._group:
                ray.util.remove_placement_group(self._group)
            deadline = time.monotonic() + EXIT_SECONDS
            while any(map(_is_alive, nearby)) and time.monotonic() < deadline:
                time.sleep(0.05)
        Actors._users -= self._connected
        if self._connected and not Actors._users:
            ray.shutdown()
            if Actors._home:
                Actors._home.cleanup()
            Actors._home = None
        self._connected = False


def _is_alive(process: Any) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _start_local(cpus: int) -> tempfile.TemporaryDirectory[str]:
    """Even with reporting off, a head node asks cloud metadata services where it runs, unless its
    home folder has this file. So it gets a home of its own."""
    import ray

    home = tempfile.TemporaryDirectory(prefix="minivllm-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    moved = {"HOME": home.name, "PYTHONUSERBASE": site.getuserbase()}
    # Ray would give its workers the lowest priority, and any other program would starve them.
    with _environment(moved | _token() | {"RAY_worker_niceness": "0"}):
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
        )
    return home


def _token() -> dict[str, str]:
    """Ray keeps the first token that a process loads, so each of its clusters needs the same."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    own = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(own)} if own.is_file() else {"RAY_AUTH_TOKEN": _SPARE_TOKEN}


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
