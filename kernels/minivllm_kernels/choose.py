"""Chooses the device and the back end."""

import logging
import os
import shutil
from importlib.util import find_spec

import torch

from minivllm_kernels.errors import InputError
from minivllm_kernels.interface import Backend
from minivllm_kernels.reference import ReferenceBackend

BUILT_IN = ("auto", "cpu", "triton", "reference")

logger = logging.getLogger("minivllm.kernels")


def select_backend(name: str, device_name: str, threads: int) -> Backend:
    """The back end called `name`. `auto` warns if it has to fall back on the reference."""
    device = select_device("cpu" if name == "cpu" and device_name == "auto" else device_name)
    if name == "auto":
        if reason := why_unavailable(preferred_backend(device), device):
            logger.warning("Running on the slow reference back end. %s", reason)
        return fastest_backend(device, threads)
    if reason := why_unavailable(name, device):
        raise InputError(reason)
    return _create(name, device, threads)


def fastest_backend(device: torch.device, threads: int) -> Backend:
    name = preferred_backend(device)
    return _create("reference" if why_unavailable(name, device) else name, device, threads)


def preferred_backend(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "triton"


def _create(name: str, device: torch.device, threads: int) -> Backend:
    if name == "cpu":
        from minivllm_kernels.cpu.backend import CpuBackend

        return CpuBackend(device, threads)
    if name == "triton":
        from minivllm_kernels.gpu.backend import TritonBackend

        return TritonBackend(device, threads)
    return ReferenceBackend(device, threads)


def select_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and hasattr(module, "device_count") else 0
    if (device.index or 0) >= count:
        raise InputError(
            f"There is no device {name!r}: torch {torch.__version__} sees {count} of that kind. "
            "Use --device cpu, or check the driver and the build of torch."
        )
    return torch.device(device.type, device.index or 0)


def why_unavailable(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run here and the way out, or None if it can."""
    if name == "cpu" and device.type != "cpu":
        return f"The cpu back end cannot run on {device}. Use --device cpu."
    if name == "cpu" and not find_spec("minivllm_kernels.cpu._native"):
        return (
            "The C kernels were not built. Install gcc or clang and Python's headers, "
            "then reinstall minivllm."
        )
    if name == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return (
            "The triton back end needs a CUDA or ROCm GPU. "
            "Set TRITON_INTERPRET=1 to step through it slowly without one."
        )
    if name == "triton" and not find_spec("triton"):
        return "Triton is not installed. Run `pip install triton`."
    if name == "triton" and device.type == "cuda":
        compilers = [os.environ.get("CC") or "gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return "Triton needs a C compiler to launch kernels. Install gcc or clang."
    return None
