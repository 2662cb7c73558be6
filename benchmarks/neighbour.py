"""A noisy neighbour: a process that computes, streams memory and sleeps, for random stretches.

with neighbour(seed=0):
    ...
"""

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

BUFFER_BYTES = 64 << 20  # Two of them pass any processor's last cache.
STRETCH_SECONDS = (0.05, 3.0)


@contextmanager
def neighbour(seed: int = 0, max_seconds: float = 4 * 3600) -> Iterator[None]:
    """It takes at most one core, and ends with the block, with this process, or on time."""
    arguments = map(str, (seed, max_seconds, os.getpid()))
    with subprocess.Popen([sys.executable, __file__, *arguments]) as process:
        try:
            yield
        finally:
            process.kill()


def make_noise(seed: int, max_seconds: float, parent: int) -> None:
    rng = random.Random(seed)
    source, target = bytearray(b"x") * BUFFER_BYTES, memoryview(bytearray(BUFFER_BYTES))

    def compute() -> None:
        sum(number * number for number in range(20_000))

    def stream() -> None:
        target[:] = source

    def sleep() -> None:
        time.sleep(0.01)

    deadline = time.monotonic() + max_seconds
    while time.monotonic() < deadline and os.getppid() == parent:
        activity = rng.choice([compute, stream, sleep, sleep])
        end = min(deadline, time.monotonic() + rng.uniform(*STRETCH_SECONDS))
        while time.monotonic() < end:
            activity()


if __name__ == "__main__":
    make_noise(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
