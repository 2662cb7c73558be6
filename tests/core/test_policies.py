import itertools

import pytest

from minivllm.config.engine_config import EVICTION_POLICIES, SCHEDULING_POLICIES
from minivllm.core.kv.eviction import EVICTION_CLASSES
from minivllm.core.policies import POLICIES
from support.fakes import drain, fake_engine, output, solo_output, submit


def test_the_options_name_every_policy():
    assert (tuple(POLICIES), tuple(EVICTION_CLASSES)) == (SCHEDULING_POLICIES, EVICTION_POLICIES)


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("fcfs", [0, 1, 2, 3]),
        ("priority", [2, 1, 3, 0]),
        ("fair", [0, 3, 1, 2]),
        ("sjf", [3, 0, 2, 1]),
        ("ljf", [1, 2, 0, 3]),
        ("throughput", [2, 0, 1, 3]),
    ],
)
def test_the_order_of_admission(policy, order):
    engine = fake_engine(seqs=1, policy=policy)
    jobs = [(4, 3, 5, "a"), (30, 2, 0, "a"), (2, 9, -1, "a"), (1, 1, 0, "b")]
    for prompt, tokens, priority, client in jobs:
        submit(engine, [1] * prompt, tokens, priority=priority, client=client)
    assert [event.request.id for event in drain(engine) if event.finish_reason] == order


def test_a_client_that_comes_late_is_owed_nothing_for_the_past():
    engine = fake_engine(seqs=1, policy="fair")
    clients = {submit(engine, [1], 1, client="a").id: "a" for _ in range(7)}
    for _ in range(4):
        engine.step()
    clients |= {submit(engine, [1], 1, client="b").id: "b" for _ in range(4)}
    assert "".join(clients[event.request.id] for event in drain(engine)) == "bababab"


@pytest.mark.parametrize(("policy", "passes"), [("throughput", True), ("ljf", False)])
def test_only_throughput_passes_over_a_request_that_does_not_fit(policy, passes):
    engine = fake_engine(blocks=10, budget=100, policy=policy)
    *_, small = (
        submit(engine, [i] * n, out) for i, (n, out) in enumerate([(24, 9), (24, 8), (2, 2)])
    )
    engine.step()
    assert (small.id in engine.scheduler.running) == passes


def test_the_lowest_priority_makes_way_though_it_is_older():
    engine = fake_engine(blocks=6, policy="priority")
    low = submit(engine, [1] * 8, 12, priority=1)
    engine.step()
    high = submit(engine, [2] * 8, 12)
    assert [event.request.id for event in drain(engine) if event.finish_reason] == [high.id, low.id]
    assert output(low) == solo_output([1] * 8, 12)


@pytest.mark.parametrize("policy", ["priority", "sjf", "ljf", "throughput"])
@pytest.mark.parametrize("ageing_seconds", [20, 1e9])
def test_ageing_ends_starvation(policy, ageing_seconds):
    steps = itertools.count()
    now = [0]
    engine = fake_engine(seqs=1, policy=policy, ageing_seconds=ageing_seconds, clock=lambda: now[0])
    tokens = 1 if policy in ("ljf", "throughput") else 3
    unlucky = submit(engine, [1], tokens, priority=9)
    while (step := next(steps)) < 100:
        now[0] = step
        submit(engine, [1], 2)
        engine.step()
    assert unlucky.scheduled_time == (20 if ageing_seconds == 20 else None)


def test_an_overdue_backlog_does_not_hold_up_an_urgent_request():
    engine = fake_engine(seqs=1, policy="priority", ageing_seconds=0)
    for _ in range(50):
        submit(engine, [1], 1, priority=1)
    for _ in range(3):
        engine.step()
    urgent = submit(engine, [1], 1)
    assert [event.request.id for event in drain(engine)].index(urgent.id) <= 1


def visit(engine, name):
    request = submit(engine, [ord(name) % 50] * 4 + [0], 1)
    drain(engine)
    return request.num_cached_tokens > 0


@pytest.mark.parametrize(
    ("eviction", "survives"), [("lru", False), ("lfu", True), ("arc", True), ("hybrid", True)]
)
def test_a_popular_prefix_outlives_a_scan(eviction, survives):
    engine = fake_engine(blocks=5, eviction=eviction)
    assert [visit(engine, name) for name in "aaabcdefg"] == [False, True, True] + [False] * 6
    assert visit(engine, "a") == survives


@pytest.mark.parametrize(("eviction", "survives"), [("lfu", True), ("hybrid", False)])
def test_only_lfu_keeps_a_once_popular_prefix_for_ever(eviction, survives):
    engine = fake_engine(blocks=5, eviction=eviction)
    for name in "aaabcdefghijklmnopqrstuvw":
        visit(engine, name)
    assert visit(engine, "a") == survives


@pytest.mark.parametrize("eviction", EVICTION_POLICIES)
def test_every_policy_evicts_a_tail_before_its_head(eviction):
    engine = fake_engine(blocks=5, eviction=eviction)
    for prompt in ([1] * 17, [2] * 5):
        submit(engine, prompt, 1)
        drain(engine)
    again = submit(engine, [1] * 17, 1)
    drain(engine)
    assert again.num_cached_tokens == 12
