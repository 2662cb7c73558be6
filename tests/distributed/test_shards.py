"""Divided models against transformers and against one process."""

from operator import attrgetter

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import LLM, BeamSearchParams, EngineConfig, SamplingParams
from minivllm.distributed.executor import DistributedExecutor
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import StoredWeights
from minivllm.model.shard import ParallelLayout
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.pipeline import quantize
from minivllm.worker.weights import ShardWeights
from support.commands import WITH_RAY
from support.models import SMOL, assert_logprobs_match, edited_copy, load, random_prompt

PROMPTS = ["Why is the sky blue?", "def fibonacci(n):", "The harbour master kept a ledger. " * 9]
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)

pytestmark = pytest.mark.service


def spread(folder, tensor=1, pipeline=1, **options):
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    return load(folder, **{"threads": 1, "max_num_batched_tokens": 32} | sizes | options)


@pytest.mark.parametrize("backend", ["mp", pytest.param("ray", marks=WITH_RAY)])
@pytest.mark.network
def test_the_default_model_gives_the_greedy_tokens_of_one_process(backend):
    options = {"kv_cache_dtype": "float32"}
    with load(SMOL, **options) as alone:
        expected, whole = alone.generate(PROMPTS, GREEDY), alone.memory_stats()["weight_bytes"]
    with spread(SMOL, 3, 2, distributed_executor_backend=backend, **options) as llm:
        assert [one.outputs for one in llm.generate(PROMPTS, GREEDY)] == [
            one.outputs for one in expected
        ]
        # Both stages hold a third of the tied table.
        share = (whole + 2 * 49152 * 576) / 6
        assert [rank.weight_bytes for rank in llm._engine.executor.ranks] == pytest.approx(
            [share] * 6, rel=0.01
        )


def test_two_by_two_with_an_odd_vocabulary_tied_tables_and_fused_weights(tiny):
    with spread(tiny("gpt2"), 2, 2) as llm:
        assert_logprobs_match(llm, tiny("gpt2"))


def test_experts_spread_unevenly_and_more_ranks_than_kv_heads(tiny):
    with spread(tiny("moe-one-kv-head"), 2, enable_expert_parallel=True) as llm:
        assert_logprobs_match(llm, tiny("moe-one-kv-head"))
        first, second = (rank.weight_bytes for rank in llm._engine.executor.ranks)
        assert first > second  # Three experts, and two.


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline"),
    [("qwen3_5_moe", 2, 1), ("lfm2", 1, 3), ("deepseek-no-query-rank", 2, 1), ("gpt_oss", 2, 1)],
)
def test_other_kinds_of_layer(tiny, name, tensor, pipeline):
    with spread(tiny(name), tensor, pipeline, enable_expert_parallel=name == "gpt_oss") as llm:
        assert_logprobs_match(llm, tiny(name))


def test_gptq_in_activation_order(tiny, tmp_path):
    config = EngineConfig(model=str(tiny("llama-64")), device="cpu", threads=1)
    quantize(config, QuantizeOptions(method="gptq", calibration_tokens=512), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for key in [key for key in weights if key.endswith("g_idx")]:
        weights[key] = weights[key][
            torch.randperm(len(weights[key]), generator=torch.Generator().manual_seed(0))
        ]
    save_file(weights, tmp_path / "model.safetensors")
    params, prompts = (
        SamplingParams(seed=1, max_tokens=20, logprobs=0),
        [random_prompt(40), random_prompt(3)],
    )
    expected = load(tmp_path, kv_cache_dtype="float32").generate(prompts, params)
    with spread(tmp_path, 2, kv_cache_dtype="float32") as llm:
        for output, due in zip(llm.generate(prompts, params), expected, strict=True):
            assert output.outputs[0].token_ids == due.outputs[0].token_ids
            assert output.outputs[0].cumulative_logprob == pytest.approx(
                due.outputs[0].cumulative_logprob, abs=1e-3
            )


@pytest.mark.parametrize("method", ["int8", "awq", "gptq"])
def test_slices_of_quantised_weights_join_to_the_whole(tiny, tmp_path, method):
    config = EngineConfig(model=str(tiny("gpt2-64")), device="cpu", threads=1)
    quantize(config, QuantizeOptions(method=method, calibration_tokens=512), tmp_path)
    checkpoint = Checkpoint(str(tmp_path))
    whole = StoredWeights(checkpoint)
    shards = [
        ShardWeights(whole, ParallelLayout(4, 2).shard(checkpoint.spec, rank))
        for rank in range(4, 8)
    ]
    inputs = [one.quantised("h.0.attn.c_proj", 64, 16).dequantize() for one in shards]
    assert torch.cat(inputs, 1).equal(whole.quantised("h.1.attn.c_proj", 64, 64).dequantize())
    outputs = [
        one.quantised("h.0.attn.c_attn", 48, 64).dequantize().view(3, 16, 64) for one in shards
    ]
    assert (
        torch.cat(outputs, 1)
        .flatten(0, 1)
        .equal(whole.quantised("h.1.attn.c_attn", 192, 64).dequantize())
    )


def test_a_pipeline_keeps_the_bits_under_pressure_and_with_unequal_memory(tiny, monkeypatch):
    send = DistributedExecutor._send

    def poorer_second_rank(self, method, arguments):
        if method == "load":
            config, *rest = arguments[1]
            arguments[1] = (EngineConfig.load(config, num_kv_blocks=30), *rest)
        return send(self, method, arguments)

    monkeypatch.setattr(DistributedExecutor, "_send", poorer_second_rank)
    params = SamplingParams(
        seed=3, max_tokens=30, ignore_eos=True, logprobs=3, prompt_logprobs=1, n=2, top_k=2
    )
    prompts = [random_prompt(length, length) for length in (9, 70, 45, 3, 60)]
    alone, options = (
        load(tiny("gemma3-uneven")),
        {"block_size": 5, "swap_space": "1MiB", "speculative_model": "ngram"},
    )
    with spread(tiny("gemma3-uneven"), pipeline=2, **options) as llm:
        assert llm.config.num_kv_blocks == 30
        assert llm._engine.executor.collective_rpc(attrgetter("decoder.spec.num_layers")) == [2, 1]
        for output, due in zip(
            llm.generate(prompts, params), alone.generate(prompts, params), strict=True
        ):
            assert (output.outputs, output.prompt_logprobs) == (due.outputs, due.prompt_logprobs)
        assert llm._engine.core.scheduler.stats.preemptions > 0
        assert llm.beam_search(prompts[2], BeamSearchParams(3, 8)) == alone.beam_search(
            prompts[2], BeamSearchParams(3, 8)
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"tensor_parallel_size": 2},
            "9 heads and 3 KV heads do not divide among 2 ranks.*one of: 1, 3, 9",
        ),
        ({"pipeline_parallel_size": 3}, "has 2 layers"),
        ({"enable_expert_parallel": True}, "no experts"),
        ({"pipeline_parallel_size": 2, "compile": True}, "only in one process"),
        ({"ray_address": "auto"}, "needs --distributed-executor-backend ray"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny(), **options)


def test_a_weight_that_one_rank_lacks_is_an_error(tiny, tmp_path):
    weights = load_file(tiny() / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, edited_copy(tiny(), tmp_path) / "model.safetensors")
    with pytest.raises(ValueError, match="lacks the weight lm_head"):
        spread(tmp_path, pipeline=2)
