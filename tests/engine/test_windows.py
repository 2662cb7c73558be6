"""Sliding windows: what is seen, what is kept, and what can still be found."""

import pytest

from minivllm import BeamSearchParams, SamplingParams
from minivllm.cache_spec import CacheLayout, CacheSpec, group_layers
from minivllm.model.spec import partition
from minivllm_kernels.shapes import Heads
from support.fakes import drain, fake_engine, output, solo_output, submit
from support.models import assert_logprobs_match, edited_copy, load, random_prompt


def test_the_option_gives_what_transformers_does_with_that_window(tiny, tmp_path):
    same_weights = edited_copy(tiny(), tmp_path, model_type="mistral", sliding_window=9)
    assert_logprobs_match(load(tiny(), sliding_window=9, max_num_batched_tokens=20), same_weights)


def test_a_sequence_far_longer_than_the_pool_holds_a_fixed_few_blocks():
    engine = fake_engine(blocks=8, block_size=4, budget=8, windows=[10])
    prompt = [index % 7 for index in range(300)]
    request = submit(engine, prompt, 200)
    drain(engine)
    assert output(request) == solo_output(prompt, 200)
    assert engine.scheduler.stats.peak_blocks <= 6 and not engine.scheduler.stats.preemptions


def test_a_hit_needs_only_the_blocks_in_its_window():
    engine, prompt = (
        fake_engine(blocks=10, block_size=4, budget=8, windows=[10]),
        list(range(50)) * 2,
    )
    submit(engine, prompt, 1)
    drain(engine)
    again, shorter = submit(engine, prompt, 3), submit(engine, prompt[:30], 3)
    drain(engine)
    assert (again.num_cached_tokens, shorter.num_cached_tokens) == (
        96,
        0,
    )  # The early blocks are long gone.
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
        ("gemma3-uneven", {"speculative_model": "ngram"}),
        ("gemma3-uneven", {"enable_prefix_caching": False, "swap_space": "1MiB"}),
        ("mixtral", {"quantization": "int8"}),
        ("qwen3_moe", {"sliding_window": 21}),
    ],
    ids=str,
)
def test_windows_and_experts_keep_the_bits(tiny, name, options):
    params = SamplingParams(seed=3, max_tokens=40, ignore_eos=True, logprobs=5, n=2, top_k=3)
    prompts = [random_prompt(length, length) for length in (9, 70, 85)]
    calm = load(tiny(name), threads=1, **options)
    num_kv_blocks = 14 if name.startswith("gemma") else 12  # Its global layer keeps every block.
    crowded = load(
        tiny(name),
        threads=3,
        block_size=5,
        num_kv_blocks=num_kv_blocks,
        max_num_batched_tokens=13,
        **options,
    )
    [alone] = calm.generate(prompts[-1], params)
    assert crowded.generate(prompts, params)[-1].outputs == alone.outputs
    assert crowded._engine.core.scheduler.stats.preemptions > 0
    assert calm.generate(prompts[-1], params)[0].outputs == alone.outputs
    beams = BeamSearchParams(3, 12)
    assert crowded.beam_search(prompts[1], beams) == calm.beam_search(prompts[1], beams)


FIVE_TO_ONE = {
    "num_hidden_layers": 12,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
    "sliding_window": 512,
    "max_position_embeddings": 16384,
}


def test_local_layers_free_their_blocks_beside_global_ones_with_the_same_bits(tiny, tmp_path):
    folder = edited_copy(tiny("gemma3"), tmp_path / "mixed", **FIVE_TO_ONE)
    options = {"load_format": "dummy", "num_kv_blocks": 513}
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True, logprobs=5)
    # Beside a draft model, one table serves all layers and nothing is freed.
    one_table = load(folder, speculative_model=str(folder), **options)
    grouped = load(folder, **options)
    outputs, peak_bytes = [], []
    for llm in (one_table, grouped):
        outputs.append(llm.generate(random_prompt(8192 - 39), params)[0].outputs)
        peak_blocks = llm._engine.core.scheduler.stats.peak_blocks
        peak_bytes.append(peak_blocks * llm._engine.executor.block_bytes)
    assert outputs[0] == outputs[1]
    assert peak_bytes[0] == 8192 * 12 * 2 * 3 * 16 * 4  # Tokens, layers, K and V, heads, bytes.
    assert peak_bytes[1] < 0.3 * peak_bytes[0]


def test_the_pool_holds_a_longer_request_than_its_blocks_would_with_one_table():
    engine = fake_engine(blocks=3 * 20, block_size=4, budget=8, windows=[10, None, 10])
    # Each window keeps at most (10 + 8) / 4 blocks, rounded up, and one more.
    assert engine.scheduler.kv.capacity == (60 - 2 * 6) * 4
    prompt = [index % 7 for index in range(150)]
    request = submit(engine, prompt, 500)
    drain(engine)
    assert output(request) == solo_output(prompt, 48 * 4 + 1 - 150)


def test_a_hit_needs_every_global_block_and_the_local_ones_in_its_window():
    engine = fake_engine(blocks=34, block_size=4, budget=8, windows=[None, 10])
    prompt = list(range(50)) * 2
    submit(engine, prompt, 1)
    drain(engine)
    again = submit(engine, prompt, 2)
    drain(engine)
    shorter = submit(engine, prompt[:30], 2)  # Its global blocks are cached, but not its window.
    drain(engine)
    assert (again.num_cached_tokens, shorter.num_cached_tokens) == (96, 0)
    assert (output(again), output(shorter)) == (solo_output(prompt, 2), solo_output(prompt[:30], 2))


@pytest.mark.parametrize(
    ("num_local", "num_global", "sizes"),
    [
        (0, 30, [30]),
        (15, 3, [3] * 6),
        (22, 4, [4, 4, 4, 4, 3, 3, 4]),
        (52, 10, [11, 11, 10, 10, 10, 10]),
        (13, 12, [13, 12]),
        (2, 1, [1, 1, 1]),
    ],
)
def test_layers_form_few_groups_of_about_one_size(num_local, num_global, sizes):
    heads = Heads(4, 2, 8)
    specs = [CacheSpec(heads, 512)] * num_local + [CacheSpec(heads)] * num_global
    groups = group_layers([specs])
    assert [len(group.layers) for group in groups] == sizes
    assert sorted(layer for group in groups for layer in group.layers) == list(range(len(specs)))
    assert all(specs[layer] == group.spec for group in groups for layer in group.layers)


@pytest.mark.parametrize("num_layers", [3, 18, 26, 34, 48, 62])
@pytest.mark.parametrize("num_stages", [1, 2, 3])
def test_no_pipeline_stage_pays_much_more_for_a_token_than_the_largest_one_must(
    num_layers, num_stages
):
    heads = Heads(4, 2, 8)
    specs = [CacheSpec(heads, None if layer % 6 == 2 else 512) for layer in range(num_layers)]
    stages = [partition(num_layers, num_stages, stage) for stage in range(num_stages)]
    groups = group_layers([[specs[layer] for layer in stage] for stage in stages])
    layout = CacheLayout(groups, block_size=1, itemsize=1)
    layer_bytes = heads.block_bytes(block_size=1, itemsize=1)
    for stage in stages:
        assert layout.for_stage(stage, heads).all_groups_bytes <= 1.1 * len(stages[0]) * layer_bytes
    for group in groups:
        assert group.spec.window is None or all(specs[layer].window for layer in group.layers)
    if (num_layers, num_stages) in {(48, 2), (62, 2), (18, 3)}:
        assert len(groups) > 1


def test_memory_stats_counts_blocks_as_num_kv_blocks_does(tiny):
    llm = load(tiny("gemma3-uneven"), num_kv_blocks=8)
    stream = llm.stream(random_prompt(40), SamplingParams(max_tokens=9, ignore_eos=True))
    next(stream)
    stats = llm.memory_stats()
    assert len(llm._engine.core.scheduler.kv.groups) > 1
    assert stats["total_blocks"] == 8 and stats["kv_cache_bytes"] == 8 * stats["block_bytes"]
    # The prompt filled three blocks in each group. Any that has left a window is cached.
    assert (stats["owned_blocks"] + stats["cached_blocks"], stats["free_blocks"]) == (3, 5)
