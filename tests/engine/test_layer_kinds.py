"""The engine's promises, on models whose layers keep something other than plain keys and values."""

from dataclasses import replace

import pytest
import torch
import transformers

from minivllm import BeamSearchParams, EngineConfig, SamplingParams
from minivllm.loader.checkpoint import Checkpoint
from support.models import (
    VOCAB,
    assert_logprobs_match,
    edited_copy,
    expected_logprobs,
    load,
    random_prompt,
)

RECURRENT = ["qwen3_5", "lfm2"]
KINDS = [*RECURRENT, "qwen3_5_moe", "deepseek_v3", "gemma4", "gemma4-moe", "gpt_oss"]
FEW_TOKENS = dict.fromkeys(range(4), 30)  # So that outputs repeat, and n-grams match.
PARAMS = SamplingParams(max_tokens=30, logit_bias=FEW_TOKENS, logprobs=3, seed=1, n=2)
PROMPTS = [random_prompt(length, seed=length % 2) for length in (1, 18, 37, 50)]


def outputs(llm, prompts=PROMPTS):
    return [result.outputs for result in llm.generate(prompts, PARAMS)]


@pytest.mark.parametrize("name", KINDS)
def test_no_bit_depends_on_chunks_batches_preemption_swap_or_drafts(tiny, name):
    alone = load(tiny(name), enable_prefix_caching=False, max_num_seqs=1)
    expected = outputs(alone)

    chunked = load(tiny(name), block_size=5, max_num_batched_tokens=7, mamba_block_size=10)
    assert outputs(chunked) == outputs(chunked) == expected

    layout = alone._engine.checkpoint.spec.cache_layout(alone.config, 8, itemsize=4)
    few_blocks = 11 + 3 * layout.blocks_per_state
    for swap_space in (0, "4MiB"):
        tight = load(tiny(name), block_size=8, num_kv_blocks=few_blocks, swap_space=swap_space)
        assert outputs(tight) == expected
        assert tight._engine.core.scheduler.stats.preemptions

    drafting = load(tiny(name), speculative_model="ngram", threads=2)
    drafting._engine.core.speculator.ridge_point = 1e6
    assert outputs(drafting) == expected
    stats = drafting._engine.core.scheduler.stats
    assert stats.draft_tokens > stats.accepted_tokens > 0
    assert drafting.memory_stats()["owned_blocks"] == 0


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_draft_model_with_plain_attention_changes_no_bit(tiny, name):
    llm = load(tiny(name), speculative_model=tiny("llama"))
    llm._engine.core.speculator.proposer.cost, llm._engine.core.speculator.ridge_point = 0, 1e6
    assert outputs(llm) == outputs(load(tiny(name)))
    assert llm._engine.core.scheduler.stats.draft_tokens


@pytest.mark.parametrize("name", RECURRENT)
def test_the_second_turn_of_a_chat_recomputes_less_than_a_block(tiny, name):
    llm = load(tiny(name))
    params = replace(PARAMS, n=1)
    [first] = llm.generate(random_prompt(70), params)
    prompt = {"prompt_token_ids": [*first.prompt_token_ids, *first.outputs[0].token_ids, 7, 8]}
    [second] = llm.generate(prompt, params)
    assert second.num_cached_tokens == 96
    assert second.outputs == load(tiny(name)).generate(prompt, params)[0].outputs


@pytest.mark.parametrize("name", RECURRENT)
def test_beam_search_equals_transformers(tiny, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name), dtype=torch.float32)
    prompt = random_prompt(13)
    ids = torch.tensor([prompt["prompt_token_ids"]])
    expected = model.generate(ids, max_new_tokens=8, num_beams=3, num_return_sequences=3)
    llm = load(tiny(name), block_size=4, num_kv_blocks=2000)
    [found] = llm.beam_search([prompt], BeamSearchParams(3, 8))
    assert [beam.tokens for beam in found.sequences] == expected.tolist()


def test_layers_that_share_kv_take_only_the_sampled_rows_of_a_prompt(tiny, monkeypatch):
    llm = load(tiny("gemma4"), "reference", max_num_batched_tokens=20)
    ops, rows = llm._engine.executor.runner.decoder.ops, []
    attention = ops.attention
    monkeypatch.setattr(
        ops, "attention", lambda q, *rest: rows.append(len(q)) or attention(q, *rest)
    )
    [found] = llm.generate(random_prompt(30), SamplingParams(max_tokens=1, logprobs=VOCAB))
    assert rows == [20, 20, 20, 1, 1, 10, 10, 10, 1, 1]
    expected = expected_logprobs(tiny("gemma4"), found.prompt_token_ids)[-1]
    logprobs = [found.outputs[0].logprobs[0][token].logprob for token in range(VOCAB)]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_model_with_no_attention_at_all(tiny, tmp_path):
    edited_copy(tiny("qwen3_5"), tmp_path, num_hidden_layers=1, layer_types=["linear_attention"])
    expected = outputs(load(tmp_path, enable_prefix_caching=False))
    assert outputs(load(tmp_path, block_size=5, max_num_batched_tokens=7)) == expected


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "gemma4", "gpt_oss"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"kv_cache_dtype": "float16"}, 0.05), ({"enforce_eager": True}, 1e-4)],
)
def test_other_options(tiny, name, options, tolerance):
    assert_logprobs_match(load(tiny(name), **options), tiny(name), tolerance)


@pytest.mark.parametrize(
    ("name", "floats"),
    [
        ("deepseek_v3", 3 * (34 + 8)),  # The latent and RoPE's key, once for all five heads.
        ("gemma4", 2 * 3 * (12 + 12 + 24)),  # The two last layers keep nothing.
        ("qwen3_5", 2 * 3 * 24),
    ],
)
def test_what_a_token_takes_in_the_pool(tiny, name, floats):
    layout = Checkpoint(str(tiny(name))).spec.cache_layout(EngineConfig(), 32, itemsize=4)
    assert layout.all_groups_bytes == 32 * 4 * floats


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3_5", {"kv_store": "redis://127.0.0.1:1"}, "recurrent layers' states"),
        ("qwen3_5", {"tensor_parallel_size": 3}, "2 linear attention key heads do not divide"),
        ("olmo3", {"tensor_parallel_size": 3}, "cannot divide norms across heads"),
        ("gemma4", {"tensor_parallel_size": 3}, "cannot divide layers that differ"),
        ("gemma4", {"pipeline_parallel_size": 2}, "share KV"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny, name, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny(name), **options)


def test_a_recurrent_draft_model_and_a_pool_too_small_for_states_are_refused(tiny):
    with pytest.raises(ValueError, match="draft model cannot roll back"):
        load(tiny(), speculative_model=tiny("lfm2"))
    with pytest.raises(MemoryError, match="recurrent states need"):
        load(tiny("qwen3_5"), num_kv_blocks=3)
