"""On the cpu back end, a request's tokens and log-probabilities depend on nothing else."""

from dataclasses import replace
from itertools import cycle

import pytest

from minivllm import SamplingParams
from minivllm.config.engine_config import EVICTION_POLICIES, SCHEDULING_POLICIES
from minivllm_kernels.cpu import isa as isas
from support.models import VOCAB, load, random_prompt

SAMPLED = SamplingParams(
    seed=5, top_k=50, top_p=0.95, frequency_penalty=0.3, max_tokens=30, ignore_eos=True, logprobs=5
)
SHARED = random_prompt(70)["prompt_token_ids"]
REQUESTS = [
    ({"prompt_token_ids": SHARED}, SAMPLED),
    (random_prompt(33, seed=1), replace(SAMPLED, temperature=0, prompt_logprobs=2)),
    ({"prompt_token_ids": [*SHARED[:50], 7]}, replace(SAMPLED, logprobs=VOCAB)),
    (random_prompt(1, seed=2), replace(SAMPLED, seed=6, repetition_penalty=1.3)),
]


def essence(output):
    return output.outputs, output.prompt_logprobs


@pytest.mark.parametrize("isa", [one.name for one in isas.usable(threads=1)])
@pytest.mark.parametrize(
    ("name", "dtype"), [("llama-head-80", "bfloat16"), ("qwen3", "float16"), ("gpt2", "float32")]
)
def test_bits_depend_on_no_setting(tiny, monkeypatch, isa, name, dtype):
    monkeypatch.setenv("MINIVLLM_CPU_ISA", isa)
    solo = load(tiny(name), dtype=dtype, threads=1, enable_prefix_caching=False)
    plain = {"amx_bf16": "avx512_vnni", "avx512_bf16": "avx512_vnni", "neon_bf16": "neon_i8mm"}
    assert (isa if dtype == "bfloat16" else plain.get(isa, isa)) + "," in solo.backend
    expected = [essence(solo.generate(*request)[0]) for request in REQUESTS]
    prompts, params = zip(*REQUESTS, (random_prompt(9, 3), SamplingParams()), strict=True)

    preemptions = hits = 0
    for options in (
        {"threads": 2},
        {"threads": 5, "block_size": 1, "max_num_batched_tokens": 7},
        {"threads": 3, "block_size": 24, "max_num_batched_tokens": 37, "num_kv_blocks": 6},
        {"block_size": 7, "max_num_batched_tokens": 1},
        {"block_size": 256, "max_num_seqs": 2},
        {"block_size": 4, "num_kv_blocks": 30, "enable_prefix_caching": False},
        {"block_size": 4, "num_kv_blocks": 27, "swap_space": "8MiB", "scheduling_policy": "sjf"},
    ):
        llm = load(tiny(name), dtype=dtype, **options)
        for _ in range(2):
            outputs = llm.generate(prompts, params)
            assert [essence(output) for output in outputs[:-1]] == expected, options
            hits += sum(output.num_cached_tokens for output in outputs)
        preemptions += llm._engine.core.scheduler.stats.preemptions
    assert hits and preemptions


@pytest.mark.parametrize("caching", [True, False])
def test_bits_depend_on_no_policy_swap_or_fork(tiny, caching):
    solo = load(tiny(), enable_prefix_caching=False)
    expected = [
        [solo.generate(prompt, replace(one, seed=one.seed + i))[0].outputs[0] for i in range(3)]
        for prompt, one in REQUESTS
    ]
    prompts = [prompt for prompt, _ in REQUESTS]
    params = [
        replace(one, n=3, priority=-i, client="ab"[i % 2]) for i, (_, one) in enumerate(REQUESTS)
    ]
    moved = set()
    for policy, eviction, swap in zip(
        SCHEDULING_POLICIES, cycle(EVICTION_POLICIES), cycle(["8MiB", "16KiB", 0])
    ):
        options = {"scheduling_policy": policy, "eviction_policy": eviction, "swap_space": swap}
        llm = load(tiny(), block_size=4, num_kv_blocks=40, enable_prefix_caching=caching, **options)
        llm._engine.core.observer.on_step = lambda plan, _: moved.update(
            name for name, moves in plan.transfers._asdict().items() if moves
        )
        for output, samples in zip(llm.generate(prompts, params), expected, strict=True):
            assert [replace(one, index=0) for one in output.outputs] == samples, options
    assert moved == {"swap_out", "copies", "swap_in"}


def test_decoding_gives_the_bits_of_a_full_prefill(tiny):
    llm = load(tiny(), enable_prefix_caching=False)
    [decoded] = llm.generate(random_prompt(5), SAMPLED)
    tokens = decoded.prompt_token_ids + decoded.outputs[0].token_ids
    [prefilled] = llm.generate({"prompt_token_ids": tokens}, SamplingParams(prompt_logprobs=5))
    assert prefilled.prompt_logprobs[5:] == decoded.outputs[0].logprobs
