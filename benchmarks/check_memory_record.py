"""Measures what `minivllm record` costs a small training loop, with its snapshots and start-up."""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = """
import sys, time, torch
from torch import nn

torch.set_num_threads(1)
width, batch, steps = map(int, sys.argv[1:4])
layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
model = nn.Sequential(*layers, nn.Linear(width, 10))
optimizer = getattr(torch.optim, sys.argv[4])(model.parameters(), lr=1e-3)
start = time.process_time()
for _ in range(steps):
    inputs, targets = torch.randn(batch, width), torch.randint(10, (batch,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()
print(time.process_time() - start)
"""
LOOPS = [("64", "32", "20000", "SGD"), ("256", "64", "6000", "Adam")]


def cpu_seconds(command: list[str]) -> tuple[float, float]:
    """Of the whole command, and of the loop alone."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    loop = float(subprocess.run(command, check=True, capture_output=True).stdout)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, loop


def overhead(loop: tuple[str, ...], flags: list[str], rounds: int) -> None:
    plain, recorded = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "train.py")
            script.write_text(TRAIN)
            train = [sys.executable, str(script), *loop]
            record = [sys.executable, "-m", "minivllm_cli", "record", "-o", folder, *flags, "--"]
            plain.append(cpu_seconds(train))
            recorded.append(cpu_seconds([*record, *train]))
    print("Width {}, batch {}, {} steps of {}:".format(*loop))
    for index, name in enumerate(("whole command", "loop")):
        before, after = (
            statistics.median(run[index] for run in side) for side in (plain, recorded)
        )
        change = after / before - 1
        print(f"  {name}: {before:.2f} s of CPU time, {after:.2f} s recorded ({change:+.0%})")


if __name__ == "__main__":
    for loop in LOOPS:
        overhead(loop, flags=sys.argv[1:], rounds=1)
