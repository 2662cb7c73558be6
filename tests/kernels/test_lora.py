import pytest
import torch

from minivllm_kernels.operands import LoraModule


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_each_row_gains_the_product_of_its_own_adapter(cpu_ops, dtype):
    inputs, outputs = 47, 70
    linear = cpu_ops.pack_linear(torch.zeros(outputs, inputs), None)
    x, out = torch.randn(23, inputs), torch.randn(23, outputs)
    of_rows = torch.tensor([1] * 11 + [0, 2, 1] * 4)
    expected, lora = out.clone(), None
    # By adapter, the rank, the first output and the outputs of each module.
    for adapter, sizes in {1: [(16, 0, 37), (3, 37, 33)], 2: [(35, 5, 9)]}.items():
        modules, rows = [], of_rows == adapter
        for rank, first, count in sizes:
            a, b = (torch.randn(size).to(dtype).float() for size in ((rank, inputs), (count, rank)))
            modules.append(LoraModule(a, b, first))
            expected[rows, first : first + count] += x[rows] @ a.T @ b.T
        lora = cpu_ops.pack_lora(linear, lora, adapter, modules, dtype)
    cpu_ops.add_lora(out, x, lora, of_rows[:, None].float())
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
