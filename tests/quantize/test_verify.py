"""`verify` on sound models, and on faults that are planted in them."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minivllm import EngineConfig
from minivllm.loader.loader import Loader
from minivllm.runtime.model_runner import ModelRunner
from minivllm_bench.diagnostics.verify.comparison import verify
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from minivllm_bench.diagnostics.verify.verdict import failures
from support.commands import minivllm, small
from support.gguf_models import FIXTURES, original
from support.models import TINY, edited_copy, expected_logprobs, save_random


def verified(folder, engine=None, **options):
    config = EngineConfig(
        model=str(folder),
        **{"device": "cpu", "threads": 1, "max_num_batched_tokens": 50} | (engine or {}),
    )
    return verify(config, VerifyOptions(**{"max_tokens": 120} | options))


def fault_of(record):
    assert record["outcome"] == "failed"
    return tuple(record["first_fault"][key] for key in ("layer", "operation", "kind"))


def corrupted(source, folder, key, value):
    weights = load_file(source / "model.safetensors")
    weights[key].view(-1)[7] = value
    save_file(weights, edited_copy(source, folder) / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", [name for name in TINY if "-" not in name])
def test_a_sound_model_passes(tiny, name):
    record = verified(tiny(name), determinism=True)
    assert record["failures"] == [] and record["top1_agreement"] == 1
    results = [(check["identical"], check["not_tried"]) for check in record["determinism"]]
    assert results == [(True, None)] * 3


@pytest.mark.parametrize(
    "engine",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int4"},
        {"kv_cache_dtype": "fp8"},
        {"backend": "reference", "quantization": "int8"},
    ],
    ids=str,
)
def test_limits_suit_the_precision(tiny, engine):
    assert verified(tiny(), engine)["failures"] == []
    assert "mean KL" in verified(tiny(), engine, max_kl=1e-9)["failures"][0]


@pytest.mark.parametrize(("backend", "max_error"), [("cpu", 0.001), ("reference", 0.04)])
def test_narrow_weights_loosen_the_limit_only_if_sums_are_narrow(tiny, backend, max_error):
    engine = {"backend": backend, "dtype": "bfloat16", "kv_cache_dtype": "float32"}
    assert verified(tiny(), engine, max_tokens=10)["limits"]["max_error"] == max_error


def test_each_limit_that_is_exceeded_is_named():
    figures = {"kl": 0.2, "perplexity_change": 0.05, "top1_agreement": 0.8}
    met = {"max_kl": 0.2, "max_perplexity_change": 0.05, "min_top1": 0.8}
    assert not list(failures(None, figures, met, []))
    exceeded = {"max_kl": 0.1, "max_perplexity_change": 0, "min_top1": 0.9}
    assert list(failures(None, figures, exceeded, [])) == [
        "The mean KL is 0.2, above the limit of 0.1.",
        "The change in perplexity is 0.05, above the limit of 0.",
        "Top-1 agreement is 0.8, below the limit of 0.9.",
    ]


def test_perplexity_is_that_of_transformers(tiny, tmp_path):
    tokens = list(range(30, 90))
    (tmp_path / "ids.jsonl").write_text(json.dumps({"prompt_token_ids": tokens}))
    record = verified(tiny(), text=str(tmp_path / "ids.jsonl"))
    surprise = -expected_logprobs(tiny(), tokens)[torch.arange(59), tokens[1:]].mean()
    assert record["perplexity"] == pytest.approx(math.exp(surprise), rel=1e-4)


@pytest.mark.parametrize("engine", [{}, {"quantization": "int8"}], ids=str)
def test_a_planted_rope_fault_is_named(tiny, monkeypatch, engine):
    sound = Loader.layer

    def one_position_late(self, index, rope):
        return sound(self, index, rope.roll(1, 0) if index == 1 else rope)

    monkeypatch.setattr(Loader, "layer", one_position_late)
    assert fault_of(verified(tiny(), engine)) == (1, "rope", "diverges")


@pytest.mark.parametrize(
    ("key", "layer", "operation"),
    [
        ("model.layers.1.mlp.down_proj.weight", 1, "mlp_out"),
        ("model.layers.0.self_attn.v_proj.weight", 0, "qkv"),
        ("model.layers.1.post_attention_layernorm.weight", 1, "mlp_norm"),
        ("lm_head.weight", None, "logits"),
    ],
)
def test_one_corrupted_weight_is_named(tiny, tmp_path, key, layer, operation):
    record = verified(corrupted(tiny(), tmp_path, key, 3.0), reference=str(tiny()))
    assert fault_of(record) == (layer, operation, "diverges")


def test_an_overflow_is_traced_to_where_it_starts(tiny, tmp_path):
    folder = corrupted(tiny(), tmp_path, "model.layers.1.self_attn.k_proj.weight", 1e6)
    record = verified(folder, {"kv_cache_dtype": "float16"})
    assert fault_of(record) == (1, "attention", "is not finite") and record["kl"] is None


def test_bits_that_depend_on_the_batch_fail(tiny, monkeypatch):
    sound = ModelRunner.execute

    def unsteady(self, plan):
        result = sound(self, plan)
        for [entry] in result.logprobs.values() if len(plan.spans) > 1 else ():
            entry |= {
                token: replace(one, logprob=one.logprob + 1e-6) for token, one in entry.items()
            }
        return result

    monkeypatch.setattr(ModelRunner, "execute", unsteady)
    [failure] = verified(tiny(), determinism=True)["failures"]
    assert failure == "A request's log-probabilities change when it is batched."


def test_its_requests_stay_out_of_the_length_history(tiny, tmp_path):
    history = tmp_path / "lengths.json"
    assert verified(tiny(), {"length_history": str(history)}, determinism=True)["failures"] == []
    assert not history.exists()


def test_the_command_gates_and_plots(tiny, tmp_path):
    folder = corrupted(tiny(), tmp_path / "m", "model.layers.1.mlp.up_proj.weight", math.nan)
    run = minivllm("verify", *small(folder), "--output-json", tmp_path / "r.json", status=1)
    assert "mlp_in of layer 1 is not finite" in run.stdout
    minivllm("report", tmp_path / "r.json", "-o", tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text().count("<img") == 2


def test_zero_points_that_are_off_by_one_stand_out_among_4_bit_layers(tiny, tmp_path, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(tiny("llama-64"), num_hidden_layers=8)
    save_random(transformers.AutoModelForCausalLM, config, edited_copy(tiny("llama-64"), tmp_path))
    assert verified(tmp_path, {"quantization": "int4"})["first_fault"] is None
    sound = Loader.layer

    def shifted(self, index, rope):
        layer = sound(self, index, rope)
        layer.attention_out.packing.zeros.add_(index == 5)
        return layer

    monkeypatch.setattr(Loader, "layer", shifted)
    record = verified(tmp_path, {"quantization": "int4", "backend": "reference"})
    assert fault_of(record) == (5, "attention_out", "diverges")
    assert record["first_fault"]["error"] < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "reference", "max_kl"),
    [
        ("wide-Q4_K_M.gguf", "wide", 0.8),
        ("wide", "wide-Q4_K_M.gguf", 0.8),
        ("wide-Q4_K_M.gguf", "wide-Q3_K_M.gguf", 0.8),
        ("wide-Q4_K_M.gguf", None, 1e-5),
        ("mistral.gguf", "mistral", 1e-5),
    ],
)
def test_either_side_may_be_a_gguf_file(tmp_path, model, reference, max_kl):
    def path(name):
        if name.endswith(".gguf"):
            return FIXTURES / name
        original(name).save_pretrained(tmp_path / name)
        return tmp_path / name

    text = tmp_path / "ids.jsonl"
    text.write_text(json.dumps({"prompt_token_ids": list(range(30, 60))}))
    options = {"text": str(text), "reference": reference and str(path(reference))}
    record = verified(path(model), {"kv_cache_dtype": "float32"}, **options)
    assert record["failures"] == [] and record["limits"]["max_kl"] == max_kl
    assert (record["kl"] > 1e-4) == (max_kl > 1e-4)
    for key, name in ("file_bytes", model), ("reference_file_bytes", reference or model):
        assert "." not in name or record[key] == path(name).stat().st_size


def test_the_coarser_side_sets_the_limits():
    reference = str(FIXTURES / "qwen3moe-Q4_0.gguf")
    engine = {"quantization": "int8"}
    record = verified(FIXTURES / "qwen3moe.gguf", engine, reference=reference, max_tokens=10)
    assert record["failures"] == [] and record["limits"]["max_kl"] == 0.8
