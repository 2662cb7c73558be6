"""An install whose kernels fail to compile still succeeds, so only this notices for clang."""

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
