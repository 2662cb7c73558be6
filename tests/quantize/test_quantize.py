"""Rounding at load, and the checkpoints that `quantize` writes."""

import json
import resource
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import EngineConfig, SamplingParams
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import StoredWeights
from minivllm.quantize import awq, writer
from minivllm.quantize.calibration import collect_hessians
from minivllm.quantize.gptq import gptq
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.pipeline import quantize
from minivllm.text.corpus import read_corpus
from minivllm.text.tokenizer import Tokenizer
from minivllm_bench.diagnostics.verify.comparison import verify
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from minivllm_kernels.quantised import round_to_nearest
from minivllm_kernels.reference import ReferenceBackend
from support.commands import COMMAND, minivllm, record_of
from support.models import SMOL, assert_logprobs_match, edited_copy, load, random_prompt


def quantize_to(source, folder, **options):
    folder.mkdir()
    config = EngineConfig(model=str(source), device="cpu", threads=1)
    return quantize(config, QuantizeOptions(calibration_tokens=1024, **options), folder)


def verify_against(source, folder, **options):
    config = EngineConfig(model=str(folder), device="cpu", threads=1, **options)
    return verify(config, VerifyOptions(reference=str(source), max_tokens=200))


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8", "kv_cache_dtype": "int8"},
        {"quantization": "int4"},
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    ],
    ids=lambda options: options["quantization"],
)
def test_quantised_output_is_bit_identical_across_settings(tiny, options):
    params = SamplingParams(seed=3, max_tokens=20, ignore_eos=True, logprobs=5, n=2)
    prompts = [random_prompt(length, length) for length in (9, 70, 45)]
    [alone] = load(tiny(), threads=1, **options).generate(prompts[-1], params)
    crowded = load(
        tiny(),
        threads=3,
        block_size=5,
        num_kv_blocks=30,
        max_num_batched_tokens=13,
        swap_space="1MiB",
        **options,
    )
    assert crowded.generate(prompts, params)[-1].outputs == alone.outputs
    assert crowded._engine.core.scheduler.stats.preemptions > 0


@pytest.mark.network
def test_int8_on_the_default_model():
    record = verify(
        EngineConfig(model=SMOL, quantization="int8", device="cpu"), VerifyOptions(max_tokens=512)
    )
    assert record["outcome"] == "passed" and abs(record["perplexity_change"]) < 0.01
    assert record["kl"] < 0.005  # It is 0.0075 without the rotation.
    assert record["weight_bytes"] < 0.55 * 2 * Checkpoint(SMOL).spec.parameters


@pytest.mark.network
def test_sharp_attention_on_a_short_text_is_no_fault():
    config = EngineConfig(model=SMOL, quantization="int8", device="cpu")
    assert verify(config, VerifyOptions(max_tokens=32))["failures"] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "awq"}, "not quantised with awq"),
        ({"group_size": 32}, "needs --quantization"),
        ({"quantization": "int4", "group_size": 20}, "multiple of 16"),
        ({"arithmetic": "int8"}, "needs int8 or int4 weights"),
        ({"dtype": "int8"}, "dtype must be"),
    ],
)
def test_options_that_do_not_go_together(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny(), **options)


def test_both_methods_beat_rounding_on_inputs_of_uneven_size():
    torch.manual_seed(0)
    mixing = torch.randn(64, 64).mul_(0.2).add_(torch.eye(64)) * torch.randn(64).exp()
    fitted, fresh, weight = (
        torch.randn(2000, 64) @ mixing,
        torch.randn(2000, 64) @ mixing,
        torch.randn(48, 64),
    )
    hessian = fitted.T @ fitted
    scales = awq.search_channel_scales(weight, hessian, hessian.diag(), 32)
    rounded = [
        round_to_nearest(weight, "int4", 32).dequantize(),
        gptq(weight, hessian, Scheme("gptq", "int4", 32)).dequantize(),
        awq.clip_and_round(weight * scales, hessian / scales / scales[:, None], 32).dequantize()
        / scales,
    ]
    nearest, *others = ((fresh @ (matrix - weight).T).square().mean() for matrix in rounded)
    assert all(error < 0.6 * nearest for error in others)


@pytest.mark.parametrize("name", ["llama-64", "gpt2-64"])
def test_awq_rescaling_leaves_a_layers_function_alone(tiny, name):
    checkpoint, ops = Checkpoint(str(tiny(name))), ReferenceBackend(torch.device("cpu"), 1)
    loader = Loader(checkpoint.spec, StoredWeights(checkpoint), ops, torch.float32)
    llm, sequences = load(tiny(name), "reference"), [random_prompt(60)["prompt_token_ids"]]
    layers = llm._engine.executor.runner.decoder.layers
    for index, (layer, hessians) in enumerate(collect_hessians(loader, sequences)):
        for hessian in hessians.values():  # As if a few inputs were far more active.
            hessian.diagonal()[::5] *= 1000
        awq.apply_channel_scales(checkpoint.spec, layer, hessians, hessians, 32)
        assert not layer.attention_out.weight.allclose(layers[index].attention_out.weight, rtol=0.1)
        layers[index] = layer
    assert_logprobs_match(llm, tiny(name))


@pytest.mark.parametrize("name", ["llama-64", "gpt2-64"])
@pytest.mark.parametrize("method", ["int8", "awq", "gptq"])
def test_what_is_written_is_what_was_measured(tiny, tmp_path, monkeypatch, name, method):
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 60_000)
    skipped = "layers.0.self_attn.k_proj" if name == "llama-64" else "h.0.attn.c_attn"
    record = quantize_to(tiny(name), tmp_path / "out", method=method, skip_layers=skipped)
    assert [layer["state"] for layer in record["layers"]] == ["partly skipped", "quantised"]
    assert bool(record["warnings"]) == (name == "gpt2-64" or method == "gptq")
    assert record["output_bytes"] < 0.65 * record["source_bytes"]
    shards = list((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 1
    assert {path.stat().st_mode for path in shards} == {
        (tmp_path / "out/config.json").stat().st_mode
    }
    checked = verify_against(tiny(name), tmp_path / "out")
    assert checked["outcome"] == "passed"
    assert record["kl"] / 2 < checked["kl"] < 2 * record["kl"]
    assert load(tmp_path / "out").chat([{"role": "user", "content": "Hi"}])[0].outputs[0].token_ids
    with pytest.raises(ValueError, match="already quantised"):
        load(tmp_path / "out", quantization="fp8")
    if (name, method) == ("llama-64", "int8"):  # transformers loads it, through compressed-tensors.
        assert_logprobs_match(
            load(tmp_path / "out", kv_cache_dtype="float32"), tmp_path / "out", 1e-3
        )


def test_the_worst_layer_is_left_unquantised_to_meet_a_limit(tiny, tmp_path):
    free = quantize_to(tiny("llama-64"), tmp_path / "free", method="gptq")
    costs = [layer["kl"] for layer in free["layers"]]
    worst, limit = costs.index(max(costs)), (min(costs) + free["kl"]) / 2
    bounded = quantize_to(tiny("llama-64"), tmp_path / "bounded", method="gptq", max_kl=limit)
    assert bounded["kl"] <= limit and bounded["layers"][worst]["state"] == "kept wide"
    keys = load_file(tmp_path / "bounded" / "model.safetensors")
    assert f"model.layers.{worst}.mlp.up_proj.weight" in keys
    assert f"model.layers.{1 - worst}.mlp.up_proj.qweight" in keys
    with pytest.raises(ValueError, match="Raise --max-kl"):
        quantize_to(tiny("llama-64"), tmp_path / "none", method="gptq", max_kl=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "awq", "group_size": 128}, "do not divide into groups of 128"),
        ({"skip_layers": "2"}, "matches nothing"),
        ({"skip_layers": "proj"}, "matches nothing"),
        ({"skip_layers": "0-1"}, "leaves nothing"),
        ({"method": "awq", "bits": 8}, "awq has 4 bits"),
        ({"calibration": "/dev/null"}, "is empty"),
    ],
)
def test_bad_requests_are_refused(tiny, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        quantize_to(tiny("llama-64"), tmp_path / "out", **options)


def test_the_command_writes_a_whole_folder_or_none(tiny, tmp_path):
    text, out = tmp_path / "chat.jsonl", tmp_path / "models" / "out"
    text.write_text(json.dumps({"messages": [{"role": "user", "content": "Grüße! " * 50}]}))
    words = ["quantize", tiny("llama-64"), "--method", "awq", "--calibration", text, "-o", out]
    process = subprocess.Popen([*COMMAND, *words], stderr=subprocess.DEVNULL)
    while not list(tmp_path.glob("models/.out*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130 and not list(out.parent.iterdir())

    assert record_of(*words)["calibration_tokens"] > 0
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    assert "is not an empty folder" in minivllm(*words, status=2).stderr


def test_a_failed_write_names_its_cause(tiny, tmp_path):
    words = ["quantize", tiny("llama-64"), "--method", "int8", "-o", tmp_path / "out"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = writer.save_torch_state_dict

    def save_on_a_small_disk(*arguments, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            save(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(writer, "save_torch_state_dict", save_on_a_small_disk):
        run = minivllm(*words, status=2)
    assert f"error: Cannot write {tmp_path / 'out'}: File too large." in run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "base_name"),
    [
        ("vicuna-4bit-16g.safetensors", "vicuna-4bit-16g"),
        ("vicuna.no-act-order.pt", "vicuna.no-act-order"),
        ("gptq_model-4bit-16g.safetensors", None),
        ("gptq_model-4bit-16g.bin", None),
        ("model.safetensors", "renamed-since"),
    ],
)
@pytest.mark.parametrize("in_config", [False, True])
def test_autogptqs_names_for_the_weights(tmp_path, file, base_name, in_config):
    source = Path(__file__).parents[1] / "release" / "1" / "models" / "gptq"
    changes = {} if in_config else {"quantization_config": ...}
    edited_copy(source, tmp_path, **changes)
    settings = {"bits": 4, "group_size": 16, "model_file_base_name": base_name}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").unlink()
    save = save_file if file.endswith(".safetensors") else torch.save
    save(load_file(source / "model.safetensors"), tmp_path / file)
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=2)
    actual, expected = (load(one).generate(random_prompt(5), params) for one in (tmp_path, source))
    assert actual[0].outputs == expected[0].outputs


def test_weights_under_a_name_that_no_config_gives_are_pointed_out(tiny, tmp_path):
    weights = edited_copy(tiny(), tmp_path) / "model.safetensors"
    weights.rename(tmp_path / "7B-4bit.no-act.order.safetensors")
    with pytest.raises(ValueError, match=r"If 7B-4bit\.no-act\.order\.safetensors .* rename it"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_experts_are_quantised_too(tiny, few_splits, tmp_path, backend):
    quantize_to(tiny("mixtral"), tmp_path / "out")
    llm = load(tmp_path / "out", backend, kv_cache_dtype="float32", max_num_seqs=4)
    assert llm._engine.executor.runner.decoder.layers[0].mlp_out.packing.format == "int8"
    config = EngineConfig.load(llm.config)
    record = verify(config, VerifyOptions(max_tokens=2 if backend == "triton" else 50))
    assert record["kl"] < 1e-6  # The reference is the same weights, dequantised.


def test_tensors_that_share_memory_are_all_written(tiny, tmp_path):
    source = edited_copy(tiny("llama-64"), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    (source / "model.safetensors").unlink()
    torch.save(weights, source / "pytorch_model.bin")
    quantize_to(source, tmp_path / "out")
    written = load_file(tmp_path / "out" / "model.safetensors")
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        assert written[key].equal(weights[key])


def test_a_model_that_gives_nan_is_refused(tiny, tmp_path):
    weights = load_file(tiny() / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(weights, edited_copy(tiny(), tmp_path / "nan") / "model.safetensors")
    with pytest.raises(ValueError, match="not finite"):
        quantize_to(tmp_path / "nan", tmp_path / "out")


def test_a_damaged_copy_is_judged_as_strictly_as_a_plain_model(tiny, tmp_path):
    quantize_to(tiny("llama-64"), tmp_path / "sound", method="awq")
    weights = load_file(tmp_path / "sound" / "model.safetensors")
    weights["model.layers.1.post_attention_layernorm.weight"][3] *= 1.3
    save_file(weights, edited_copy(tmp_path / "sound", tmp_path / "damaged") / "model.safetensors")
    fault = verify_against(tmp_path / "sound", tmp_path / "damaged", kv_cache_dtype="float32")[
        "first_fault"
    ]
    assert (fault["layer"], fault["operation"]) == (1, "mlp_norm")
    assert verify_against(tmp_path / "sound", tiny("llama-64"))["failures"] == []


def test_blank_rows_are_passed_over(tiny, tmp_path):
    rows = [{"text": "ab"}, {"id": 1, "text": ""}, {"text": None, "id": 2}, {"text": 'c"text": ""'}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = Tokenizer(tiny())
    tokens = read_corpus(tmp_path / "rows.jsonl", tokenizer, 259, 100)
    assert tokenizer.decode(tokens) == '<s>ab</s><s>c"text": ""</s>'
