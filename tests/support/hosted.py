"""The cpu back end with its C code in another process: for Arm, sanitized, or on a model of AMX."""

import ctypes
import os
import platform
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from minivllm_kernels.cpu import isa, jobs
from minivllm_kernels.shapes import BLOCK_ALIGNMENT
from support.commands import require_programs

SOURCES = Path(isa.__file__).with_name("csrc")
HOST = Path(__file__).parents[1] / "kernels" / "kernel_host.c"
MODEL = HOST.with_name("isa_model.c")
# With no optimiser, inlining copies every branch into every caller, and takes ten times as long.
UNOPTIMISED = ["-O0", "-Dalways_inline="]
SANITIZED = [*UNOPTIMISED, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# New memory is filled with NaN, so that a kernel which counts on its scratch being finite fails.
ASAN_OPTIONS = f"detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size={1 << 26}"
BUILDS = {
    "emulated": ("aarch64-linux-gnu-gcc", ["-O1", "-static"], ["qemu-aarch64"]),
    "sanitized": ("gcc", SANITIZED, []),
    "modelled": ("gcc", [*UNOPTIMISED, "-fsanitize=address", "-Wno-psabi"], []),
}


def build(name, folder):
    """The command that starts the host."""
    compiler, flags, emulator = BUILDS[name]
    if platform.system() != "Linux":
        pytest.skip("needs Linux")
    require_programs(compiler, *emulator)
    command = [compiler, "-std=gnu11", "-ffp-contract=off", "-pthread", f"-I{SOURCES}"]
    has_avx512 = "avx512" in isa.listed()

    def compile(source):
        # Code that this processor cannot run only has to link, and is slow to instrument.
        options = flags if has_avx512 or "avx512" not in source.name else UNOPTIMISED
        output = folder / f"{source.stem}.o"
        subprocess.run([*command, *options, "-c", source, "-o", output], check=True)

    sources = [source for source in SOURCES.glob("*.c") if source.name != "module.c"]
    if name == "modelled":
        sources = [MODEL, SOURCES / "dispatch.c", SOURCES / "thread_pool.c"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile, [HOST, *sources]))
    objects = folder.glob("*.o")
    subprocess.run([*command, *flags, *objects, "-lm", "-o", folder / "host"], check=True)
    return [*emulator, folder / "host"]


def _extent(tensor):
    """The bytes from a tensor's first entry to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


class Host:
    """Stands in for the `_native` module."""

    def __init__(self, command, monkeypatch):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(
            command, env={"ASAN_OPTIONS": ASAN_OPTIONS} | dict(os.environ), **pipes
        )
        names = (word.split(":") for word in self.process.stdout.readline().decode().split())
        self._sets = [(name, int(lanes)) for name, lanes in names]
        self._sizes = {}  # Of each buffer whose address was taken.
        data_ptr, array_ptr, strided = torch.Tensor.data_ptr, jobs.array_ptr, jobs.strided

        def note(address, size):
            self._sizes[address] = size
            return address

        def note_view(view, *shape):
            address, *strides = strided(view, *shape)
            return address and note(address, _extent(view)), *strides

        monkeypatch.setattr(torch.Tensor, "data_ptr", lambda t: note(data_ptr(t), _extent(t)))
        monkeypatch.setattr(jobs, "strided", note_view)
        monkeypatch.setattr(jobs, "array_ptr", lambda a: note(array_ptr(a), len(a) * a.itemsize))
        monkeypatch.setattr(isa, "_native", self)

    def instruction_sets(self):
        return self._sets

    def run(self, number, threads, program, log):
        kernel = jobs.KERNELS[program[0]]
        fields = enumerate(zip(kernel.job.format, kernel.job.unpack(program), strict=True))
        buffers = [[8 * i, at, self._sizes[at]] for i, (kind, at) in fields if kind == "P" and at]
        if kernel in (jobs.ROPE_CACHE, jobs.ATTENTION):
            buffers[0][2] += BLOCK_ALIGNMENT  # The slack that a pool is given.
        table = None
        if kernel == jobs.LORA:  # Each `struct lora_module` starts with two addresses.
            _, table, size = buffers[0]
            words = enumerate((ctypes.c_int64 * (size // 8)).from_address(table))
            buffers += [[len(program) + 8 * i, at, self._sizes[at]] for i, at in words if i % 6 < 2]
        request = [struct.pack("4q", number, threads, len(program), len(buffers)), program]
        for offset, address, size in buffers:
            request += [struct.pack("2q", offset, size), ctypes.string_at(address, size)]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        for _, address, size in buffers:
            content = self.process.stdout.read(size)
            assert len(content) == size, "the kernel's process ended; see its output"
            if address != table:
                ctypes.memmove(address, content, size)
