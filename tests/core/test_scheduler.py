import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm.core.kv import prefix
from minivllm.core.kv.eviction import EVICTION_CLASSES
from minivllm.core.policies import POLICIES
from minivllm.core.step import StepResult
from support.fakes import VOCAB, drain, fake_engine, held_blocks, output, solo_output, submit


def test_a_prompt_of_exactly_two_blocks_recomputes_its_last_token():
    engine, prompt = fake_engine(), list(range(8))
    first = submit(engine, prompt)
    drain(engine)
    second = submit(engine, prompt)
    drain(engine)
    assert output(first) == output(second) == solo_output(prompt, 4)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 4)


def test_twins_in_one_chunked_batch_hit_only_computed_blocks():
    engine, prompt = fake_engine(budget=16), list(range(41))
    first, second = submit(engine, prompt), submit(engine, prompt)
    drain(engine)
    assert output(first) == output(second) == solo_output(prompt, 4)
    assert second.num_cached_tokens == 32  # It joined the step that computed tokens 32 to 40.


def test_a_preempted_request_hits_its_own_blocks():
    engine = fake_engine(blocks=9)
    prompts = [[1] * 12, [2] * 12]
    requests = [submit(engine, prompt, 8) for prompt in prompts]
    drain(engine)
    assert engine.scheduler.stats.preemptions == 1
    assert [output(request) for request in requests] == [solo_output(p, 8) for p in prompts]
    spans = [span for plan in engine.executor.plans for span in plan.spans]
    assert sum(span.start == 0 for span in spans) == 2


def test_colliding_hashes_give_true_hits_and_no_false_ones(monkeypatch):
    monkeypatch.setattr(prefix, "chain_hash", lambda *_: 7)
    engine = fake_engine()
    a, b, c = [1] * 4, [2] * 4, [3] * 4
    cached = []
    for prompt in ([*a, *b, 0], [*c, *b, 0], [*b, *a, 0], [*c, *b, 9]):
        request = submit(engine, prompt)
        drain(engine)
        assert output(request) == solo_output(prompt, 4)
        cached.append(request.num_cached_tokens)
    assert cached == [0, 0, 0, 8]


def test_a_request_that_can_never_fit_is_refused_and_the_next_runs():
    engine = fake_engine(blocks=4)
    with pytest.raises(ValueError, match="has 17 tokens, and the KV pool holds 16"):
        submit(engine, [1] * 17)
    small = submit(engine, [1, 2])
    drain(engine)
    assert output(small) == solo_output([1, 2], 4)


def test_a_sequence_that_outgrows_the_pool_ends_with_length():
    engine = fake_engine(blocks=4)
    request = submit(engine, [1] * 10, max_tokens=500)
    drain(engine, most_steps=10)
    assert (request.finish_reason, output(request)) == ("length", solo_output([1] * 10, 7))


def test_two_prompts_of_most_of_the_pool_both_finish_promptly():
    engine = fake_engine(blocks=20, budget=8)
    requests = [submit(engine, [token] * 56) for token in (1, 2)]
    drain(engine, most_steps=2 * (7 + 3))
    assert [request.finish_reason for request in requests] == ["length", "length"]


@pytest.mark.parametrize("before_commit", [True, False])
def test_an_abort_in_the_step_of_the_last_token_frees_once(before_commit):
    engine = fake_engine()
    request, other = submit(engine, [1] * 6, 1), submit(engine, [1] * 6, 3)
    plan = engine.scheduler.schedule(0)
    result = engine.executor.execute(plan)
    if before_commit:
        engine.abort(request)
    engine.scheduler.update(plan, result, 0)
    engine.abort(request)
    assert request.finish_reason == ("abort" if before_commit else "length")
    assert engine.scheduler.kv.pool.ref_counts == dict.fromkeys(held_blocks(other), 1)
    drain(engine)


@pytest.mark.parametrize(
    ("max_tokens", "kept", "reason"), [(9, [5, 6, 7], "stop"), (2, [5, 6], "length")]
)
def test_several_tokens_in_a_step_are_cut_at_the_end(max_tokens, kept, reason):
    engine = fake_engine(eos=frozenset({7}))
    request = submit(engine, [1], max_tokens)
    plan = engine.scheduler.schedule(0)
    [event] = engine.scheduler.update(plan, StepResult({request.id: [5, 6, 7, 8]}), 0)
    assert (event.tokens, event.finish_reason) == (kept, reason)


def test_eviction_takes_the_tail_of_the_least_recent_prefix():
    engine = fake_engine(blocks=5)
    for prompt in ([1] * 9, [2] * 5, [3] * 5):
        submit(engine, prompt, 1)
        drain(engine)
    submit(engine, [4] * 5, 1)  # Only one block is blank, so this evicts one.
    drain(engine)
    again = submit(engine, [1] * 9, 1)
    drain(engine)
    assert again.num_cached_tokens == 4


def test_a_plan_can_be_pickled():
    engine = fake_engine()
    submit(engine, [1, 2, 3], prompt_logprobs=1, repetition_penalty=1.1)
    plan = engine.scheduler.schedule(0)
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ([1, VOCAB], {}, "50 in the prompt is outside"),
        ([-1], {}, "-1 in the prompt is outside"),
        ([1.5], {}, "has a float"),
        ([1], {"logit_bias": {VOCAB: 1}}, "in logit_bias is outside"),
        ([1], {"stop_token_ids": [VOCAB]}, "in stop_token_ids is outside"),
        ([1], {"logprobs": VOCAB + 1}, "at most 50"),
        ([1] * 20, {}, "20 tokens, and max_model_len is 20"),
    ],
)
def test_a_bad_request_is_refused_and_others_go_on(prompt, params, message):
    engine = fake_engine(max_len=20)
    good = submit(engine, [1, 2])
    engine.step()
    with pytest.raises(ValueError, match=message):
        submit(engine, prompt, **params)
    drain(engine)
    assert output(good) == solo_output([1, 2], 4)


def random_windows(random):
    """One to three cache groups, each with a window or none."""
    return [random.choice([None, random.randint(2, 9)]) for _ in range(random.randint(1, 3))]


@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=100)
@given(
    st.randoms(use_true_random=True),
    st.integers(1, 5),
    st.integers(3, 14),
    st.integers(1, 5),
    st.integers(1, 20),
    st.booleans(),
    st.sampled_from(list(EVICTION_CLASSES)),
    st.sampled_from([0, 1, 3, 8, 100]),
)
def test_no_block_or_request_is_lost(
    policy, random, block_size, blocks, seqs, budget, caching, eviction, swap
):
    choices = {"policy": policy, "eviction": eviction, "swap": swap}
    choices["windows"] = random_windows(random)
    num_groups = len(choices["windows"])
    engine = fake_engine(
        blocks * num_groups,
        block_size,
        seqs,
        budget,
        caching,
        ageing_seconds=random.choice([0, 1e9]),
        **choices,
    )
    scheduler, pool = engine.scheduler, engine.scheduler.kv.pool
    requests, events = [], []
    for _ in range(80):
        if random.random() < 0.3:
            # Mostly zeros, so that prefixes are shared.
            length = random.randint(1, blocks * block_size // 2)
            prompt = [int(random.random() < 0.1) for _ in range(length)]
            scored = random.choice([None, None, 0])
            params = {"n": random.choice([1, 1, 2, 4]), "seed": 0, "prompt_logprobs": scored}
            params |= {"priority": random.randrange(3), "client": random.choice("ab")}
            request = submit(engine, prompt, random.randint(1, 15), **params)
            requests += [request, *request.forks]
        idle, plan = engine.idle, scheduler.schedule(engine.clock())
        assert bool(plan.spans) != idle
        assert len(plan.spans) <= seqs
        assert sum(len(span.tokens) for span in plan.spans) <= budget
        result = engine.executor.execute(plan)
        if requests and random.random() < 0.15:
            engine.abort(random.choice(requests[-6:]))
        events += scheduler.update(plan, result, 0)

        pool.audit()
        held = [block for request in scheduler.running.values() for block in held_blocks(request)]
        assert pool.ref_counts == {block: held.count(block) for block in held}
    events += drain(engine, most_steps=20_000)
    assert len({pool.allocate() for _ in range(pool.num_free)}) == blocks * num_groups

    for request in requests:
        own = [event for event in events if event.request.id == request.id]
        prompt = request.tokens[: request.num_prompt]
        expected = solo_output(prompt, request.max_len - len(prompt), request.seed)
        tokens = [token for event in own for token in event.tokens]
        if request.finish_reason == "abort":
            assert tokens == expected[: len(tokens)]
            continue
        assert tokens == expected
        assert [event.finish_reason for event in own] == [None] * (len(own) - 1) + ["length"]
        if request.params.prompt_logprobs is not None:
            scores = [entry for event in own for entry in event.prompt_logprobs]
            assert [entry[prompt[i + 1]].logprob for i, entry in enumerate(scores)] == list(
                range(len(prompt) - 1)
            )


@settings(max_examples=150)
@given(st.randoms(use_true_random=True), st.integers(2, 4), st.integers(4, 20), st.integers(1, 12))
def test_several_plans_in_flight_change_no_output(random, depth, blocks, budget):
    options = {
        "swap": random.choice([0, 5]),
        "windows": random_windows(random),
        "policy": random.choice(list(POLICIES)),
    }
    engine = fake_engine(blocks * len(options["windows"]), 3, 6, budget, **options)
    engine.executor.depth, requests = depth, []
    for _ in range(60):
        if random.random() < 0.3:
            prompt = [int(random.random() < 0.1) for _ in range(random.randint(1, blocks))]
            request = submit(engine, prompt, random.randint(1, 12), n=random.choice([1, 3]), seed=0)
            requests += [request, *request.forks]
        if requests and random.random() < 0.1:
            engine.abort(random.choice(requests[-4:]))
        engine.step()
    drain(engine, most_steps=20_000)
    for request in requests:
        expected = solo_output(
            request.tokens[: request.num_prompt], request.max_len - request.num_prompt, request.seed
        )
        assert output(request) == (
            expected[: request.num_output] if request.finish_reason == "abort" else expected
        )


def test_plans_in_flight_share_the_requests_evenly():
    engine = fake_engine(budget=100)
    engine.executor.depth = 2
    for token in range(8):
        submit(engine, [token], 10)
    drain(engine)
    assert [len(plan.spans) for plan in engine.executor.plans] == [8] + [4] * 18
