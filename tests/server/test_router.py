from contextlib import ExitStack

import pytest

from minivllm.server.router import ReplicaRouter
from support.commands import eventually
from support.servers import serving


def test_a_session_follows_its_answer():
    router, prompt, answer = ReplicaRouter(2, 16, 100), [1] * 8, list(range(400))
    with router.route(prompt, 1, [0, 1]) as home:  # The prompt alone fills no block.
        router.remember(home, prompt + answer)
    with router.route([], 2, [home]), router.route(prompt + answer + [2], 1, [0, 1]) as second:
        assert second == home


def test_a_system_prompt_reaches_every_replica():
    router, system = ReplicaRouter(4, 16, 100), list(range(320))
    with ExitStack() as stack:
        for user in range(8):
            stack.enter_context(router.route([*system, user], 1, range(4)))
        assert router.open_sequences == [3, 2, 2, 1]


@pytest.mark.service
@pytest.mark.slow
def test_the_server_keeps_a_session_on_its_replica(tiny):
    with serving(tiny(), {"data_parallel_size": 2, "block_size": 16}) as server:
        service = server.server.service
        body = {"prompt": [5, 6, 7], "max_tokens": 40, "temperature": 0, "ignore_eos": True}
        server.post("/v1/completions", body | {"logit_bias": {"9": 100}})
        eventually(lambda: service.free_slots == service.num_slots)
        history = body["prompt"] + [9] * 40
        _, second = server.post("/v1/completions", body | {"prompt": [*history, 8]})
    # Only the answer fills these blocks, and it was the other replica's turn.
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
