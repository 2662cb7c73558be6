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


def hardware(gpu: str | None) -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "usable_cores": host.usable_cores(),
        "memory_bytes": round(psutil.virtual_memory().total / 2**29)
        << 29,  # Like machines differ by a few MiB.
        "gpu": gpu,
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    found = {
        "minivllm": __version__,
        "build": _build(),
        "python": platform.python_version(),
    }
    for name in ("torch", "triton", "transformers", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _build() -> str:
    """A digest of the engine's code, since two builds may share a version."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(minivllm_kernels.__path__[0])):
        for path in sorted(package.rglob("*")):
            if path.suffix in (".py", ".so"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _cpu_name() -> str:
    try:
        info = Path("/proc/cpuinfo").read_text()
    except OSError:
        info = ""
    name, family, model = (
        match[1] if (match := re.search(rf"^{key}\s*: (.+)", info, re.MULTILINE)) else None
        for key in ("model name", "cpu family", "model")
    )
    # Virtual machines give several generations one name.
    return (
        f"{name} (family {family}, model {model})"
        if name and family
        else name or platform.processor() or platform.machine()
    )
