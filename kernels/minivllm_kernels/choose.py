"""Chooses the device and the back end."""

from __future__ import annotations

import importlib.util
import logging
import os

import torch

from minivllm_kernels.interface import Backend
from minivllm_kernels.reference import ReferenceBackend

logger = logging.getLogger("minivllm.kernels")


class Unavailable(ValueError):
    """The device or back end cannot run here. The message says how to get it."""


def select_backend(name: str, device_name: str, threads: int) -> Backend:
    """The back end called `name`; for `auto` the fastest, with a warning if that is missing."""
    device = _select_device("cpu" if (name, device_name) == ("cpu", "auto") else device_name)
    if name != "auto":
        return _LOADERS[name](device, threads)
    try:
        return _LOADERS["cpu" if device.type == "cpu" else "triton"](device, threads)
    except Unavailable as reason:
        logger.warning("Running on the slow reference back end. %s", reason)
        return ReferenceBackend(device, threads)


def _select_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise Unavailable(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and hasattr(module, "device_count") else 0
    if (device.index or 0) >= count:
        raise Unavailable(
            f"There is no device {name!r}: torch {torch.__version__} sees {count} of that kind. "
            "Use --device cpu, or check the driver and the build of torch."
        )
    return torch.device(device.type, device.index or 0)


def _load_cpu(device: torch.device, threads: int) -> Backend:
    if device.type != "cpu":
        raise Unavailable(f"The cpu back end cannot run on {device}. Use --device cpu.")
    if importlib.util.find_spec("minivllm_kernels.cpu._native") is None:
        raise Unavailable(
            "The C kernels were not built. Install gcc or clang and Python's headers, "
            "then reinstall minivllm."
        )
    from minivllm_kernels.cpu.backend import CpuBackend

    return CpuBackend(device, threads)


def _load_triton(device: torch.device, threads: int) -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed. Run `pip install triton`.")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unavailable(
            "The triton back end needs a CUDA or ROCm GPU. "
            "Set TRITON_INTERPRET=1 to step through it slowly without one."
        )
    from minivllm_kernels.gpu.backend import TritonBackend

    return TritonBackend(device, threads)


_LOADERS = {"reference": ReferenceBackend, "cpu": _load_cpu, "triton": _load_triton}
