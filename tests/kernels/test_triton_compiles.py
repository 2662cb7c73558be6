import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = {"sm_80": 163 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
KERNELS = {"qkv_kernel", "attention_kernel", "merge_kernel", "add_norm_kernel", "activate_kernel"}


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(target):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_triton.py")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    run = subprocess.run(
        [sys.executable, script, target], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    assert {name for name, _, _ in compiled} == KERNELS
    for name, size, shared in compiled:
        assert size > 0 and shared <= SHARED_MEMORY[target], name
