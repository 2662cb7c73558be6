from functools import partial
from pathlib import Path

import pytest

from minivllm_kernels.gpu.targets import TARGETS
from support import commands
from support.commands import spawn
from support.models import edited_copy

pytest.importorskip("triton")
pytestmark = pytest.mark.native
SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
# Triton cannot compile in a process whose other tests have it interpret.
record_of = partial(commands.record_of, run=spawn)
KERNELS = {"qkv_kernel", "attention_kernel", "merge_kernel", "add_norm_kernel", "activate_kernel"}


@pytest.mark.parametrize("shape", ["llama-8b", "llama-1b"], ids=["head 128", "head 64"])
def test_every_variant_compiles_and_no_attention_spills(shape):
    record = record_of("build", "--model", SHAPES / shape, "--target", ",".join(TARGETS))
    assert [built["target"] for built in record["targets"]] == list(TARGETS)
    for built in record["targets"]:
        assert {variant["kernel"] for variant in built["variants"]} == KERNELS
        attention = [
            variant for variant in built["variants"] if variant["kernel"] == "attention_kernel"
        ]
        assert len(attention) == 3
        for variant in attention:
            assert (
                variant["spill_bytes"] == 0
                and variant["registers"] > 0
                and variant["matrix_instruction"]
            )


def test_other_families_and_types_compile(tiny):
    for name, dtype in (("gpt2", "float16"), ("qwen3", "float32")):
        flags = ["--model", tiny(name), "--dtype", dtype, "--block-size", 24]
        assert record_of("build", *flags, "--target", "sm_80")["failed"] == 0


@pytest.mark.parametrize(
    ("name", "changes", "kernels"),
    [
        (
            "qwen3_5",
            {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            {"causal_conv_kernel", "gated_delta_rule_kernel"},
        ),
        (
            "deepseek_v3",
            {
                "num_attention_heads": 128,
                "num_key_value_heads": 128,
                "kv_lora_rank": 512,
                "qk_rope_head_dim": 64,
                "head_dim": 64,
            },
            set(),
        ),
    ],
)
def test_each_kind_of_layer_compiles_at_its_published_size(tiny, tmp_path, name, changes, kernels):
    """`build` runs on meta tensors, so this also shows that no step reads one on the host."""
    flags = ["--model", edited_copy(tiny(name), tmp_path, **changes), "--dtype", "bfloat16"]
    flags += ["--kv-cache-dtype", "int8" if name == "qwen3_5" else "auto"]
    [built] = record_of("build", *flags, "--target", "sm_90")["targets"]
    assert {variant["kernel"] for variant in built["variants"]} >= kernels | {"rope_cache_kernel"}
    assert not any(variant["spill_bytes"] for variant in built["variants"])


def test_a_kernel_past_the_cards_limits_fails(tiny, tmp_path):
    wide = edited_copy(tiny(), tmp_path, head_dim=4096)
    run = spawn("build", "--model", wide, "--dtype", "float16", "--target", "gfx942", status=1)
    assert "FAILED" in run.stdout and "bytes of shared memory" in run.stdout
    assert "must be one of" in spawn("build", "--target", "sm_1", status=2).stderr


@pytest.mark.parametrize(("weights", "cache"), [("int4", "fp8"), ("fp8", "int8")])
def test_quantised_kernels_compile(weights, cache):
    flags = ["--model", SHAPES / "llama-1b", "--quantization", weights, "--kv-cache-dtype", cache]
    targets = list(TARGETS)[weights == "fp8" :: 2]  # Each kernel is built for each between the two.
    for built in record_of("build", *flags, "--target", ",".join(targets))["targets"]:
        matmuls = [variant for variant in built["variants"] if variant["kernel"] == "matmul_kernel"]
        assert matmuls and all(variant["matrix_instruction"] for variant in matmuls)


def test_experts_and_windows_compile_for_every_target(tiny):
    flags = ["--model", tiny("mixtral"), "--dtype", "bfloat16", "--target", ",".join(TARGETS)]
    for built in record_of("build", *flags)["targets"]:
        grouped = [
            variant for variant in built["variants"] if variant["constants"].get("EXPERTS") == 4
        ]
        assert grouped and all(
            variant["matrix_instruction"] and not variant["spill_bytes"] for variant in grouped
        )
