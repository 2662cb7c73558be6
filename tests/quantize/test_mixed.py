"""`quantize --method mixed`: its blocks, its choice of types, and the checkpoint that it writes."""

import itertools
import json

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import EngineConfig
from minivllm.errors import GenerationError
from minivllm.quantize.allocation import Cost, upgrades
from minivllm.quantize.block_rounding import damped_feedback, round_to_blocks
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.pipeline import quantize
from minivllm_bench.diagnostics.verify.comparison import verify
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from support.commands import minivllm
from support.models import edited_copy, load

PLAIN = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]


def mixed(source, folder, **options):
    folder.mkdir()
    config = EngineConfig(model=str(source), device="cpu", threads=1)
    options = {"method": "mixed", "calibration_tokens": 64} | options
    return quantize(config, QuantizeOptions(**options), folder)


def verified(folder, reference=None, **engine):
    config = EngineConfig(model=str(folder), device="cpu", threads=1, **engine)
    return verify(config, VerifyOptions(reference=reference and str(reference), max_tokens=100))


def decoded(data, type):
    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type]))


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed") / "out"
    return folder, mixed(tiny("llama-64"), folder, bits_per_weight=6.5)


@pytest.mark.parametrize("type", [*PLAIN, "Q4_K", "Q5_K", "Q6_K"])
def test_ggml_reads_the_blocks_and_finds_the_error_that_was_claimed(type):
    weight = torch.randn(12, 256, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, 1
    weight[2, :32] += 5  # A group that is all above zero.
    feedback = damped_feedback(torch.eye(256))
    matrix, error = round_to_blocks(weight, feedback, type)
    squared = (decoded(matrix.data.numpy(), type) - weight).square()
    assert error == pytest.approx(float(squared.sum() * feedback.costs[0]), rel=1e-3)
    assert squared[:2].max() < 1e-5
    rival = {"Q4_K": "Q4_0", "Q5_K": "Q5_0", "Q6_K": "Q5_1"}.get(type, type)
    theirs = decoded(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[rival]), rival)
    assert squared.sum() < (theirs - weight).square().sum()


def test_correlated_inputs_halve_the_error_of_ggmls_rounding():
    torch.manual_seed(0)
    mixing = torch.randn(64, 64).mul_(0.2).add_(torch.eye(64)) * torch.randn(64).exp()
    fitted, fresh = torch.randn(2, 2000, 64) @ mixing
    weight = torch.randn(48, 64)
    ours, _ = round_to_blocks(weight, damped_feedback(fitted.T @ fitted), "Q4_0")
    theirs = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q4_0)
    own, other = (
        fresh @ (decoded(data, "Q4_0") - weight).T for data in (ours.data.numpy(), theirs)
    )
    assert own.square().sum() < 0.5 * other.square().sum()


@pytest.mark.parametrize("max_bytes", [12, 14, 17, 19, 100])
def test_types_are_those_that_a_full_search_finds(max_bytes):
    costs = [[Cost(size, kl / 4**size) for size in range(4, 9)] for kl in (1, 30, 7)]
    *_, plan = upgrades(costs, max_bytes)
    fitting = (one for one in itertools.product(*costs) if sum(c.nbytes for c in one) <= max_bytes)
    best = min(fitting, key=lambda one: sum(cost.kl for cost in one))
    assert [own[index] for own, index in zip(costs, plan, strict=True)] == list(best)


def test_the_files_fill_the_budget_and_lose_what_was_measured(tiny, written):
    folder, record = written
    assert len({matrix["type"] for matrix in record["matrices"]}) > 1
    checked = verified(folder, tiny("llama-64"))
    assert checked["failures"] == [] and record["kl"] / 2 < checked["kl"] < 2 * record["kl"]
    assert checked["file_bytes"] == (folder / "model.safetensors").stat().st_size
    assert 6.3 < checked["bits_per_weight"] == record["bits_per_weight"] <= 6.5
    assert checked["reference_bits_per_weight"] == pytest.approx(32, abs=1)
    assert verified(folder, kv_cache_dtype="float32")["kl"] < 1e-6  # Against its own weights.


@pytest.mark.slow
def test_the_command_meets_a_kl_in_fewer_bytes_than_the_size_allows(tiny, written, tmp_path):
    folder, larger = written
    words = ["--method", "mixed", "--calibration-tokens", 64, "--max-size", "1MB", "--verbose"]
    words += ["--max-kl", 1.5 * larger["kl"], "--output-json", tmp_path / "r.json"]
    run = minivllm("quantize", tiny("llama-64"), "-o", tmp_path / "out", *words)
    record = json.loads((tmp_path / "r.json").read_text())
    assert record["kl"] <= 1.5 * larger["kl"] and record["output_bytes"] < larger["output_bytes"]
    assert "bits a weight" in run.stdout and "Each matrix" in run.stdout
    assert verified(folder, tmp_path / "out")["failures"] == []  # Neither is the other's copy.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2-64", "moe-one-kv-head"])
def test_other_families(tiny, tmp_path, name):
    record = mixed(tiny(name), tmp_path / "out", bits_per_weight=22, skip_layers="0")
    types = [matrix["type"] for matrix in record["matrices"]]
    assert not any(types[:4]) and all(types[6:8])
    checked = verified(tmp_path / "out", tiny(name))
    assert checked["failures"] == [] and record["kl"] / 3 < checked["kl"] < 3 * record["kl"]


@pytest.mark.slow
@pytest.mark.parametrize("is_equal", [True, False])
def test_a_head_that_is_stored_though_the_config_says_tied(tiny, tmp_path, is_equal):
    source = edited_copy(tiny("llama-64"), tmp_path / "source", tie_word_embeddings=True)
    weights = load_file(tiny("llama-64") / "model.safetensors")
    if is_equal:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, source / "model.safetensors")
    mixed(source, tmp_path / "out", bits_per_weight=9)
    assert ("lm_head.weight" in load_file(tmp_path / "out/model.safetensors")) != is_equal
    assert verified(tmp_path / "out", source)["failures"] == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama-64", {"bits_per_weight": 4.5}, r"need at least .* bits a weight"),
        ("llama-64", {"max_size": 0}, "need at least"),
        ("llama-64", {"max_size": "1GB"}, "Unquantised, the weights take only"),
        ("llama-64", {"bits": 4}, "Give it --bits-per-weight"),
        ("llama-64", {"method": "gptq", "max_size": "1GB"}, "need --method mixed"),
        ("llama", {}, "blocks of 32"),
    ],
)
def test_bad_requests_are_refused(tiny, tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        mixed(tiny(name), tmp_path / "out", **options)


def test_a_model_that_gives_nan_is_refused(tiny, tmp_path):
    weights = load_file(tiny("llama-64") / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(weights, edited_copy(tiny("llama-64"), tmp_path / "nan") / "model.safetensors")
    with pytest.raises(GenerationError, match="not finite"):
        mixed(tmp_path / "nan", tmp_path / "out", bits_per_weight=6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "minivllm", "version": 2}}, "Upgrade minivllm"),
        ({"intermediate_size": 128}, "not 128 rows of 64 in blocks"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_refused(written, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(edited_copy(written[0], tmp_path, **changes))
