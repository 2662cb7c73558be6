"""This process's connection to Ray: to an existing cluster, or to a local one that we start."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.utils import host

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SPARE_TOKEN = secrets.token_hex(32)


class RayCluster:
    """Engines share the connection, and the last to leave closes it."""

    def __init__(self) -> None:
        self._num_users = 0
        self._home: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_ours(self) -> bool:
        return self._home is not None

    def connect(self, config: EngineConfig, num_ranks: int) -> bool:
        """Returns False if the program had connected by itself, and so must disconnect itself."""
        if not find_spec("ray"):
            raise InputError(
                "Ray is not installed. Run `pip install '.[ray]'` in minivllm's folder."
            )
        address = config.ray_address or os.environ.get("RAY_ADDRESS")
        is_local = address in (None, "", "local")
        with _environment(_QUIET | _LOOPBACK_ONLY if is_local else _QUIET):
            import ray  # It reads those variables as it is imported.

            if ray.is_initialized():
                if not self._num_users:
                    return False
            elif is_local:
                self._start_local(max(host.usable_cores(), num_ranks * (config.threads or 1)))
            else:
                try:
                    ray.init(address, logging_level=logging.ERROR)
                except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                    cause = str(error).partition("\n")[0].rstrip(".")
                    message = f"Cannot join the Ray cluster at {address} ({cause})."
                    raise InputError(message) from error
        self._num_users += 1
        return True

    def disconnect(self) -> None:
        import ray

        self._num_users -= 1
        if not self._num_users:
            ray.shutdown()
            if self._home:
                self._home.cleanup()
            self._home = None

    def _start_local(self, num_cpus: int) -> None:
        import ray

        # Even with reporting off, a head node asks cloud metadata services where it runs, unless
        # its home folder has this file. So it gets a home of its own.
        home = tempfile.TemporaryDirectory(prefix="minivllm-ray-")
        Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = _auth_token() | {"HOME": home.name, "PYTHONUSERBASE": site.getuserbase()}
        # Ray would give its workers the lowest priority, and any other program would starve them.
        variables["RAY_worker_niceness"] = "0"
        with _environment(variables):
            ray.init(
                "local",
                num_cpus=num_cpus,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
            )
        self._home = home


def _auth_token() -> dict[str, str]:
    """Ray keeps the first token that a process loads, so each of its clusters needs the same."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    path = Path.home() / ".ray" / "auth_token"
    if path.is_file():
        return {"RAY_AUTH_TOKEN_PATH": str(path)}
    return {"RAY_AUTH_TOKEN": _SPARE_TOKEN}


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Afterwards only these variables are restored, and any that Ray has set remain."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


cluster = RayCluster()
