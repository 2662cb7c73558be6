import pytest
import torch

from minivllm_kernels.cpu import _native
from minivllm_kernels.cpu.backend import CpuBackend
from support.models import TRITON_DEVICE


@pytest.fixture(params=["avx512", "avx2", "portable", "triton"])
def ops(request):
    torch.manual_seed(0)
    if request.param == "triton":
        pytest.importorskip("triton")
        from minivllm_kernels.gpu.backend import TritonBackend

        return TritonBackend(torch.device(TRITON_DEVICE), 1)
    if request.param not in dict(_native.instruction_sets()):
        pytest.skip(f"this processor has no {request.param}")
    return CpuBackend(torch.device("cpu"), 3, request.param)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, ops):
    if request.param == torch.bfloat16 and ops.describe() == "interpreted":
        pytest.skip("Triton's interpreter has no bfloat16 product")
    return request.param
