import pytest
import torch

from minivllm_kernels.cpu import backend
from support import hosted
from support.models import TRITON_DEVICE

X86 = ["avx512_bf16", "avx512", "avx2", "portable"]
NATIVE = [*X86, "neon"]
HOSTED = ["neon emulated", *(f"{name} sanitized" for name in X86)]


@pytest.fixture(scope="session")
def host_command(tmp_path_factory):
    commands = {}

    def command(name):
        if name not in commands:
            commands[name] = hosted.build(name, tmp_path_factory.mktemp(name))
        return commands[name]

    return command


@pytest.fixture(
    params=[
        *NATIVE,
        "triton",
        # One worker takes each group, so that each host is built once.
        *(pytest.param(one, marks=pytest.mark.xdist_group(one.split()[1])) for one in HOSTED),
    ]
)
def ops(request, monkeypatch, host_command):
    torch.manual_seed(0)
    isa, _, how = request.param.partition(" ")
    if isa == "triton":
        pytest.importorskip("triton")
        from minivllm_kernels.gpu.backend import TritonBackend

        return TritonBackend(torch.device(TRITON_DEVICE), 1)
    if how:
        host = hosted.Host(host_command("neon" if isa == "neon" else how), monkeypatch)
        request.addfinalizer(host.process.communicate)
    if isa not in dict(backend._native.instruction_sets()):
        pytest.skip(f"this processor has no {isa}")
    return backend.CpuBackend(torch.device("cpu"), 3, isa)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, ops):
    if request.param == torch.bfloat16 and ops.describe() == "interpreted":
        pytest.skip("Triton's interpreter has no bfloat16 product")
    return request.param
