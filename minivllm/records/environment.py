"""The hardware and software that a result came from."""

import contextlib
import hashlib
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import minivllm_kernels
from minivllm._version import __version__
from minivllm.utils import host

_MEMORY_UNIT = 512 << 20  # Memory is rounded, since machines of one type differ by a few MiB.


def hardware(gpu: str | None) -> dict[str, Any]:
    memory_units = round(psutil.virtual_memory().total / _MEMORY_UNIT)
    return {
        "cpu": _cpu_name(),
        "usable_cores": host.usable_cores(),
        "memory_bytes": memory_units * _MEMORY_UNIT,
        "gpu": gpu,
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    installed = {
        "minivllm": __version__,
        "build": _source_digest(),
        "python": platform.python_version(),
    }
    for name in ("torch", "triton", "transformers", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return installed


def _source_digest() -> str:
    """A digest of the engine's code, since two builds may share a version."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(minivllm_kernels.__path__[0])):
        for path in sorted(package.rglob("*")):
            if path.suffix in (".py", ".so"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _cpu_name() -> str:
    try:
        cpuinfo = Path("/proc/cpuinfo").read_text()
    except OSError:
        cpuinfo = ""
    first_core = cpuinfo.partition("\n\n")[0]
    fields = dict(re.findall(r"^(.+?)\s*: (.+)", first_core, re.MULTILINE))
    name = fields.get("model name")
    if name and "cpu family" in fields:  # Virtual machines give several generations one name.
        return f"{name} (family {fields['cpu family']}, model {fields.get('model')})"
    return name or platform.processor() or platform.machine()
