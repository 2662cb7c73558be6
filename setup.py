"""Builds the C kernels. The rest of the packaging is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = "kernels/minivllm_kernels/cpu/csrc"


class ParallelBuild(build_ext):
    """setuptools builds several extensions at once, but one extension's files in turn."""

    def build_extension(self, extension: Extension) -> None:
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: object) -> list[str]:
            # Only a few files are slow. Starting all at once keeps the cores busy to the end.
            with ThreadPoolExecutor(len(sources)) as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extension(extension)


kernels = Extension(
    "minivllm_kernels.cpu._native",
    sources=sorted(glob(f"{CSRC}/*.c")),
    depends=sorted(glob(f"{CSRC}/*.h")),
    extra_compile_args=[
        *("-O3", "-g0", "-std=gnu11", "-pthread"),
        *("-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"),
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    # With no compiler an install succeeds, and the engine warns. A release's wheel must fail.
    optional="CIBUILDWHEEL" not in os.environ,
)

setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
