"""The CPU time and memory of a process with all its descendants. Standard library only.

They are read from /proc. Without it, only the calling process is counted.
"""

from __future__ import annotations

import os
import re
import resource
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

IDLE_CHECK_SECONDS = 0.05
MAX_IDLE_CHECKS = 60
SPIN_CHECK_SECONDS = 0.0005
MAX_SPIN_SECONDS = 0.25  # Intel's OpenMP spins longest, for 0.2 s.

# One mapping in smaps: its offset, device and inode, then its resident and anonymous KiB.
_MAPPING = re.compile(
    r"^\w+-\w+ \S+ (\w+ \S+ \d+).*?^Rss: +(\d+).*?^Anonymous: +(\d+)", re.M | re.S
)


def own_tree() -> list[int]:
    """The ids of this process and of its descendants."""
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        # The command's name comes before the parent's id, and may hold any character.
        if fields := _read(int(folder.name), "stat").rpartition(")")[2].split():
            children[int(fields[1])].append(int(folder.name))
    pids = [os.getpid()]
    for pid in pids:
        pids += children[pid]
    return pids


def cpu_nanoseconds(pids: Sequence[int]) -> Counter[int]:
    times: Counter[int] = Counter()
    for pid in pids:
        # This is Linux's clock_getcpuclockid, which is finer than the ticks in /proc.
        clock = time.CLOCK_PROCESS_CPUTIME_ID if pid == os.getpid() else ~pid << 3 | 2
        with suppress(OSError):  # The process has ended.
            times[pid] = time.clock_gettime_ns(clock)
    return times


def core_wait_seconds(pids: Sequence[int]) -> float:
    """The time for which these processes' threads were ready to run, and had no core."""
    tasks = [(pid, task.name) for pid in pids for task in Path(f"/proc/{pid}/task").glob("*")]
    counters = (_read(pid, f"task/{thread}/schedstat").split() for pid, thread in tasks)
    return sum(int(fields[1]) for fields in counters if fields) / 1e9


def wait_until_idle(pids: Sequence[int]) -> None:
    """Threads spin for a while after their work, and would slow whatever is timed next."""
    for _ in range(MAX_IDLE_CHECKS):
        before = cpu_nanoseconds(pids)
        time.sleep(IDLE_CHECK_SECONDS)
        if (cpu_nanoseconds(pids) - before).total() / 1e9 < 0.1 * IDLE_CHECK_SECONDS:
            return


def wait_for_own_threads() -> None:
    """As `wait_until_idle`, for this process. It reads threads' states, and so is quick."""
    me = str(threading.get_native_id())
    others = [task.name for task in Path("/proc/self/task").glob("*") if task.name != me]
    deadline = time.monotonic() + MAX_SPIN_SECONDS
    for thread in others:
        while ") R " in _read(os.getpid(), f"task/{thread}/stat") and time.monotonic() < deadline:
            time.sleep(SPIN_CHECK_SECONDS)


def torch_on_gpu() -> Any:
    torch: Any = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def wait_for_gpu() -> None:
    if torch := torch_on_gpu():
        torch.cuda.synchronize()


def reset_peak_memory(pids: Sequence[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets VmHWM, the peak RSS.


def peak_memory(pids: Sequence[int]) -> int:
    """The sum of the processes' peak resident bytes, with shared pages counted once."""
    peaks = sum(_kibibytes(_read(pid, "status"), "VmHWM") for pid in pids)
    if not peaks:  # On Linux, getrusage would count the process that started this one.
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return 1024 * (peaks - (_repeated_kibibytes(pids) if len(pids) > 1 else 0))


def _repeated_kibibytes(pids: Sequence[int]) -> int:
    """How much the sum of resident sizes overstates.

    PSS would also divide a library's pages among other programs, such as the engine beside this
    one. So a mapped file, or shared memory, counts as in the process that holds most of it.
    """
    repeated = 0
    largest: Counter[str] = Counter()
    for pid in pids:
        mapped: Counter[str] = Counter()
        for place, resident, anonymous in _MAPPING.findall(_read(pid, "smaps")):
            mapped[place] += int(resident) - int(anonymous)
        repeated += (mapped & largest).total()
        largest |= mapped
        # Only a fork shares anonymous pages, so their PSS is divided within the tree.
        totals = _read(pid, "smaps_rollup")
        if proportional := _kibibytes(totals, "Pss_Anon"):
            repeated += _kibibytes(totals, "Anonymous") - proportional
    return repeated


def _kibibytes(text: str, field: str) -> int:
    match = re.search(rf"^{field}:\s+(\d+)", text, re.M)
    return int(match[1]) if match else 0


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""
