"""Times `minivllm memdiff` on snapshots of growing size, shaped as PyTorch writes them."""

import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def snapshot(num_allocations: int) -> bytes:
    rng = random.Random(0)
    # One frame in four is Python's, and the others are native.
    frames = [
        {"filename": f"/app/m{i % 40}.py" if i % 4 == 0 else "??", "line": i, "name": f"f{i % 90}"}
        for i in range(1000)
    ]
    stacks = [rng.sample(frames, 60) for _ in range(2000)]
    events = []
    for index in range(num_allocations):
        block = {"addr": (1 << 40) + 512 * index, "size": rng.randrange(1 << 24), "stream": 0}
        for action in ("alloc", "free_requested", "free_completed"):
            events.append({"action": action, **block, "frames": list(rng.choice(stacks))})
    return pickle.dumps({"segments": [], "device_traces": [events]})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for num_allocations in (33_000, 110_000, 330_000):
            data = snapshot(num_allocations)
            for name in ("before.pkl", "after.pkl"):
                Path(folder, name).write_bytes(data)
            start = time.perf_counter()
            command = [sys.executable, "-m", "minivllm_cli", "memdiff", folder]
            subprocess.run(command, check=True, capture_output=True)
            print(f"Two files of {len(data) / 1e6:.0f} MB: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
