import gc
import os
import signal
import subprocess
from contextlib import suppress
from importlib.util import find_spec

import pytest
import redis
import torch
from hypothesis import settings

from support.commands import eventually, free_port, require_programs
from support.interpreter import patch_language_once_a_launch, skip_unread_overflow_checks

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Hundreds of processes import the project, and each would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A run in the background inherits an ignored SIGINT, and would pass that on to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that have a marker")


def pytest_configure(config):
    # Workers start after this. Threads of torch that spin while they wait take the others' cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if config.option.quick:
        config.option.markexpr = "not (slow or network or service or native)"


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would list what stays frozen as leaks.


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Snapshots walk the heap, and would walk all that earlier modules imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TRITON_INTERPRET") and find_spec("triton"):
            patch_language_once_a_launch(patch)
            skip_unread_overflow_checks(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def unsearched_pytest(request):
    """A test's variables lead to pytest, so the search for holders would visit every test."""
    from minivllm.snapshots import holders

    config, session, search = request.config, request.session, holders.Search
    hidden = [config, config.pluginmanager, session, session._fixturemanager]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            holders, "Search", lambda roots, own, seconds: search(roots, own + hidden, seconds)
        )
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of a random model that transformers saved."""
    from support.models import save_tiny

    root = tmp_path_factory.mktemp("models")

    def folder(name="llama"):
        if not (root / name).exists():
            save_tiny(name, root / name)
        return root / name

    return folder


@pytest.fixture
def few_splits(monkeypatch):
    """Triton's interpreter runs programs one by one, so a whole model gets fewer of them."""
    if os.environ.get("TRITON_INTERPRET"):
        monkeypatch.setattr("minivllm_kernels.gpu.backend.MAX_SPLITS", 2)


@pytest.fixture
def store(tmp_path):
    """A client of a Redis server of its own, with its `url` and `process`."""
    require_programs("redis-server")
    port = free_port()
    flags = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--dir", tmp_path]
    with subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL) as process:
        client = redis.Redis("127.0.0.1", port)

        def answers():
            with suppress(redis.ConnectionError):
                return client.ping()

        try:
            eventually(answers)
            client.url, client.process = f"redis://127.0.0.1:{port}", process
            yield client
        finally:
            process.kill()
