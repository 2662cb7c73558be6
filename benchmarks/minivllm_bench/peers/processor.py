"""What the processor offers a peer, and how a peer is held to AVX2. Standard library only."""

from __future__ import annotations

import os
from pathlib import Path

# Each library's own switch. They are read once, as the library loads.
AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",  # torch's kernels, and those that it compiles.
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # oneDNN is inside torch, vLLM and OpenVINO.
    "OV_CPU_MAX_ISA": "AVX2",
}
# How the names of later instruction sets start, in torch and in llama.cpp.
_AFTER_AVX2 = ("avx_", "avx512", "avx10", "amx")

CPUS = Path("/sys/devices/system/cpu")


def held_to_avx2() -> bool:
    """Peers are held whenever our own kernels are."""
    return os.environ.get("MINIVLLM_CPU_ISA") == "avx2"


def is_after_avx2(feature: str) -> bool:
    return feature.lower().startswith(_AFTER_AVX2)


def hide_features_after_avx2() -> None:
    """From now on, torch answers as it would on a processor that has only AVX2."""
    import torch

    features = torch.cpu.get_capabilities()
    visible = {name: False if is_after_avx2(name) else value for name, value in features.items()}
    torch.cpu.get_capabilities = lambda: visible  # type: ignore[assignment]


def torch_dtypes() -> list[str]:
    """The types that the processor multiplies in. The likely fastest is last, to stay loaded."""
    import torch

    features = torch.cpu.get_capabilities()
    if not held_to_avx2():
        if any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16"))):
            return ["float32", "bfloat16"]
        if features.get("fp16_arith"):
            return ["float32", "float16"]
    return ["float32"]


def choose_cpus(count: int) -> list[int]:
    """CPUs that this process may use. Each core gives one before any gives a second hyperthread."""
    firsts: dict[str, int] = {}
    allowed = sorted(os.sched_getaffinity(0))
    for cpu in allowed:
        siblings = CPUS / f"cpu{cpu}/topology/thread_siblings_list"
        firsts.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(dict.fromkeys([*firsts.values(), *allowed]))[:count]
