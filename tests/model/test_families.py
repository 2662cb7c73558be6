"""Log-probabilities of the whole vocabulary against transformers, through chunks and decoding."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import (
    EVERYTHING,
    TINY,
    assert_logprobs_match,
    edited_copy,
    full_logprobs,
    load,
    random_prompt,
)


def check(folder, backend="cpu", tolerance=1e-4, **options):
    llm = load(folder, backend, block_size=24, max_num_batched_tokens=32, **options)
    assert_logprobs_match(llm, folder, tolerance)
    return llm


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", TINY)
def test_logits_match_transformers(tiny, name, backend):
    check(tiny(name), backend)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2"])
def test_logits_match_through_triton(tiny, name):
    check(tiny(name), "triton", max_num_seqs=4)


def test_float16_through_triton(tiny):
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
    decoder = load(tiny("llama-tied-biased"))._engine.executor.decoder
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
        ({"model_type": "mamba"}, "'mamba' is not supported.*llama, qwen2, qwen3, gpt2"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "RoPE's factor must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"num_key_value_heads": 2}, "divide evenly"),
        ({"intermediate_size": 64}, r"has shape \(100, 72\); config.json implies \(64, 72\)"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "does not generate text"),
        (
            {"use_sliding_window": True, "max_window_layers": 1, "layer_types": ...},
            "Sliding-window",
        ),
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
