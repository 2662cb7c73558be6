"""`verify` and quantisation on each kind of layer."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from minivllm import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import StoredWeights
from minivllm.quantize import awq
from minivllm.quantize.calibration import Activations, collect_hessians
from minivllm.quantize.gptq import gptq
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.pipeline import quantize
from minivllm_bench.diagnostics.verify.comparison import verify
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from minivllm_kernels.reference import ReferenceBackend
from support.models import (
    BOS,
    EOS,
    TINY,
    VOCAB,
    assert_logprobs_match,
    byte_tokenizer,
    edited_copy,
    expected_logprobs,
    load,
    random_prompt,
    save_random,
)

pytestmark = pytest.mark.slow

# Widths that divide into groups, for the families that have each key.
EVEN = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "ffn_dim": 96,
    "word_embed_proj_dim": 32,
    "num_attention_heads": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "block_multiple_of": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_HEADS = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
TOWERS = {
    "qwen3_5": ("qwen3_5", _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "gemma4": ("gemma4", _TOWER | _HEADS | {"num_key_value_heads": 2}),
    "ministral3": ("mistral3", _TOWER | _HEADS | {"model_type": "pixtral"}),
}


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    """A tiny model of even widths. A name that ends in + has a vision tower too."""

    @cache
    def save(name):
        family, shape = deepcopy(TINY[name.rstrip("+")])
        shape |= {key: EVEN[key] for key in EVEN if shape.get(key)}
        shape |= {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS}
        shape["num_key_value_heads"] = 4 if family == "deepseek_v3" else 2
        if shape.get("hidden_size_per_layer_input"):
            shape["hidden_size_per_layer_input"] = 32
        config = transformers.AutoConfig.for_model(family, **shape)
        auto_class = transformers.AutoModelForCausalLM
        if name.endswith("+"):
            outer, vision = deepcopy(TOWERS[name.rstrip("+")])
            config = transformers.AutoConfig.for_model(
                outer, text_config=config, vision_config=vision
            )
            auto_class = transformers.AutoModelForImageTextToText
        folder = tmp_path_factory.mktemp("even")
        save_random(auto_class, config, folder)
        byte_tokenizer().save_pretrained(folder)
        return folder

    return save


def verified(folder, reference=None, **engine):
    engine = {"device": "cpu", "threads": 1, "max_num_batched_tokens": 13} | engine
    options = VerifyOptions(reference=reference and str(reference), max_tokens=36)
    return verify(EngineConfig(model=str(folder), num_kv_blocks=256, **engine), options)


def quantize_to(source, folder, **options):
    config = EngineConfig(model=str(source), device="cpu", threads=1, num_kv_blocks=256)
    return quantize(config, QuantizeOptions(calibration_tokens=64, **options), folder)


def reference_loader(folder):
    checkpoint, ops = Checkpoint(str(folder)), ReferenceBackend(torch.device("cpu"), 1)
    return Loader(checkpoint.spec, StoredWeights(checkpoint), ops, torch.float32)


@pytest.mark.parametrize("name", ["phi4-mini", "deepseek-no-query-rank"])
def test_a_sound_variant_passes(tiny, name):
    assert verified(tiny(name))["failures"] == []


@pytest.mark.parametrize(
    ("name", "key", "operation"),
    [
        ("qwen3_5", "2.linear_attn.conv1d.weight", "convolution"),
        ("qwen3_5", "2.linear_attn.A_log", "gated_delta_rule"),
        ("qwen3_5", "2.linear_attn.norm.weight", "gated_norm"),
        ("qwen3_5_moe", "1.mlp.shared_expert_gate.weight", "shared_expert_gate"),
        ("lfm2", "2.conv.conv.weight", "convolution"),
        ("deepseek_v3", "1.self_attn.kv_b_proj.weight", "latent_attention"),
        ("deepseek_v3", "1.mlp.shared_experts.up_proj.weight", "shared_expert_in"),
        ("gpt_oss", "1.self_attn.sinks", "attention"),
        ("gemma4", "3.per_layer_input_gate.weight", "per_layer_in"),
        ("gemma4-moe", "3.router.per_expert_scale", "experts"),
        ("opt-350m", "1.final_layer_norm.weight", "mlp_norm"),
    ],
)
def test_a_planted_fault_is_named_first(tiny, tmp_path, name, key, operation):
    weights = load_file(tiny(name) / "model.safetensors")
    [stored] = (one for one in weights if one.endswith("layers." + key))
    weights[stored] += 0.5
    save_file(weights, edited_copy(tiny(name), tmp_path) / "model.safetensors")
    fault = verified(tmp_path, tiny(name))["first_fault"]
    assert (fault["layer"], fault["operation"], fault["since"]) == (int(key[0]), operation, None)


def test_a_family_that_transformers_lacks_is_named(tiny, monkeypatch):
    folder = tiny()
    monkeypatch.setattr(type(transformers.CONFIG_MAPPING), "__contains__", lambda *_: False)
    with pytest.raises(InputError, match="has no llama to compare with"):
        verified(folder)


@pytest.mark.parametrize(
    ("name", "weights", "kv"),
    [("qwen3_5_moe", "fp8", "int8"), ("deepseek_v3", "int8", "fp8"), ("opt-350m", "int4", "int8")],
)
def test_quantising_at_load(even, name, weights, kv):
    assert verified(even(name), quantization=weights, kv_cache_dtype=kv)["first_fault"] is None


def test_mxfp4_is_compared_with_its_own_weights(even, tmp_path):
    source, packed = even("gpt_oss"), tmp_path / "packed"
    dense, quantised = (load_file(source / "model.safetensors") for _ in range(2))
    for key in [key for key in dense if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = quantised.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        quantised |= {key + "_blocks": blocks, key + "_scales": scales}
        dense[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    edited_copy(source, packed, quantization_config={"quant_method": "mxfp4"})
    save_file(quantised, packed / "model.safetensors")
    save_file(dense, edited_copy(source, tmp_path / "plain") / "model.safetensors")
    assert verified(packed, arithmetic="float32", kv_cache_dtype="float32")["kl"] < 1e-6
    assert verified(tmp_path / "plain", packed, kv_cache_dtype="float32")["kl"] < 1e-6


@pytest.mark.parametrize(
    ("name", "block"), [("qwen3_5+", 32), ("ministral3+", None), ("deepseek_v3", 32)]
)
def test_published_fp8_layouts(even, tmp_path, name, block):
    """DeepSeek's 40 rows of latent end in a ragged block, and Ministral has one scale."""
    dense, quantised = (load_file(even(name) / "model.safetensors") for _ in range(2))
    for key, weight in dense.items():
        if (
            key.removesuffix(".weight").endswith(("_proj", "_mqa", "_qkv", "_z"))
            and "vis" not in key
        ):
            rows, columns = weight.shape
            scales = expanded = torch.tensor(0.002)
            if block:
                scales = 0.002 + 0.002 * torch.rand(-(-rows // block), -(-columns // block))
                expanded = scales.kron(torch.ones(block, block))[:rows, :columns]
            else:
                quantised[key.replace("weight", "activation_scale")] = torch.tensor(1.0)
            quantised[key] = (weight / expanded).clamp(-448, 448).to(torch.float8_e4m3fn)
            quantised[key + "_scale_inv"] = scales
            dense[key] = quantised[key].float() * expanded
    settings = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    packed = edited_copy(even(name), tmp_path / "fp8", quantization_config=settings)
    save_file(quantised, packed / "model.safetensors")
    save_file(dense, edited_copy(even(name), tmp_path / "plain") / "model.safetensors")
    for reference in (tmp_path / "plain", None):
        assert verified(packed, reference, kv_cache_dtype="float32")["kl"] < 1e-6


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5", "opt-350m"])
def test_calibration_runs_the_model_that_transformers_does(tiny, name):
    decoder = reference_loader(tiny(name)).load(64, lambda *_: None)
    tokens = random_prompt(40)["prompt_token_ids"]
    state = Activations.embed(decoder, tokens, torch.float32)
    other = Activations.embed(decoder, tokens[::-1], torch.float32)
    for layer in decoder.layers:  # The sequences take turns, and so may share no KV.
        state, other = state.after(layer), other.after(layer)
    logprobs = decoder.logits(state.hidden).log_softmax(-1)
    torch.testing.assert_close(logprobs, expected_logprobs(tiny(name), tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("gpt_oss", "int8"),
        ("qwen3_5+", "int8"),
        ("deepseek_v3", "gptq"),
        ("gemma4+", "mixed"),
        ("ministral3+", "awq"),
    ],
)
def test_a_written_checkpoint_is_close_to_its_original(even, tmp_path, name, method):
    budget = {"bits_per_weight": 9} if method == "mixed" else {}
    record = quantize_to(even(name), tmp_path, method=method, **budget)
    assert record["output_bytes"] < 0.7 * record["source_bytes"]
    assert not budget or record["bits_per_weight"] <= 9
    assert verified(tmp_path, even(name))["failures"] == []
    assert verified(tmp_path, kv_cache_dtype="float32")["kl"] < 1e-6  # Against its own weights.


def test_an_expert_that_no_token_chose_is_rounded_to_nearest():
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    matrix = gptq(weight, torch.zeros(64, 64), Scheme("gptq", "int4", 32))
    errors = (matrix.dequantize() - weight).abs() / matrix.scales.abs().repeat_interleave(32, 1)
    assert errors.max() <= 1 and errors.mean() < 0.3  # The largest of one sign may be clipped.


@pytest.mark.parametrize(
    ("name", "obstacle"),
    [
        ("olmo3", "no norm before"),
        ("opt-350m", "norms after"),
        ("gemma4", "norm of the values"),
        ("gpt_oss", "experts"),
        ("lfm2", "recurrent layers"),
        ("deepseek_v3", "latent attention"),
    ],
)
def test_awq_is_refused_where_it_would_change_the_model(tiny, tmp_path, name, obstacle):
    with pytest.raises(InputError, match=f"awq cannot rescale .*{obstacle}"):
        quantize_to(tiny(name), tmp_path, method="awq")


@pytest.mark.parametrize("name", ["granite", "glm4"])
def test_awq_leaves_the_other_families_alone(tiny, name):
    loader, llm = reference_loader(tiny(name)), load(tiny(name), "reference")
    layers = llm._engine.executor.runner.decoder.layers
    sequences = [random_prompt(60)["prompt_token_ids"]]
    for index, (layer, hessians) in enumerate(collect_hessians(loader, sequences)):
        for hessian in hessians.values():
            hessian.diagonal()[::5] *= 1000
        awq.apply_channel_scales(loader.spec, layer, hessians, hessians, 4)
        assert not layer.mlp_out.weight.allclose(layers[index].mlp_out.weight, rtol=0.1)
        layers[index] = layer
    assert_logprobs_match(llm, tiny(name))
