"""Runs the tests' planted leaks as unedited scripts through `record` and `memdiff`.

It also times the search for holders.
"""

import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PLANTED = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/leaks.py"))
MINIVLLM = str(Path(sys.executable).with_name("minivllm"))
STEPS = 100


def record_and_compare(code: str, leak: bool) -> dict[str, Any]:
    # A gate does not judge a snapshot with nothing in it, and a real program has its weights.
    loop = f"weights = torch.ones(9)\nfor i in range({STEPS}):\n    step(i)\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(f"{PLANTED['START']}LEAK = {leak}{code}{loop}")
        record = [MINIVLLM, "record", "-o", "out", "--every", "60s", "--"]
        memdiff = [MINIVLLM, "memdiff", "out", "--max-growth", "1MiB", "--output-json", "out.json"]
        subprocess.run([*record, sys.executable, "train.py"], cwd=folder, capture_output=True)
        subprocess.run(memdiff, cwd=folder, capture_output=True)
        return json.loads(Path(folder, "out.json").read_text())


def planted_leaks() -> None:
    for name, (code, chain) in PLANTED["LEAKS"].items():
        leaky, clean = (record_and_compare(code, leak) for leak in (True, False))
        held_by = leaky["sites"][0].get("held_by", "")
        is_right = held_by == chain.replace("of 5", f"of {STEPS}")
        verdict = "as planted" if is_right else "NOT as planted"
        print(f"{name}: {leaky['outcome']}, and {clean['outcome']} when clean. Held {verdict} by")
        print(f"  {held_by}", flush=True)


def search_time() -> None:
    import torch

    from minivllm.snapshots.buffers import segment
    from minivllm.snapshots.holders import describe

    def timed(what: str, tensors: list[torch.Tensor], **options: Any) -> None:
        segments = [segment(tensor.data_ptr(), tensor.nbytes, []) for tensor in tensors]
        began = time.thread_time()
        found = describe({"segments": segments, "device_traces": [[]]}, **options)
        note = ", and gave up" if found["search_gave_up"] else ""
        print(f"The search of {what} took {time.thread_time() - began:.2f} s of CPU time{note}.")

    torch.optim.SGD([torch.ones(1)])  # It imports as much as a training script does.
    timed("1,000 tensors", [torch.ones(8) for _ in range(1000)])
    timed("all libraries too", [torch.ones(8) for _ in range(1000)], count_arrays=True)
    timed("50,000 tensors", [torch.ones(8) for _ in range(50_000)])
    data = [[index] for index in range(5_000_000)]
    timed(f"1,000 tensors and {len(data):,} lists", [torch.ones(8) for _ in range(1000)])


if __name__ == "__main__":
    planted_leaks()
    search_time()
