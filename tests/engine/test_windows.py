"""Sliding windows: what is seen, what is kept, and what can still be found."""

import pytest

from minivllm import BeamSearchParams, SamplingParams
from support.fakes import drain, fake_engine, output, solo_output, submit
from support.models import assert_logprobs_match, edited_copy, load, random_prompt


def test_the_option_gives_what_transformers_does_with_that_window(tiny, tmp_path):
    same_weights = edited_copy(tiny(), tmp_path, model_type="mistral", sliding_window=9)
    assert_logprobs_match(load(tiny(), sliding_window=9, max_num_batched_tokens=20), same_weights)


def test_a_sequence_far_longer_than_the_pool_holds_a_fixed_few_blocks():
    engine = fake_engine(blocks=8, block_size=4, budget=8, window=10)
    prompt = [index % 7 for index in range(300)]
    request = submit(engine, prompt, 200)
    drain(engine)
    assert output(request) == solo_output(prompt, 200)
    assert engine.scheduler.counters.peak_blocks <= 6 and not engine.scheduler.counters.preemptions


def test_a_hit_needs_only_the_blocks_in_its_window():
    engine, prompt = fake_engine(blocks=10, block_size=4, budget=8, window=10), list(range(50)) * 2
    submit(engine, prompt, 1)
    drain(engine)
    again, shorter = submit(engine, prompt, 3), submit(engine, prompt[:30], 3)
    drain(engine)
    assert (again.num_cached, shorter.num_cached) == (96, 0)  # The early blocks are long gone.
    assert (output(again), output(shorter)) == (solo_output(prompt, 3), solo_output(prompt[:30], 3))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mistral", {}),
        ("mistral", {"dtype": "bfloat16", "speculative_model": "ngram"}),
        (
            "mistral",
            {"kv_cache_dtype": "int8", "enable_prefix_caching": False, "swap_space": "1MiB"},
        ),
        ("mixtral", {"quantization": "int8"}),
        ("qwen3_moe", {"sliding_window": 21}),
    ],
    ids=str,
)
def test_windows_and_experts_keep_the_bits(tiny, name, options):
    params = SamplingParams(seed=3, max_tokens=40, ignore_eos=True, logprobs=5, n=2, top_k=3)
    prompts = [random_prompt(length, length) for length in (9, 70, 85)]
    calm = load(tiny(name), threads=1, **options)
    crowded = load(
        tiny(name), threads=3, block_size=5, num_kv_blocks=12, max_num_batched_tokens=13, **options
    )
    [alone] = calm.generate(prompts[-1], params)
    assert crowded.generate(prompts, params)[-1].outputs == alone.outputs
    assert crowded._engine.scheduler.counters.preemptions > 0
    assert calm.generate(prompts[-1], params)[0].outputs == alone.outputs
    beams = BeamSearchParams(3, 12)
    assert crowded.beam_search(prompts[1], beams) == calm.beam_search(prompts[1], beams)
