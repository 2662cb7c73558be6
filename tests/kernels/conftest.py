import pytest
import torch

from minivllm_kernels.cpu import backend, isa
from support import hosted
from support.models import TRITON_DEVICE

NATIVE = ["amx_bf16", "avx512_bf16", "avx512", "avx2", "neon_bf16", "neon", "portable"]
HOSTED_MATRIX_UNITS = ["neon_bf16 emulated", "amx_bf16 modelled"]
HOSTED = [
    *(*HOSTED_MATRIX_UNITS, "neon emulated", "avx512_bf16 modelled"),
    *("avx512_bf16 sanitized", "avx512 sanitized", "avx2 sanitized", "portable sanitized"),
]
INT8_ONLY = ["amx_int8", "avx512_vnni", "avx2_vnni", "neon_i8mm", "neon_dot"]
HOSTED_INT8_ONLY = ["neon_i8mm emulated", "neon_dot emulated"]


@pytest.fixture(scope="session")
def host_command(tmp_path_factory):
    commands = {}

    def command(name):
        if name not in commands:
            commands[name] = hosted.build(name, tmp_path_factory.mktemp(name))
        return commands[name]

    return command


def hosted_params(names):
    """One worker takes each group, so that each host is built once."""
    return [
        pytest.param(name, marks=[pytest.mark.native, pytest.mark.xdist_group(name.split()[1])])
        for name in names
    ]


@pytest.fixture(
    params=[*NATIVE, pytest.param("triton", marks=pytest.mark.slow), *hosted_params(HOSTED)]
)
def ops(request, monkeypatch, host_command):
    return open_backend(request, monkeypatch, host_command)


@pytest.fixture(params=[*NATIVE, *hosted_params(HOSTED)])
def cpu_ops(request, monkeypatch, host_command):
    return open_backend(request, monkeypatch, host_command)


@pytest.fixture(params=[*NATIVE, *INT8_ONLY, *hosted_params(HOSTED + HOSTED_INT8_ONLY)])
def integer_ops(request, monkeypatch, host_command):
    """These sets differ from those that they extend only in their int8 matmul."""
    ops = open_backend(request, monkeypatch, host_command)
    return ops.with_arithmetic("int8", torch.bfloat16)


def open_backend(request, monkeypatch, host_command):
    torch.manual_seed(0)
    name, _, how = request.param.partition(" ")
    if name == "triton":
        pytest.importorskip("triton")
        from minivllm_kernels.gpu.backend import TritonBackend

        return TritonBackend(torch.device(TRITON_DEVICE), 1)
    if how:
        host = hosted.Host(host_command(how), monkeypatch)
        request.addfinalizer(host.process.communicate)
    if name not in isa.listed():
        pytest.skip(f"this processor has no {name}")
    if not how and (fault := isa.listed()[name].why_unusable(1)) and "grant" in fault:
        pytest.skip(fault)
    return backend.CpuBackend(torch.device("cpu"), 3, name)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, ops):
    if request.param == torch.bfloat16 and ops.describe() == "interpreted":
        pytest.skip("Triton's interpreter has no bfloat16 matmul")
    is_slow_matrix_unit = request.node.callspec.params["ops"] in HOSTED_MATRIX_UNITS
    if is_slow_matrix_unit and request.param != torch.bfloat16:
        pytest.skip("other types take the kernels of its base set")
    return request.param
