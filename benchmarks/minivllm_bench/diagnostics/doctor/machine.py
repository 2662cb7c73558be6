"""What can be learnt of the machine and the install without loading torch."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from packaging.requirements import Requirement

from minivllm.config.engine_config import EngineConfig
from minivllm.records.environment import hardware
from minivllm.utils import host
from minivllm_bench.diagnostics.doctor.findings import Finding, problem, warning

_FEATURES = (
    *("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_bf16"),
    *("avx512_vnni", "avx_vnni", "amx_bf16", "asimd", "asimddp", "bf16", "i8mm", "sve"),
)


def describe_machine() -> dict[str, Any]:
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", _read("/proc/cpuinfo"), re.MULTILINE)
    huge_pages = re.search(r"\[(\w+)\]", _read("/sys/kernel/mm/transparent_hugepage/enabled"))
    return hardware(None) | {
        "cpu_features": [name for name in _FEATURES if flags and name in flags[1].split()],
        "physical_cores": psutil.cpu_count(logical=False),
        "logical_cores": os.cpu_count(),
        "affinity_cores": host.affinity_cores(),
        "container_cores": host.container_cores(),
        "available_memory_bytes": host.available_memory(),
        "container_memory_bytes": host.container_memory(),
        "huge_pages": huge_pages and huge_pages[1],
        "driver": _nvidia_driver(),
    }


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _nvidia_driver() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(answer.stdout.split()), None)


def machine_findings(machine: dict[str, Any], config: EngineConfig) -> list[Finding]:
    found = []
    if config.threads and config.threads > machine["usable_cores"]:
        found.append(
            warning(
                f"{config.threads} threads would share {machine['usable_cores']} usable core(s).",
                "Leave --threads unset.",
            )
        )
    if machine["huge_pages"] == "never":
        found.append(
            warning(
                "Transparent huge pages are off, which slows decoding on a CPU.",
                "Write `madvise` to /sys/kernel/mm/transparent_hugepage/enabled.",
            )
        )
    return found


def package_findings() -> list[Finding]:
    try:
        requirements = map(Requirement, metadata.requires("minivllm") or [])
    except metadata.PackageNotFoundError:  # Run from a source tree.
        return []
    found = []
    for wanted in requirements:
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        fix = f"Run `pip install '{wanted}'`."
        try:
            version = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            found.append(problem(f"{wanted.name} is not installed.", fix))
            continue
        if not wanted.specifier.contains(version, prereleases=True):
            found.append(problem(f"{wanted.name} {version} is outside {wanted.specifier}.", fix))
    return found
