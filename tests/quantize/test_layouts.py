"""Checkpoint layouts against auto-round and compressed-tensors, in both directions."""

import pytest
import torch
import transformers
from auto_round.export.export_to_awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from minivllm.loader import layouts
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import StoredWeights
from minivllm_kernels.quantised import FP8, Quantised, sequential_groups
from support.models import assert_logprobs_match, edited_copy, load

GROUP = 32


def outside_layer(layout, bits, outputs, inputs):
    if layout == "awq":
        return WQLinear_GEMM(bits, GROUP, inputs, outputs, False, "cpu")
    module = qlinear_torch if layout == "gptq_v2" else qlinear_torch_zp
    return module.QuantLinear(bits, GROUP, inputs, outputs, False)


def random_matrix(bits, outputs, inputs):
    qweight = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    zeros = torch.randint(1, 2**bits, (outputs, inputs // GROUP), dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-3 - bits, -bits, zeros.shape)  # Exact in every type.
    weight = (qweight.float() - zeros.repeat_interleave(GROUP, 1)) * scales.repeat_interleave(
        GROUP, 1
    )
    return Quantised(f"int{bits}", qweight, scales, zeros, sequential_groups(inputs, GROUP)), weight


def repacked(source, folder, settings, pack):
    """A quantised copy of a model, and a plain copy with the same weights dequantised."""
    plain, packed = load_file(source / "model.safetensors"), {}
    for key, tensor in plain.items():
        if key.endswith("proj.weight") and "layers.1.mlp" not in key:  # That MLP stays unquantised.
            parts, plain[key] = pack(*tensor.shape)
            packed |= {key.removesuffix("weight") + k: v.contiguous() for k, v in parts.items()}
        else:
            packed[key] = tensor
    copies = (
        edited_copy(source, folder / "packed", quantization_config=settings),
        edited_copy(source, folder / "plain"),
    )
    for tensors, copy in zip((packed, plain), copies, strict=True):
        save_file({k: v.contiguous() for k, v in tensors.items()}, copy / "model.safetensors")
    return copies


LAYOUTS = [("awq", 4), ("gptq", 4), ("gptq", 8), ("gptq_v2", 4), ("gptq_v2", 8)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "bits", "ordered"),
    [*((*case, False) for case in LAYOUTS), ("gptq", 4, True), ("gptq_v2", 8, True)],
)
def test_we_read_what_auto_round_packs(tiny, tmp_path, layout, bits, ordered):
    def pack(outputs, inputs):
        matrix, weight = random_matrix(bits, outputs, inputs)
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = weight.clone()
        if layout == "awq":
            layer = WQLinear_GEMM.from_linear(
                linear, bits, GROUP, False, matrix.scales.T, matrix.zeros.T.float()
            )
        else:
            layer = outside_layer(layout, bits, outputs, inputs)
            layer.device = "cpu"
            layer.pack(linear, matrix.scales, matrix.zeros.float())
        parts = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
        if ordered:  # By definition, input i takes the scale and zero point of group g_idx[i].
            groups = matrix.g_idx[
                torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
            ]
            parts["g_idx"] = groups.int()
            weight = (matrix.qweight.float() - matrix.zeros[:, groups]) * matrix.scales[:, groups]
        return parts, weight

    settings = {"quant_method": layout.removesuffix("_v2"), "bits": bits, "group_size": GROUP}
    settings |= (
        {"version": "GEMM"}
        if layout == "awq"
        else {"checkpoint_format": layout, "desc_act": ordered}
    )
    packed, plain = repacked(tiny("llama-64"), tmp_path, settings, pack)
    for backend in ("cpu", "reference", *["triton"] * (bits == 4 and layout == "gptq")):
        llm = load(packed, backend, dtype="float32", kv_cache_dtype="float32", max_num_seqs=4)
        assert_logprobs_match(llm, plain)
        assert llm.config.quantization == settings["quant_method"]
        assert (
            llm.memory_stats()["weight_bytes"] < 0.75 * load(plain).memory_stats()["weight_bytes"]
        )


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
def test_auto_round_reads_what_we_pack(layout, bits):
    matrix, weight = random_matrix(bits, 96, 64)
    layer = outside_layer(layout, bits, 96, 64)
    for name, tensor in layouts.to_tensors(
        matrix, Scheme("", matrix.format, GROUP, layout), torch.half
    ).items():
        if name != "g_idx":
            assert getattr(layer, name).shape == tensor.shape
            setattr(layer, name, tensor.contiguous())
    assert layer(torch.eye(64)[None].half())[0].float().T.equal(weight)


def test_awq_words_by_hand(tiny, tmp_path):
    folder = edited_copy(
        tiny(), tmp_path, quantization_config={"quant_method": "awq", "group_size": 2}
    )
    word, scales = torch.tensor([[0x75316420]], dtype=torch.int32), torch.ones(1, 8).half()
    tensors = {"m.qweight": torch.cat([word, 0 * word]), "m.qzeros": word, "m.scales": scales}
    save_file(tensors, folder / "model.safetensors")
    matrix = StoredWeights(Checkpoint(str(folder))).quantised("m", 8, 2)
    assert matrix.qweight[:, 0].tolist() == matrix.zeros[:, 0].tolist() == list(range(8))
    assert matrix.dequantize().T.tolist() == [[0] * 8, [-column for column in range(8)]]


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_fp8_checkpoints(tiny, tmp_path, scaling):
    def pack(outputs, inputs):
        values = (torch.randn(outputs, inputs) * 100).clamp(-448, 448).to(FP8)
        shape = {"tensor": (), "row": (outputs, 1), "block": (-(-outputs // 48), -(-inputs // 48))}
        scales = wide = (torch.rand(shape[scaling]) / 500).bfloat16().float()
        if scaling == "block":
            wide = torch.kron(scales, torch.ones(48, 48))[:outputs, :inputs]
        name = "weight_scale_inv" if scaling == "block" else "weight_scale"
        return {
            "weight": values,
            name: scales,
            "input_scale": torch.ones(()),
        }, values.float() * wide

    settings = {
        "quant_method": "fp8",
        "weight_block_size": [48, 48] if scaling == "block" else None,
    }
    packed, plain = repacked(tiny("llama-64"), tmp_path, settings, pack)
    assert_logprobs_match(load(packed), plain)


@pytest.mark.parametrize(
    ("format", "weights"),
    [
        (
            "pack-quantized",
            {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False},
        ),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    ],
)
def test_we_read_what_compressed_tensors_saves(tiny, tmp_path, format, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama-64"))
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            grouped = module.weight.data.view(*module.weight_scale.shape, -1)
            scales, zeros = calculate_qparams(grouped.amin(-1), grouped.amax(-1), scheme.weights)
            module.weight_scale.data = scales.half().float()
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert Checkpoint(str(tmp_path)).config["quantization_config"]["format"] == format
    assert_logprobs_match(load(tmp_path, kv_cache_dtype="float32"), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point False"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("awq", "JSON object"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(tiny, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load(edited_copy(tiny(), tmp_path, quantization_config=settings))


def test_quantised_weights_with_no_settings_are_refused(tiny, tmp_path):
    def pack(outputs, inputs):
        return {"weight": torch.ones(outputs, inputs).to(FP8)}, torch.ones(outputs, inputs)

    with pytest.raises(ValueError, match="float8_e4m3fn, with no scales"):
        load(repacked(tiny("llama-64"), tmp_path, None, pack)[0])
