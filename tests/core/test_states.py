"""Recurrent states behind the real scheduler. The fake executor fails on any wrong state."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm.core.speculation import Speculator
from support.fakes import VOCAB, drain, fake_engine, output, solo_output, submit


def computed(engine):
    return sum(len(span.tokens) for plan in engine.executor.plans for span in plan.spans)


class HalfRightProposer:
    cost = 0

    def propose(self, counts):
        drafts = {request: solo_output(request.tokens, n) for request, n in counts.items()}
        for request, tokens in drafts.items():
            wrong = sum(request.tokens) % 5
            tokens[wrong : wrong + 1] = [(token + 1) % VOCAB for token in tokens[wrong : wrong + 1]]
        return drafts


@pytest.mark.parametrize("budget", [5, 100])
@pytest.mark.parametrize(
    ("shared", "cached"),
    [
        (71, 68),  # The whole first turn: its output's last block boundary.
        (60, 48),  # Part of its output: the interval.
        (42, 40),  # Its prompt: the prompt's last block boundary.
        (39, 32),  # All but the end of its prompt, as when a template drops the thinking.
        (15, 0),
    ],
)
def test_a_second_turn_starts_from_the_latest_state_that_it_shares(budget, shared, cached):
    engine = fake_engine(blocks=200, budget=budget, state_blocks=3)
    first = submit(engine, range(42), 29)
    drain(engine)
    prompt = [*first.tokens[:shared], (first.tokens[shared - 1] + 7) % VOCAB, *[1] * 5]
    second = submit(engine, prompt)
    drain(engine)
    assert (second.num_cached_tokens, output(second)) == (cached, solo_output(prompt, 4))


def test_a_long_output_leaves_one_state_for_each_interval_and_its_last():
    engine = fake_engine(blocks=500, state_blocks=3)
    submit(engine, [1, 2], 100)
    drain(engine)
    # 101 tokens are computed: 25 full blocks, 6 intervals, and the state at 100.
    assert engine.scheduler.kv.pool.num_cached == 25 + 3 * (6 + 1)


@pytest.mark.parametrize("caching", [True, False])
def test_forks_start_from_the_state_before_the_last_token(caching):
    engine = fake_engine(blocks=100, caching=caching, state_blocks=3)
    first = submit(engine, [1] * 42, 3, n=4, seed=0)
    family = [first, *first.forks]
    drain(engine)
    assert [output(one) for one in family] == [solo_output([1] * 42, 3, i) for i in range(4)]
    assert computed(engine) == 42 + 3 + 4 * 2


def test_rejected_draft_tokens_roll_the_state_back_with_nothing_recomputed():
    engine = fake_engine(blocks=100, state_blocks=3)
    engine.speculator = Speculator(HalfRightProposer(), 4, ridge_point=1e6)
    request = submit(engine, [1, 2, 3], 60)
    drain(engine)
    stats = engine.scheduler.stats
    assert output(request) == solo_output([1, 2, 3], 60)
    assert stats.draft_tokens > stats.accepted_tokens > 10
    assert computed(engine) == 62 + stats.draft_tokens - stats.accepted_tokens


def test_a_request_as_long_as_the_pool_allows_runs_on_its_own_cached_prefix():
    engine = fake_engine(blocks=16, state_blocks=3)
    assert engine.scheduler.kv.capacity == (16 - 2 * 3) * 4
    for length in (9, 40):
        request = submit(engine, [1] * length, 1)
        drain(engine)
    assert (request.num_cached_tokens, output(request)) == (8, solo_output([1] * 40, 1))


@settings(max_examples=150)
@given(
    options=st.fixed_dictionaries(
        {
            "blocks": st.integers(38, 70),
            "block_size": st.sampled_from([3, 4, 8]),
            "budget": st.sampled_from([1, 5, 16, 64]),
            "caching": st.booleans(),
            "swap": st.sampled_from([0, 5, 200]),
            "windows": st.sampled_from([(None,), (6,), (None, 6)]),
            "eviction": st.sampled_from(["lru", "hybrid", "arc"]),
            "state_blocks": st.integers(1, 4),
            "state_interval": st.sampled_from([1, 8, 256]),
        }
    ),
    depth=st.integers(1, 2),
    drafts=st.booleans(),
    requests=st.lists(
        st.tuples(st.integers(1, 25), st.integers(1, 20), st.integers(1, 3), st.integers(0, 6)),
        min_size=1,
        max_size=8,
    ),
)
def test_every_request_gets_its_own_state_whatever_the_pressure(options, depth, drafts, requests):
    engine = fake_engine(**options)
    engine.executor.depth = depth
    if drafts:
        engine.speculator = Speculator(HalfRightProposer(), 3, ridge_point=1e6)
    expected = {}
    for length, max_tokens, n, steps in requests:
        prompt = [i // 7 for i in range(length)]
        first = submit(engine, prompt, max_tokens, n=n, seed=0)
        for fork, one in enumerate([first, *first.forks]):
            expected[one] = solo_output(prompt, max_tokens, fork)
        for _ in range(steps):
            engine.step()
            live = engine.scheduler.running.values()
            assert engine.scheduler.kv.count_blocks(live)["orphaned_blocks"] == 0
        if steps == 6:
            engine.abort(first)
            del expected[first]
    drain(engine, most_steps=5000)
    assert {one: output(one) for one in expected} == expected


@pytest.mark.parametrize(("length", "max_tokens"), [(162, 1), (2, 161), (2, 159)])
def test_states_at_intervals_leave_room_for_the_next_turn_of_every_chat(length, max_tokens):
    # A chat's KV and last state take 60 blocks, and its states at intervals would take 180.
    engine = fake_engine(blocks=600, state_blocks=20)
    chats = []
    for token in range(4):
        chats.append(submit(engine, [token] * length, max_tokens))
        drain(engine)
    for chat in chats:
        second = submit(engine, [*chat.tokens, 1], 1)
        drain(engine)
        assert second.num_cached_tokens == 160
