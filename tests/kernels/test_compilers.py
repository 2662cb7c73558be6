"""An install whose kernels fail to compile still succeeds, so only these tests notice."""

import subprocess
import sysconfig

import pytest

from support.commands import require_programs
from support.hosted import SOURCES


@pytest.mark.native
def test_clang_accepts_the_kernels():
    require_programs("clang")
    flags = ["-fsyntax-only", "-std=gnu11", f"-I{sysconfig.get_path('include')}"]
    checked = subprocess.run(
        ["clang", *flags, *SOURCES.glob("*.c")], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stderr


@pytest.mark.native
@pytest.mark.parametrize("processor", ["neoverse-v1", "a64fx"])
def test_arms_assembly_keeps_the_extensions_that_mcpu_gave(tmp_path, processor):
    """GCC may emit SVE anywhere after one of our instructions."""
    require_programs("aarch64-linux-gnu-gcc")
    source = """
        #include <arm_neon.h>
        #define HAS_DOTPROD
        #include "neon.h"
        #include "matmul_mmla.h"
        ivec f(ivec a, uvec b) {
            a = dot_int8(INT8, a, mmla(INT8, mmla(BFLOAT16, b, b, b), b, b), a);
            __asm__("add z0.s, z0.s, z0.s" : "+w"(a));
            return a;
        }"""
    flags = ["-O1", f"-mcpu={processor}", f"-I{SOURCES}", "-c", "-x", "c", "-"]
    command = ["aarch64-linux-gnu-gcc", *flags, "-o", tmp_path / "f.o"]
    subprocess.run(command, input=source, text=True, check=True)
