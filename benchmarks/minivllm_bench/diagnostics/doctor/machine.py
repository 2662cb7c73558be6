"""The checks of the machine and the install that load no torch."""

import os
import re
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from minivllm.config.engine_config import EngineConfig
from minivllm.records.environment import hardware
from minivllm.records.record import Record
from minivllm.utils import host
from minivllm_bench.diagnostics.doctor.findings import Finding, problem, warning

_HUGE_PAGES_FILE = "/sys/kernel/mm/transparent_hugepage/enabled"
_CPU_FEATURES = (
    *("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_bf16"),
    *("avx512_vnni", "avx_vnni", "amx_bf16", "asimd", "asimddp", "bf16", "i8mm", "sve"),
)


def describe() -> Record:
    cpu_flags = _search_file("/proc/cpuinfo", r"(?m)^(?:flags|Features)\s*:(.*)") or ""
    return hardware(None) | {
        "cpu_features": [name for name in _CPU_FEATURES if name in cpu_flags.split()],
        "physical_cores": psutil.cpu_count(logical=False),
        "logical_cores": os.cpu_count(),
        "affinity_cores": host.affinity_cores(),
        "container_cores": host.container_cores(),
        "available_memory_bytes": host.available_memory(),
        "container_memory_bytes": host.container_memory(),
        "huge_pages": _search_file(_HUGE_PAGES_FILE, r"\[(\w+)\]"),
        "driver": _nvidia_driver(),
    }


def _search_file(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None


def _nvidia_driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(output.split()), None)


def check_cpu(machine: Record, config: EngineConfig) -> Iterator[Finding]:
    if config.threads and config.threads > machine["usable_cores"]:
        what = f"{config.threads} threads would share {machine['usable_cores']} usable core(s)."
        yield warning(what, "Leave --threads unset.")
    if machine["huge_pages"] == "never":
        what = "Transparent huge pages are off, which slows decoding on a CPU."
        yield warning(what, f"Write `madvise` to {_HUGE_PAGES_FILE}.")


def check_gpu(machine: Record) -> Iterator[Finding]:
    if machine["driver"] and not machine["gpus"]:
        fix = "This torch is a CPU build. Install one for CUDA."
        if runtime := machine["gpu_runtime"]:
            fix = f"Check CUDA_VISIBLE_DEVICES, and that the driver supports {runtime}."
        yield warning(f"NVIDIA's driver {machine['driver']} is here, but torch sees no GPU.", fix)


def check_packages() -> Iterator[Finding]:
    try:
        requirements = map(Requirement, metadata.requires("minivllm") or [])
    except metadata.PackageNotFoundError:  # minivllm is run from a source tree.
        return
    for required in requirements:
        if required.marker and not required.marker.evaluate({"extra": ""}):
            continue
        fix = f"Run `pip install '{required}'`."
        try:
            version = metadata.version(required.name)
        except metadata.PackageNotFoundError:
            yield problem(f"{required.name} is not installed.", fix)
            continue
        if not required.specifier.contains(version, prereleases=True):
            yield problem(f"{required.name} {version} is outside {required.specifier}.", fix)
