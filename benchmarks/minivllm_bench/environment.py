"""The hardware and software that a result came from."""

from __future__ import annotations

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import minivllm
from minivllm import host


def hardware(gpu: str | None) -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "usable_cores": host.usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": gpu,
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    found = {"minivllm": minivllm.__version__, "python": platform.python_version()}
    for name in ("torch", "triton", "transformers", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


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
