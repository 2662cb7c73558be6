import gc

import pytest

from minivllm import memory_snapshot


@pytest.fixture(scope="module")
def small_heap():
    """A snapshot walks every object, so what the first one imports is hidden as well."""
    with memory_snapshot(device="cpu"):
        gc.freeze()
