"""Log-probabilities of the whole vocabulary against transformers, through chunks and decoding."""

import json
import os
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from minivllm import EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm.runtime.resolve import max_model_len
from support.models import (
    EVERYTHING,
    TINY,
    VOCAB,
    assert_logprobs_match,
    edited_copy,
    expected_logprobs,
    full_logprobs,
    load,
    random_prompt,
    save_random,
)


def check(folder, backend="cpu", tolerance=1e-4, **options):
    llm = load(folder, backend, block_size=24, max_num_batched_tokens=32, **options)
    assert_logprobs_match(llm, folder, tolerance)
    return llm


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", TINY)
def test_logits_match_transformers(tiny, name, backend):
    check(tiny(name), backend)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3", "opt", "gemma3", "mixtral"])
def test_logits_match_through_triton(tiny, few_splits, name):
    check(tiny(name), "triton", max_num_seqs=4)


@pytest.mark.slow
def test_float16_through_triton(tiny, few_splits):
    check(tiny(), "triton", tolerance=0.05, dtype="float16", max_num_seqs=4)


@pytest.mark.parametrize("name", ["llama", "llama-linear", "llama-llama3", "llama-yarn"])
def test_the_older_spelling_of_rope(tiny, tmp_path, name):
    scaling = json.loads((tiny(name) / "config.json").read_text())["rope_parameters"]
    del scaling["rope_theta"]
    scaling["type"] = scaling.pop("rope_type")
    scaling = None if name == "llama" else scaling
    check(
        edited_copy(
            tiny(name), tmp_path, rope_parameters=..., rope_theta=77.0, rope_scaling=scaling
        )
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sharded_16_bit_weights_keep_their_width(tiny, tmp_path, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(), dtype=dtype)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    llm = check(tmp_path, kv_cache_dtype="float32")
    assert f"torch.{llm.config.dtype}" == str(dtype)


def test_tied_embeddings_need_no_head_in_the_file(tiny):
    assert "lm_head.weight" not in load_file(tiny("llama-tied-biased") / "model.safetensors")
    decoder = load(tiny("llama-tied-biased"))._engine.executor.runner.decoder
    assert decoder.head is decoder.embedding


def test_a_stored_head_that_differs_is_used_despite_the_config(tiny, tmp_path):
    check(edited_copy(tiny(), tmp_path, tie_word_embeddings=True))


@pytest.mark.parametrize("missing", ["lm_head.weight", "model.layers.1.self_attn.k_proj.bias"])
def test_a_missing_weight_is_an_error(tiny, tmp_path, missing):
    weights = load_file(tiny("qwen2") / "model.safetensors")
    del weights[missing]
    save_file(weights, edited_copy(tiny("qwen2"), tmp_path) / "model.safetensors")
    with pytest.raises(ValueError, match=f"lacks the weight {missing.removeprefix('model.')}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "mamba"},
            "'mamba' is not supported.*llama, qwen2, qwen3, gpt2.*docs/extending.md",
        ),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor must be"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "RoPE's factor must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"num_key_value_heads": 2}, "divide evenly"),
        ({"intermediate_size": 64}, r"has shape \(100, 72\); config.json implies \(64, 72\)"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "does not generate text"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"model_type": "opt", "enable_bias": False}, "enable_bias"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_what_we_cannot_run_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(edited_copy(tiny("qwen2"), tmp_path, **changes))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
def test_dummy_weights_need_only_a_config(tiny, tmp_path, name):
    (tmp_path / "config.json").write_bytes((tiny(name) / "config.json").read_bytes())
    llm = load(tmp_path, load_format="dummy")
    [output] = llm.generate(random_prompt(20), EVERYTHING)
    assert full_logprobs(output).isfinite().all() and full_logprobs(output).std() > 0.01
    with pytest.raises(ValueError, match="no tokenizer"):
        llm.generate("text")
    with pytest.raises(ValueError, match="--load-format dummy"):
        load(tmp_path)


def test_longrope_takes_its_long_factors_when_the_limit_is_raised(tiny):
    assert load(tiny("phi3-longrope")).config.max_model_len == 64
    [output] = load(tiny("phi3-longrope"), max_model_len=200).generate(
        random_prompt(90), EVERYTHING
    )
    expected = expected_logprobs(
        tiny("phi3-longrope"), output.prompt_token_ids + output.outputs[0].token_ids
    )
    torch.testing.assert_close(full_logprobs(output), expected[:-1], atol=1e-4, rtol=0)


def test_gemma_3_as_it_was_published(tiny, tmp_path):
    older = {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
    older |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "tie_word_embeddings": ...}
    check(
        edited_copy(
            tiny("gemma3"), tmp_path / "text", rope_parameters=..., layer_types=..., **older
        )
    )
    tower = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    text = deepcopy(TINY["gemma3"][1]) | {"vocab_size": VOCAB}
    config = transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)
    save_random(transformers.AutoModelForImageTextToText, config, tmp_path / "with tower")
    check(tmp_path / "with tower")


@pytest.mark.parametrize("zipped", [True, False])
def test_opt_loads_from_pickles_that_run_no_code(tiny, tmp_path, zipped):
    folder = edited_copy(tiny("opt"), tmp_path)
    weights = {
        k.removeprefix("model."): v for k, v in load_file(folder / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_logprobs_match(load(folder), tiny("opt"))

    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "it ran"),)

    torch.save(weights | {"extra": Program()}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="would run code"):
        load(folder)
    assert not (tmp_path / "it ran").exists()


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi_3s_first_names_for_longrope(tiny, tmp_path, name):
    folder = tiny("phi3-longrope")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edited_copy(folder, tmp_path, rope_parameters=rope | {"rope_type": name, "factor": 8.0})
    assert Checkpoint(str(tmp_path)).spec.rope.kind == "longrope"


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
_LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("family", "positions", "rope", "default", "most"),
    [  # The defaults are those that vLLM derives.
        ("gemma3", None, _LINEAR, 131072, 1048576),  # Gemma 3 4B leaves its limit out.
        ("gemma3_text", 131072, _LINEAR, 131072, 1048576),
        ("gemma3_text", 32768, None, 32768, 32768),
        ("llama", 4096, _LINEAR, 32768, 32768),
        ("llama", 65536, _LLAMA3, 65536, 65536),
        ("qwen3", 40960, _YARN, 131072, 131072),
        ("qwen2", 131072, _YARN, 131072, 131072),
        ("phi3", 131072, _LONGROPE, 4096, 131072),
    ],
)
def test_max_model_len_for_each_kind_of_rope(tmp_path, family, positions, rope, default, most):
    config = TINY["llama"][1] | {"vocab_size": VOCAB, "head_dim": 8, "rope_scaling": rope}
    del config["max_position_embeddings"]
    if positions:
        config["max_position_embeddings"] = positions
    if family == "phi3":
        config["original_max_position_embeddings"] = 4096
    if family == "gemma3":
        config = {"text_config": config}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": family}))
    checkpoint = Checkpoint(str(tmp_path))
    assert max_model_len(EngineConfig(), checkpoint) == default
    assert max_model_len(EngineConfig(max_model_len=most), checkpoint) == most
    with pytest.raises(ValueError, match="positions"):
        max_model_len(EngineConfig(max_model_len=most + 1), checkpoint)


def test_the_window_option_never_widens_a_layers_own(tiny):
    folder = str(tiny("gemma3-uneven"))
    windows = Checkpoint(folder).spec.windows
    narrowed = Checkpoint.configured(EngineConfig(model=folder, sliding_window=400))
    assert narrowed.spec.windows == {0: 400, 1: windows[1], 2: windows[2]}


def test_files_that_are_not_the_weights_are_named_for_what_they_are(tiny, tmp_path):
    (edited_copy(tiny(), tmp_path) / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        load(tmp_path)
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        load(tmp_path, load_format="safetensors")


def test_the_benchmarks_shapes_have_their_stated_sizes():
    shapes = (Path(__file__).parents[2] / "benchmarks" / "shapes").iterdir()
    billions = {path.name: Checkpoint(str(path)).spec.parameters / 1e9 for path in shapes}
    # moe-small: 12 layers of 32 x 3 x 512 x 384 and 512 x 1,280, and two tables of 32,000 x 512.
    # gemma3-small: 18 layers of 3 x 640 x 2,048 and 640 x 2,560, and one table of 32,768 x 640.
    expected = {"llama-1b": 1.236, "llama-8b": 8.030, "moe-small": 0.267, "gemma3-small": 0.121}
    expected["qwen3.5-0.8b"] = 0.752  # transformers counts as many in test_published_configs.py.
    assert billions == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, backend):
    shape = TINY["gpt_oss"][1] | {"hidden_size": 64, "intermediate_size": 96, "vocab_size": VOCAB}
    plain, packed = tmp_path / "plain", tmp_path / "packed"
    save_random(transformers.AutoModelForCausalLM, transformers.GptOssConfig(**shape), plain)
    edited_copy(plain, packed, quantization_config={"quant_method": "mxfp4"})
    dense, quantised = (load_file(folder / "model.safetensors") for folder in (plain, packed))
    for key in [key for key in dense if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = quantised.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 126, blocks.shape[:-1], dtype=torch.uint8)
        quantised |= {key + "_blocks": blocks, key + "_scales": scales}
        dense[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(dense, plain / "model.safetensors", {"format": "pt"})
    save_file(quantised, packed / "model.safetensors")
    llm = load(packed, backend, arithmetic="float32")
    assert_logprobs_match(llm, plain, tolerance=5e-4)  # The larger weights reach SwiGLU's clamps.
    [layer, _] = llm._engine.executor.runner.decoder.layers
    assert layer.mlp_in.nbytes <= 1.1 * (17 / 32) * 5 * 2 * 96 * 64


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_experts_may_be_stored_in_one_tensor(tiny, tmp_path, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    check(tmp_path)
