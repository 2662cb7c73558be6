"""The driver also runs in a peer's environment, where none of our dependencies is installed."""

import subprocess
import sys
from pathlib import Path

import minivllm_bench


def test_the_driver_needs_only_the_standard_library():
    folder = Path(minivllm_bench.__file__).parents[1]
    program = "import minivllm_bench.driver.adapter, minivllm_bench.driver.loop"
    subprocess.run([sys.executable, "-S", "-E", "-c", program], cwd=folder, check=True)
