import pytest
import torch

from minivllm_kernels.cpu import backend
from support import hosted
from support.models import TRITON_DEVICE

X86 = ["avx512_bf16", "avx512", "avx2", "portable"]
NATIVE = [*X86, "neon"]
DOTS = ["avx512_vnni", "avx2_vnni", "neon_dot"]
HOSTED = ["neon emulated", *(f"{name} sanitized" for name in X86)]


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


@pytest.fixture(params=[*NATIVE, *DOTS, *hosted_params([*HOSTED, "neon_dot emulated"])])
def integer_ops(request, monkeypatch, host_command):
    """These sets differ from those that they extend only in their int8 matmul."""
    ops = open_backend(request, monkeypatch, host_command)
    return ops.with_arithmetic("int8", torch.bfloat16)


def open_backend(request, monkeypatch, host_command):
    torch.manual_seed(0)
    isa, _, how = request.param.partition(" ")
    if isa == "triton":
        pytest.importorskip("triton")
        from minivllm_kernels.gpu.backend import TritonBackend

        return TritonBackend(torch.device(TRITON_DEVICE), 1)
    if how:
        host = hosted.Host(host_command("neon" if how == "emulated" else how), monkeypatch)
        request.addfinalizer(host.process.communicate)
    if isa not in dict(backend._native.instruction_sets()):
        pytest.skip(f"this processor has no {isa}")
    return backend.CpuBackend(torch.device("cpu"), 3, isa)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, ops):
    if request.param == torch.bfloat16 and ops.describe() == "interpreted":
        pytest.skip("Triton's interpreter has no bfloat16 matmul")
    return request.param
