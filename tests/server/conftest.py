import pytest

from support.servers import serving


@pytest.fixture(scope="module")
def module_server(tiny):
    with serving(tiny(), {"max_num_batched_tokens": 64}) as running:
        yield running


@pytest.fixture
def server(module_server):
    yield module_server
    module_server.assert_all_free()
