from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from minivllm import SamplingParams
from minivllm.core.speculation import NgramProposer, Speculator
from support.commands import record_of, small
from support.fakes import VOCAB, drain, fake_engine, output, solo_output, submit
from support.models import edited_copy, expected_logprobs, load, random_prompt

FEW_TOKENS = dict.fromkeys(range(4), 30)  # So that outputs repeat, and n-grams match.
PARAMS = SamplingParams(max_tokens=40, logit_bias=FEW_TOKENS, logprobs=2, seed=1)
REQUESTS = [
    (random_prompt(20), replace(PARAMS, temperature=0)),
    (random_prompt(3, seed=1), replace(PARAMS, top_k=2, n=2, min_tokens=5)),
    (random_prompt(9, seed=2), replace(PARAMS, frequency_penalty=0.1, repetition_penalty=1.05)),
    (random_prompt(5, seed=3), replace(PARAMS, stop='!"!', prompt_logprobs=1)),
    (random_prompt(7, seed=4), SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)),
]


def eager_drafts(llm):
    """Draft whatever it costs: tiny models are all one size."""
    llm._engine.core.speculator.proposer.cost, llm._engine.core.speculator.ridge_point = 0, 1e6
    return llm


@pytest.mark.parametrize("drafter", ["ngram", "llama", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enforce_eager": True},
        {"block_size": 3, "num_kv_blocks": 40, "max_num_batched_tokens": 19},
    ],
)
def test_drafting_changes_no_bit(tiny, drafter, options):
    prompts, params = zip(*REQUESTS, strict=True)
    expected = [
        (one.outputs, one.prompt_logprobs) for one in load(tiny()).generate(prompts, params)
    ]
    model = drafter if drafter == "ngram" else tiny(drafter)
    llm = eager_drafts(load(tiny(), speculative_model=model, **options))
    assert [(one.outputs, one.prompt_logprobs) for one in llm.generate(prompts, params)] == expected
    stats = llm._engine.core.scheduler.stats
    assert stats.draft_tokens > stats.accepted_tokens >= (0 if drafter == "gpt2" else 10)
    assert llm.memory_stats()["owned_blocks"] == llm.memory_stats()["orphaned_blocks"] == 0


def test_a_model_accepts_all_that_it_drafts_for_itself(tiny):
    llm = eager_drafts(
        load(tiny(), speculative_config={"model": tiny(), "num_speculative_tokens": 3})
    )
    llm.generate(random_prompt(30), SamplingParams(max_tokens=41, top_p=0.9, ignore_eos=True))
    stats = llm._engine.core.scheduler.stats
    assert stats.draft_tokens == stats.accepted_tokens == 30


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_other_back_ends_give_the_same_greedy_tokens(tiny, few_splits, backend):
    params = replace(PARAMS, temperature=0, max_tokens=14, logprobs=None)
    plain, drafting = (
        load(tiny(), backend, max_num_seqs=4, **extra)
        for extra in ({}, {"speculative_model": "ngram"})
    )
    assert plain.generate("ab", params)[0].outputs == drafting.generate("ab", params)[0].outputs
    assert drafting._engine.core.scheduler.stats.accepted_tokens


def test_sampled_tokens_follow_transformers_distribution(tiny):
    """The second token is where a draft is accepted or rejected, and the third follows from it."""
    llm, prompt, count = (
        eager_drafts(load(tiny(), speculative_model="ngram", max_num_seqs=16)),
        [5, 6],
        3000,
    )
    allowed = dict.fromkeys(range(3), 100)
    llm._engine.core.speculator.proposer.propose = lambda counts: {
        r: [1] * n for r, n in counts.items()
    }
    params = [SamplingParams(max_tokens=3, logit_bias=allowed, seed=seed) for seed in range(count)]
    outputs = llm.generate([{"prompt_token_ids": prompt}] * count, params)
    assert (
        0
        < llm._engine.core.scheduler.stats.accepted_tokens
        < llm._engine.core.scheduler.stats.draft_tokens
    )
    seen = Counter(tuple(one.outputs[0].token_ids) for one in outputs)
    chances = {}
    for first, second in torch.cartesian_prod(torch.arange(3), torch.arange(3)).tolist():
        odds = expected_logprobs(tiny(), [*prompt, first, second])[1:, :3].double().softmax(-1)
        for third in range(3):
            chances[first, second, third] = float(odds[0, first] * odds[1, second] * odds[2, third])
    assert (
        chisquare([seen[key] for key in chances], [count * p for p in chances.values()]).pvalue
        > 0.01
    )


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], [3, 8, 1]),  # The longer match wins over the later.
        ([4, 5, 4, 5], [4, 5, 4]),
        ([1, 2, 3, 2], []),
        ([256, 256, 0, 9, 1, 1], []),  # Its bytes hold 1, 1 across the tokens' edges.
    ],
)
def test_ngram_drafts(tokens, drafts):
    request = submit(fake_engine(), [0])
    request.tokens = tokens
    assert NgramProposer().propose({request: 3}) == {request: drafts}


class Oracle:
    cost = 0.1

    def __init__(self, is_right):
        self.is_right = is_right

    def propose(self, counts):
        return {
            request: [
                (token + (not self.is_right())) % VOCAB
                for token in solo_output(request.tokens, count, request.seed)
            ]
            for request, count in counts.items()
        }


@pytest.mark.parametrize(
    ("right", "batch", "most_steps", "most_drafted"),
    [(True, 1, 45, 300), (False, 1, 300, 20), (True, 100, 300, 0)],
)
def test_drafting_backs_off_when_it_does_not_pay(right, batch, most_steps, most_drafted):
    engine = fake_engine(blocks=2000, block_size=16, seqs=100, budget=1000)
    engine.speculator = Speculator(Oracle(lambda: right), 7, ridge_point=8)
    for _ in range(batch):
        submit(engine, [1], 300 if batch == 1 else 10, seed=0)
    drain(engine)
    assert len(engine.executor.plans) <= most_steps
    assert engine.scheduler.stats.draft_tokens <= most_drafted


@settings(max_examples=100)
@given(st.randoms(use_true_random=True), st.integers(1, 4), st.integers(8, 30), st.integers(1, 20))
def test_drafts_lose_no_block_and_cache_no_wrong_one(random, block_size, blocks, budget):
    windows = random.choice([[None], [None, 3]])
    options = {"swap": random.choice([0, 9]), "windows": windows}
    engine = fake_engine(blocks * len(windows), block_size, 4, budget, **options)
    engine.speculator = Speculator(Oracle(lambda: random.random() < 0.8), 5, ridge_point=100)
    requests = []
    for _ in range(40):
        if random.random() < 0.3:
            prompt = random.choice([[1], *(one.tokens[:7] for one in requests)])
            request = submit(engine, prompt, random.randint(1, 20), n=random.choice([1, 2]), seed=0)
            requests += [request, *request.forks]
        engine.step()
    drain(engine)
    for one in requests:
        prompt = one.tokens[: one.num_prompt]
        assert output(one) == solo_output(prompt, one.max_len - len(prompt), one.seed)


@pytest.mark.slow
def test_bench_reports_acceptance_and_a_foreign_draft_model_is_refused(tiny, tmp_path):
    flags = ["--input-len", 8, "--output-len", 200, "--num-prompts", 1, "--repeats", 1]
    record = record_of("bench", *small(tiny()), *flags, "--speculative-model", "ngram")
    assert record["drafted_tokens"] > 0 and 0 < record["draft_acceptance_rate"] <= 1
    with pytest.raises(ValueError, match="same tokenizer"):
        load(tiny(), speculative_model=edited_copy(tiny(), tmp_path, vocab_size=1000))
