"""Lets the test suite's GPU tests run in a tree that was never installed.

Their fixtures import the C kernels and Redis's client, but they call neither.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

for name in ("minivllm_kernels.cpu._native", "redis"):
    if not find_spec(name):
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
