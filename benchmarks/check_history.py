"""Counts how often `bench history` places a step, and how often it finds one that is not there.

python benchmarks/check_history.py --seeds 200
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from minivllm.records.metrics import worse_sign
from minivllm.records.record import Record
from minivllm_bench.stats.compare import METRICS
from minivllm_bench.suites.history import run_history

ROOT = Path(__file__).parents[1]
SMALL = ROOT / "tests/release/1/records/bench.throughput-ranks.json"
NOISE = 0.04
KINDS_OF_NOISE = ("shared", "independent", "outliers", "lingering", "two runners")


def write_series(
    folder: Path, source: Path, kind: str, seed: int, num_runs: int, step_at: int
) -> list[Path]:
    """Copies of a record, whose runs take a tenth longer from `step_at` on."""
    rng = random.Random(seed)
    record = json.loads(source.read_text()) | {"baselines": []}
    figures = [record, *(repeat["metrics"] for repeat in record["repeats"])]
    originals = [{name: one[name] for name in METRICS if one.get(name)} for one in figures]
    paths = [folder / f"{index}.json" for index in range(num_runs)]
    noise = 0.0
    for index, path in enumerate(paths):
        kept = 0.5 if kind == "lingering" else 0.0
        noise = kept * noise + (1 - kept**2) ** 0.5 * rng.gauss(0, NOISE)
        slowdown = 1.1 if index >= step_at else 1.0
        if kind == "outliers" and rng.random() < 0.03:
            slowdown *= rng.uniform(1.2, 2)
        if kind == "two runners":
            record["hardware"]["cpu"], pace = rng.choice([("fast", 1.0), ("slow", 1.3)])
            slowdown *= pace
        for name in originals[0]:
            factor = slowdown * (1 + (rng.gauss(0, NOISE) if kind == "independent" else noise))
            for one, original in zip(figures, originals, strict=True):
                one[name] = scaled(original, name, factor)
        record["created"] = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=index)).isoformat()
        path.write_text(json.dumps(record))
    return paths


def scaled(original: Record, name: str, factor: float) -> float:
    if name.endswith("_bytes"):
        return round(original[name] * factor)
    return original[name] * factor ** worse_sign(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--records", type=int, default=5000, help="How many to time.")
    parser.add_argument("--source", type=Path, default=ROOT / "reports/results/cpu-batch.json")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind in KINDS_OF_NOISE if args.seeds else ():
            flat = found = placed = 0
            for seed in range(args.seeds):
                paths = write_series(folder, SMALL, kind, -1 - seed, 60, step_at=60)
                flat += not run_history(paths, None)["change_points"]
                step_at = 10 + seed % 41
                paths = write_series(folder, SMALL, kind, seed, 60, step_at)
                points = run_history(paths, None)["change_points"]
                found += bool(points)
                placed += bool(points) and all(abs(one["index"] - step_at) <= 2 for one in points)
            print(
                f"{kind}: of {args.seeds}, {flat} flat series had no change point, {found} steps "
                f"were found, and {placed} had every change point within two runs",
                flush=True,
            )
        if args.records:
            paths = write_series(folder, args.source, "shared", 0, args.records, args.records // 2)
            command = [sys.executable, "-m", "minivllm_cli", "bench", "history", *paths]
            start = time.perf_counter()
            subprocess.run([*command, "--html", folder / "page.html"], check=True)
            seconds = time.perf_counter() - start
            print(f"{len(paths)} records of {paths[0].stat().st_size // 1000} kB: {seconds:.1f} s")


if __name__ == "__main__":
    main()
