"""Times `minivllm memdiff` on snapshots of growing size, shaped as PyTorch writes them."""

import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def snapshot(allocations: int) -> bytes:
    draw = random.Random(0)
    frames = [
        {"filename": f"/app/m{i % 40}.py" if i % 4 == 0 else "??", "line": i, "name": f"f{i % 90}"}
        for i in range(1000)
    ]
    stacks = [draw.sample(frames, 60) for _ in range(2000)]
    events = []
    for index in range(allocations):
        place = {"addr": (1 << 40) + 512 * index, "size": draw.randrange(1 << 24), "stream": 0}
        for action in ("alloc", "free_requested", "free_completed"):
            events.append({"action": action, **place, "frames": list(draw.choice(stacks))})
    return pickle.dumps({"segments": [], "device_traces": [events]})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pkl")
        for allocations in (33_000, 110_000, 330_000):
            megabytes = path.write_bytes(snapshot(allocations)) / 1e6
            start = time.perf_counter()
            command = [sys.executable, "-m", "minivllm_cli", "memdiff", path, path]
            subprocess.run(command, check=True, capture_output=True)
            print(
                f"Two files of {megabytes:.0f} MB: {time.perf_counter() - start:.1f} s", flush=True
            )


if __name__ == "__main__":
    main()
