"""Which unit is chosen and what the limit is, on processors with given peak rates."""

from types import SimpleNamespace

import pytest
import torch

from minivllm.profiling.limits import RooflineProbes
from minivllm_kernels.cpu import isa
from minivllm_kernels.cpu.backend import CpuBackend
from minivllm_kernels.cpu.units import fastest_unit, idle_unit
from support.commands import record_of, small

CPU = torch.device("cpu")
ZEN_4 = {"avx512_bf16": 460, "avx512_vnni": 230, "avx2": 230}
COOPER_LAKE = {"avx512_bf16": 150, "avx512_vnni": 300, "avx2": 150}
EMERALD_RAPIDS = {"amx_bf16": 2400, "amx_int8": 300, **COOPER_LAKE}


@pytest.fixture
def processor(monkeypatch):
    def install(rates):
        def gain(*units):
            fast, slow = (rates[one.name] * (2 if kind == "int8" else 1) for one, kind in units)
            return fast / slow

        sets = [(name, 16) for name in rates]
        native = SimpleNamespace(instruction_sets=lambda: sets, run=lambda *arguments: None)
        monkeypatch.setattr(isa, "_native", native)
        monkeypatch.setattr(isa, "gain", gain)
        monkeypatch.delenv(isa.VARIABLE, raising=False)

    return install


@pytest.mark.parametrize(
    ("rates", "chosen"),
    [(ZEN_4, "avx512_bf16"), (COOPER_LAKE, "avx512_vnni"), (EMERALD_RAPIDS, "amx_bf16")],
)
def test_bfloat16_is_chosen_only_where_it_is_faster(processor, rates, chosen):
    processor(rates)
    ops = CpuBackend(CPU, 1).with_arithmetic("auto", torch.bfloat16)
    assert ops.isa == chosen
    assert idle_unit(ops, torch.bfloat16, are_integers=False) == ""
    assert ops.with_arithmetic("bfloat16", torch.bfloat16).arithmetic == "bfloat16"


@pytest.mark.parametrize(
    ("forced", "arithmetic", "weights", "limit", "words"),
    [
        ("", "float32", torch.bfloat16, "amx_bf16", ("8.0 times", "asks for float32")),
        ("avx2", "auto", torch.bfloat16, "amx_bf16", ("16.0 times", "MINIVLLM_CPU_ISA is avx2")),
        ("", "auto", torch.float16, "avx512_vnni", ("8.0 times", "--dtype bfloat16")),
    ],
)
def test_an_idle_unit_is_named(processor, monkeypatch, forced, arithmetic, weights, limit, words):
    processor(EMERALD_RAPIDS)
    monkeypatch.setenv(isa.VARIABLE, forced)
    ops = CpuBackend(CPU, 1).with_arithmetic(arithmetic, weights)
    assert fastest_unit(ops, weights, are_integers=False).isa == limit
    sentence = idle_unit(ops, weights, are_integers=False)
    assert "amx_bf16" in sentence and all(word in sentence for word in words)


@pytest.mark.parametrize(
    ("rates", "arithmetic", "group", "words"),
    [
        (EMERALD_RAPIDS, "int8", 32, "8.0 times the peak rate of int8 on avx512_vnni"),
        (EMERALD_RAPIDS, "int8", 128, ""),
        (EMERALD_RAPIDS, "auto", 128, "8.0 times the peak rate of float32 on avx512_vnni"),
        (ZEN_4, "int8", 32, ""),
        (ZEN_4, "auto", 128, "one scale for each output"),
        (COOPER_LAKE, "auto", 128, ""),
    ],
)
def test_groups_that_a_unit_cannot_take_are_named(processor, rates, arithmetic, group, words):
    """Groups that are not of integers are of fp8."""
    processor(rates)
    ops = CpuBackend(CPU, 1).with_arithmetic(arithmetic, torch.bfloat16)
    sentence = idle_unit(ops, torch.bfloat16, arithmetic == "int8", group)
    assert words in sentence and bool(sentence) == bool(words)


def test_the_limit_of_integer_weights_is_in_integers(monkeypatch):
    monkeypatch.setattr("minivllm.profiling.limits.CPU_STREAM_MIB", 1)
    monkeypatch.setattr("minivllm.profiling.limits.PEAK_SECONDS", 0)
    limits = RooflineProbes("cpu", 1, "float32", "float32", "gptq").limits()
    assert "int8 multiply-adds" in limits["method"]


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in isa.listed(), reason="needs vectors wider than the portable ones")
def test_the_commands_name_an_idle_unit(tiny):
    forced = {isa.VARIABLE: "portable"}
    workload = ["--input-len", 4, "--output-len", 2, "--num-prompts", 1]
    for command in (["bench", "--repeats", 1], ["profile"]):
        limits = record_of(*command, *workload, *small(tiny()), **forced)["limits"]
        assert "portable" not in limits["method"]
        assert "MINIVLLM_CPU_ISA is portable" in limits["idle_unit"]
    findings = record_of("doctor", *small(tiny()), **forced)["findings"]
    assert "It is idle, because" in str(findings)
