"""Splits this process's resident memory into the parts of `RESIDENT_PARTS`. It needs Linux.

It imports neither torch nor NumPy, since the recorded program may use neither.
"""

import mmap
import os
import re
import sys
import tracemalloc
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from minivllm.snapshots import resident_heaps as heaps
from minivllm.snapshots.holders_search import tracked_but_tuples, tracked_instances
from minivllm.snapshots.resident_heaps import Range
from minivllm.snapshots.resident_parts import RESIDENT_TOTALS

Resident = dict[str, Any]

_PAGEMAP = "/proc/self/pagemap"
# A page's entry there has eight bytes. These are bits of the highest.
_PRESENT, _FILE_OR_SHARED = 0x80, 0x20
_KEEP_BITS = bytes(byte & (_PRESENT | _FILE_OR_SHARED) for byte in range(256))
_MIN_CHECKED = 64 << 10  # A smaller block is taken to be resident, which saves a system call.
_PAGES_AT_ONCE = 1 << 18


class Reading:
    """The process's totals. They are read before a snapshot is built, since that takes memory."""

    def __init__(self) -> None:
        self._sizes = _process_sizes()
        self.arrays: list[Range] | None = None
        if self._sizes:
            self._arenas = heaps.python_arenas()
            self._malloc_free = heaps.malloc_free_bytes()
            self._heap = heaps.main_heap()
            self._heap_absent = _absent_bytes([self._heap])
            self._arrays: list[Range] = []
            self._objects: list[Range] = []
            self._traced_bytes = 0
            # The walk makes millions of objects, and tracemalloc would take a stack for each.
            if tracemalloc.is_tracing():
                self._traced_bytes = heaps.large_traced_bytes()
            else:
                self._arrays, self._objects = heaps.large_objects(tracked_but_tuples())
                self.arrays = self._arrays
            self._weights, self._pools = _engine_memory()

    def split(
        self, tensors: Sequence[Range], trace_bytes: int = 0, native: Sequence[Range] | None = None
    ) -> Resident | None:
        """`trace_bytes` are the recorder's Python objects, and `native` what memray found live."""
        if not self._sizes:
            return None
        # An array that a tensor wraps counts once, as a tensor.
        addresses = {address for address, _ in tensors}
        arrays = [array for array in self._arrays if array[0] not in addresses]
        addresses |= self.python_addresses()
        in_tensors, in_file_tensors = resident_bytes(tensors)
        kv_pool = min(resident_bytes(self._pools)[0], in_tensors)
        weights = min(self._weights, in_tensors - kv_pool)
        python = self._arenas.used + self._traced_bytes + sum(size for _, size in self._objects)
        python += resident_bytes(arrays)[0]
        trace_bytes = min(trace_bytes, python)
        in_native, in_file_native = resident_bytes(r for r in native or () if r[0] not in addresses)
        kernels = _kernel_bytes()
        # Absent pages of malloc's heap are in no part. Those of no live block were free.
        start, length = self._heap
        in_heap = [block for block in (*tensors, *arrays) if start <= block[0] < start + length]
        trimmed = max(0, self._heap_absent - _absent_bytes(in_heap))
        # Later parts are less exact, and get only what the earlier ones leave.
        claims = {
            "weights": weights,
            "kv_pool": kv_pool,
            "tensors": in_tensors - kv_pool - weights,
            "files": max(0, self._sizes["Rss"] - self._sizes["Anonymous"] - in_file_tensors),
            "python": python - trace_bytes,
            "recorder": trace_bytes
            + tracemalloc.is_tracing() * tracemalloc.get_tracemalloc_memory(),
            "kernels": kernels,
            "native": max(0, in_native - in_file_native - kernels),
            "freed": max(0, self._malloc_free - trimmed) + self._arenas.free,
            "rest": self._sizes["Rss"],
        }
        parts: dict[str, int] = {}
        for name, claim in claims.items():
            parts[name] = min(claim, self._sizes["Rss"] - sum(parts.values()))
        return {
            "total_bytes": self._sizes["Rss"],
            "peak_bytes": max(self._sizes["VmHWM"], self._sizes["Rss"]),
            "kv_reserved_bytes": sum(size for _, size in self._pools),
            "untouched_bytes": sum(size for _, size in tensors) - in_tensors,
            "parts": parts,
            "native": native is not None,
        }

    def python_addresses(self) -> set[int]:
        return {address for address, _ in self._arrays + self._objects} if self._sizes else set()


def measure() -> Resident | None:
    """For a process with no recorder."""
    return Reading().split(reachable_tensors())


def reachable_tensors() -> list[Range]:
    """The CPU tensors that Python holds."""
    import torch

    from minivllm.snapshots.cpu import storages_in

    tensors = heaps.of_types(tracked_instances(torch.Tensor), {torch.Tensor, torch.nn.Parameter})
    return list({storage.data_ptr(): storage.nbytes() for storage in storages_in(tensors)}.items())


def add_up(processes: Sequence[Resident | None]) -> Resident | None:
    """Each process counts at its own peak, and with the libraries that it shares."""
    known = [process for process in processes if process]
    if len(known) < len(processes):
        return None
    parts: Counter[str] = Counter()
    for process in known:
        parts.update(process["parts"])
    totals = {key: sum(process[key] for process in known) for key in RESIDENT_TOTALS}
    return known[0] | totals | {"parts": dict(parts)}


def resident_bytes(ranges: Iterable[Range]) -> tuple[int, int]:
    """The bytes of these ranges that are resident, and those of them that are in mapped files."""
    resident = in_files = 0
    with open(_PAGEMAP, "rb", buffering=0) as pagemap:
        for address, size in ranges:
            if size < _MIN_CHECKED:
                resident += size
                continue
            num_anonymous = num_file = 0
            end = -(-(address + size) // mmap.PAGESIZE)
            for page in range(address // mmap.PAGESIZE, end, _PAGES_AT_ONCE):
                data = os.pread(pagemap.fileno(), 8 * min(_PAGES_AT_ONCE, end - page), 8 * page)
                flags = data[7::8].translate(_KEEP_BITS)
                num_file += flags.count(_PRESENT | _FILE_OR_SHARED)
                num_anonymous += flags.count(_PRESENT)
            resident += min(size, (num_anonymous + num_file) * mmap.PAGESIZE)
            in_files += min(size, num_file * mmap.PAGESIZE)
    return resident, in_files


def _absent_bytes(ranges: Sequence[Range]) -> int:
    return sum(size for _, size in ranges) - resident_bytes(ranges)[0]


def _process_sizes() -> dict[str, int]:
    """Empty off Linux, and in a sandbox that hides these files."""
    try:
        open(_PAGEMAP, "rb").close()
        files = (Path("/proc/self", name) for name in ("smaps_rollup", "status"))
        text = "".join(file.read_text(errors="replace") for file in files)
    except OSError:
        return {}
    sizes = re.findall(r"^(Rss|Anonymous|VmHWM):\s+(\d+) kB", text, re.M)
    return {name: 1024 * int(size) for name, size in sizes} if len(sizes) == 3 else {}


def _engine_memory() -> tuple[int, list[Range]]:
    """The bytes of the weights, and the KV pools, of the models that run on this process's CPU."""
    module = sys.modules.get("minivllm.runtime.model_runner")
    runner_type = getattr(module, "ModelRunner", None)
    # This pass allocates nothing for an object, so tracemalloc does not slow it.
    runners = heaps.of_types(tracked_instances(runner_type), {runner_type}) if runner_type else []
    # One that is still being built has no launcher.
    runners = [r for r in runners if hasattr(r, "launcher") and r.config.device == "cpu"]
    storages = (runner.kv.pool.untyped_storage() for runner in runners)
    pools = {(storage.data_ptr(), storage.nbytes()) for storage in storages}
    return sum(runner.decoder.weight_bytes for runner in runners), list(pools)


def _kernel_bytes() -> int:
    kernels = sys.modules.get("minivllm_kernels.cpu._native")
    return kernels.scratch_bytes() if kernels else 0
