"""What only AMX has: its instructions, its rounding, and its check at start-up."""

import platform
import re
import subprocess

import pytest
import torch

from minivllm_kernels.cpu import _native, isa
from minivllm_kernels.cpu.backend import CpuBackend
from minivllm_kernels.cpu.units import idle_unit
from minivllm_kernels.errors import InputError
from minivllm_kernels.quantised import round_to_nearest
from support.commands import require_programs
from support.hosted import SOURCES, Host

CPU = torch.device("cpu")
pytestmark = [pytest.mark.native, pytest.mark.xdist_group("modelled")]
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="AMX is built only there"
)


@pytest.fixture
def model(request, monkeypatch, host_command):
    """Puts the model of a processor with AMX in place of this one."""
    monkeypatch.delenv(isa.VARIABLE, raising=False)
    monkeypatch.setenv("AMX_MODEL_FAULT", getattr(request, "param", ""))
    monkeypatch.setattr(isa, "gain", lambda unit, baseline: 2.0)
    isa._warn_once.cache_clear()
    host = Host(host_command("modelled"), monkeypatch)
    yield
    host.process.communicate()


def disassemble(path):
    require_programs("objdump")
    command = ["objdump", "-d", "-M", "intel", "--no-show-raw-insn", path]
    text = subprocess.check_output(command, text=True)
    return [" ".join(line.split()) for line in re.findall(r"\t((?:\w*tile|tdp).*)", text)]


@on_x86_linux
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_our_instructions_are_those_of_the_compilers_intrinsics(tmp_path, compiler):
    require_programs(compiler)
    ours = "amx_configure(p); amx_zero(1); amx_load(2, p, n); amx_dot_bf16(1, 2, 3);"
    ours += "amx_dot_int8(4, 5, 6); amx_store(7, p, n); amx_release();"
    theirs = "_tile_loadconfig(p); _tile_zero(1); _tile_loadd(2, p, n); _tile_dpbf16ps(1, 2, 3);"
    theirs += "_tile_dpbsud(4, 5, 6); _tile_stored(7, p, n); _tile_release();"
    listings = []
    for header, body in (('"amx.h"', ours), ("<immintrin.h>", theirs)):
        source = f"#include {header}\nvoid f(void *p, long n) {{ {body} }}"
        flags = ["-O2", "-mamx-tile", "-mamx-bf16", "-mamx-int8", f"-I{SOURCES}"]
        command = [compiler, *flags, "-c", "-x", "c", "-", "-o", tmp_path / "f.o"]
        subprocess.run(command, input=source, text=True, check=True)
        listings.append(disassemble(tmp_path / "f.o"))
    assert listings[0] == listings[1] and len(listings[0]) == 7


@on_x86_linux
def test_the_real_build_multiplies_each_half_of_the_rows_by_each_half_of_the_panel():
    found = set(disassemble(_native.__file__))
    operands = ["tmm0,tmm4,tmm6", "tmm1,tmm4,tmm7", "tmm2,tmm5,tmm6", "tmm3,tmm5,tmm7"]
    products = {f"{name} {tiles}" for name in ("tdpbf16ps", "tdpbsud") for tiles in operands}
    assert {line for line in found if line.startswith("tdp")} == products
    assert {"ldtilecfg", "tilerelease"} <= {line.split()[0] for line in found}


def test_a_product_rounds_in_groups_of_32_and_flushes_denormals(model):
    """Worked by hand: 2^24 + 1 is a tie, which rounds down, but 2^24 + 2 is exact."""
    x = torch.zeros(5, 64)
    x[:4, 0] = 2**24
    x[0, [2, 4]] = 1  # Even inputs join the large one singly.
    x[1, [1, 3]] = 1  # Odd ones are summed apart first.
    x[2, [32, 34]] = 1  # So is the next group.
    x[3, [1, 33]] = 1
    x[4, 0] = 2**-130
    ops = CpuBackend(CPU, 1)
    sums = ops.project(x, ops.pack_linear(torch.ones(1, 64, dtype=torch.bfloat16), None))
    assert ops.isa == "amx_bf16"
    assert sums.flatten().tolist() == [2**24, 2**24 + 2, 2**24 + 2, 2**24, 0]


@pytest.mark.parametrize(("format", "group"), [("int8", None), ("int8", 128), ("int4", 64)])
@pytest.mark.parametrize("rotates", [False, True])
def test_integer_products_have_the_bits_of_the_vector_kernel(model, format, group, rotates):
    weight, x = torch.randn(40, 320), torch.randn(45, 320)
    matrix = round_to_nearest(weight, format, group, may_rotate=rotates and format == "int8")
    results = []
    for name in ("amx_int8", "avx512_vnni"):
        ops = CpuBackend(CPU, 1, name, int8_inputs=True)
        results.append(ops.project(x, ops.pack(matrix, None, torch.float32)))
    assert results[0].equal(results[1])
    assert results[0].dist(x @ weight.T) < 0.15 * results[0].norm()


@pytest.mark.parametrize(
    ("model", "cause"),
    [("permission", "did not grant"), ("product", "differed")],
    indirect=["model"],
)
def test_a_failed_check_warns_and_uses_the_vector_kernels(model, cause, monkeypatch):
    warnings = []
    monkeypatch.setattr(isa.logger, "warning", warnings.append)
    ops = CpuBackend(CPU, 4).with_arithmetic("bfloat16", torch.bfloat16)
    assert ops.isa == "avx512_bf16"
    assert len(warnings) == 1 and cause in warnings[0]
    assert re.match(f"AMX is idle.*{cause}", idle_unit(ops, torch.bfloat16, are_integers=False))
    with pytest.raises(InputError, match=cause):
        CpuBackend(CPU, 4, "amx_bf16")


@pytest.mark.parametrize(
    ("arithmetic", "weights", "chosen"),
    [
        ("auto", torch.bfloat16, "amx_bf16"),
        ("int8", torch.bfloat16, "amx_bf16"),
        ("int8", torch.float16, "amx_int8"),
        ("auto", torch.float16, "avx512_vnni"),
        ("float32", torch.bfloat16, "avx512_vnni"),
    ],
)
def test_only_what_may_be_rounded_goes_to_the_tiles(model, arithmetic, weights, chosen):
    assert CpuBackend(CPU, 2).with_arithmetic(arithmetic, weights).isa == chosen


def test_the_probes_count_the_tiles_operations(model):
    """Four tasks of two steps of 12 instructions, each 16 by 16 sums of 32 or 64 products."""
    amx = isa.named("amx_bf16", threads=1)
    assert amx.probe("bfloat16", threads=1, steps=64) == 4 * 2 * 12 * 16 * 16 * 32 * 2
    assert amx.probe("int8", threads=1, steps=64) == 4 * 2 * 12 * 16 * 16 * 64 * 2
