"""The tools, on recurrent layers, latent attention, and Gemma 4's shared KV and embeddings."""

import json
from pathlib import Path

import pytest
import torch

from minivllm import SamplingParams, profile
from minivllm.config.engine_config import EngineConfig
from minivllm.core.step import SamplingMetadata, Span, StepPlan
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import Scheme
from minivllm.profiling.roofline import StepShape, WorkModel
from minivllm_bench.diagnostics.doctor.fit import check_fit
from minivllm_bench.driver.jobs import Job
from minivllm_bench.suites.counts.engine import count_work
from minivllm_kernels.reference import ReferenceBackend
from support.commands import record_of, small
from support.models import load, random_prompt

LIMITS = {"bytes_per_second": 1e10, "flops_per_second": 1e11}
PARAMS = SamplingParams(max_tokens=3, ignore_eos=True)
DECODE = StepPlan((Span(0, 99, (1,), (), SamplingMetadata(None)),))  # It sees 100 keys.
KERNEL_FLOPS = {  # Of four tokens. The last layer's experts see only the two that are sampled.
    "qwen3_5": ("gated_delta_rule", 2 * 4 * 7 * 6 * 10 * 36),
    "deepseek_v3": ("route", (4 + 2) * 3 * 12),
    # The layers that share KV take only the third and the fourth token, which see 7 keys of 10.
    "gemma4": ("attention", 4 * 9 * (10 * (2 * 12 + 24) + 7 * (12 + 24))),
}


def decode_work(folder, scheme=None):
    spec = Checkpoint.configured(EngineConfig(model=str(folder))).spec
    return WorkModel.estimated(spec, 2, scheme, 2).essential(StepShape.of(DECODE, spec))


def matmul(entries):
    return 2 * entries, 2 * entries


def test_the_work_of_a_qwen3_5_shape_by_hand():
    assert decode_work(Path(__file__).parents[2] / "benchmarks/shapes/qwen3.5-0.8b") == {
        "qkv": matmul(6 * 1024 * (2 * 2048 + 2 * 512)),  # Each query has a gate.
        "attention": (6 * 100 * 4 * 2048, 6 * 100 * 2 * 512 * 2),
        "attention_out": matmul(6 * 2048 * 1024),
        "recurrent_in": matmul(18 * 1024 * (4 * 2048 + 2 * 16)),
        "causal_conv": (18 * 2 * 4 * 6144, 18 * 2 * 3 * 6144 * 4),
        "delta_rule": (18 * 7 * 16 * 128 * 128, 18 * 2 * 16 * 128 * 128 * 4),
        "recurrent_out": matmul(18 * 2048 * 1024),
        "mlp_in": matmul(24 * 2 * 3584 * 1024),
        "mlp_out": matmul(24 * 3584 * 1024),
        "logits": matmul(248320 * 1024),
    }


def test_a_prompt_needs_one_row_of_the_layers_that_share_kv(tiny):
    spec = Checkpoint(str(tiny("gemma4"))).spec
    prompt = StepPlan((Span(0, 0, (1,) * 8, (), SamplingMetadata(None)),))
    work = WorkModel.estimated(spec, 2, None, 2).essential(StepShape.of(prompt, spec))
    assert work["mlp_out"][0] == 2 * 72 * (8 * 3 * 100 + 2 * 200)


def test_the_work_of_other_layers_by_hand(tiny):
    latent = decode_work(tiny("deepseek_v3"))
    assert latent["attention"] == (3 * 100 * 5 * 2 * (42 + 34), 3 * 100 * 42 * 2)
    assert latent["latent_up"] == matmul(3 * 5 * 34 * (14 + 11))
    assert latent["mlp_out"] == matmul(100 * 72)  # Only the first layer is dense.
    assert latent["experts"] == matmul(2 * 3 * 3 * 20 * 72)
    assert latent["shared_expert"] == matmul(2 * 3 * 40 * 72)

    # Three layers see 13 keys of 12 features, and two see 100 of 24. The last two share KV.
    gemma, seen = decode_work(tiny("gemma4")), 3 * 13 * 12 + 2 * 100 * 24
    assert gemma["attention"] == (4 * 9 * seen, 2 * 3 * seen * 2)
    assert gemma["qkv"] == matmul(72 * (15 * (12 + 12 + 24) + 9 * (12 + 24)))
    assert gemma["mlp_out"] == matmul(72 * (3 * 100 + 2 * 200))
    assert gemma["per_layer_input"] == matmul(5 * 3 * 10 * 72)

    mxfp4 = decode_work(tiny("gpt_oss"), Scheme("mxfp4", "int4", 32, layout="mxfp4"))
    assert mxfp4["experts"][1] == 2 * 2 * 3 * 100 * 72 * 17 // 32
    assert mxfp4["attention_out"] == matmul(2 * 6 * 12 * 72)


@pytest.mark.parametrize(
    ("name", "operations"),
    [
        ("qwen3_5", {"recurrent_in", "causal_conv", "delta_rule", "recurrent_out", "gating"}),
        ("deepseek_v3", {"latent_up", "experts", "shared_expert", "mlp_in"}),
        ("gemma4", {"per_layer_input", "gating", "scale"}),
    ],
)
def test_a_walk_through_the_tools(tiny, name, operations):
    llm = load(tiny(name))
    with profile(llm, limits=LIMITS) as result:
        llm.generate(random_prompt(20), PARAMS)
    for stage in result.record["stages"].values():
        timed = {row["operation"] for row in stage["kernels"]}
        assert operations <= timed and "other" not in timed

    # The prompt's one full block left a state in the prefix cache.
    stats, state_bytes = llm.memory_stats(), llm._engine.checkpoint.spec.state_bytes
    assert state_bytes <= stats["state_bytes"] == stats["cached_state_bytes"] <= 2 * state_bytes
    assert stats["owned_state_bytes"] == 0

    config = EngineConfig(model=str(tiny(name)), num_kv_blocks=512, kv_cache_dtype="float32")
    fit, _ = check_fit(config, ReferenceBackend(torch.device("cpu"), 1))
    assert fit.get("state_bytes", 0) == stats["state_bytes"]
    if state_bytes:
        assert fit["kv_tokens"] == llm._engine.core.scheduler.kv.capacity

    kernels = count_work(llm._engine, [Job([1, 2, 3], 2)])["kernels"]
    assert all(one["bytes"] for kernel, one in kernels.items() if "torch" not in kernel)
    kernel, flops = KERNEL_FLOPS[name]
    assert kernels[kernel]["operations"] == flops

    workload = "--input-len", 40, "--output-len", 4, "--num-prompts", 2
    tuned = record_of("tune", "block-size", *small(tiny(name)), *workload, "--no-measure")
    assert tuned["present"]["output_throughput"] > 0


@pytest.mark.parametrize("num_kv_blocks", [70, 512])
def test_the_replay_hits_where_the_engine_has_states(tiny, tmp_path, num_kv_blocks):
    folder, text = tiny("qwen3_5"), "".join(map(str, range(100)))
    prompts = [text[:100], text[:90] + "a" * 20, text[:120], "b" * 150, text[:130]]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    llm = load(folder, num_kv_blocks=num_kv_blocks, mamba_block_size=64)
    outputs = [llm.generate(prompt, PARAMS)[0] for prompt in prompts]
    flags = "--num-kv-blocks", num_kv_blocks, "--mamba-block-size", 64, "--max-concurrency", 1
    record = record_of(
        "tune", "cache", *small(folder), "--prompts", path, "--output-len", 3, *flags
    )
    total = sum(len(output.prompt_token_ids) for output in outputs)
    hits = sum(output.num_cached_tokens for output in outputs)
    assert record["present"]["hit_rate"] == pytest.approx(hits / total)
    assert record["present"]["misses"]["no_state"] > 0
