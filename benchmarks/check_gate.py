"""Counts how often the gate fails a build against itself, and how often it catches a slowdown.

python benchmarks/check_gate.py ab --runs 20 --slowdown 0.03 -- --max-regression 1%
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neighbour import neighbour
from slowdowns import slow_python

WORKLOAD = ["--input-len", "32", "--output-len", "8", "--num-prompts", "4"]
# Each adds between 5% and 40% to a step of the default model.
PLANTED = {"matmul": 1, "attention": 3, "sampling": 1e-3, "scheduler": 1e-3, "detokenising": 2.5e-4}

SHOWN = ("output_throughput", "mean_ttft_ms", "mean_tpot_ms")

Record = dict[str, Any]


def bench(*arguments: str | Path, python: str | Path = sys.executable) -> Record:
    command = [python, "-m", "minivllm_cli", "bench", *arguments, "--output-json", "-"]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode > 1:  # Status 1 is only a failed gate.
        sys.exit(run.stderr)
    return json.loads(run.stdout)


def ab_records(runs: int, python: Path, flags: list[str], folder: Path) -> Iterator[Record]:
    for _ in range(runs):
        yield bench("ab", *WORKLOAD, *flags, "--b", f"python={python}")


def compare_records(runs: int, python: Path, flags: list[str], folder: Path) -> Iterator[Record]:
    before = folder / "before.json"
    after = folder / "after.json"
    for _ in range(runs):
        before.write_text(json.dumps(bench(*WORKLOAD)))
        after.write_text(json.dumps(bench(*WORKLOAD, python=python)))
        yield bench("compare", before, after, *flags)


def count_outcomes(records: Iterator[Record], keep: Path | None) -> None:
    outcomes: Counter[str] = Counter()
    changes = []
    for index, record in enumerate(records):
        if keep:
            (keep / f"{index}.json").write_text(json.dumps(record))
        outcomes[record["outcome"]] += 1
        rows = {row["name"]: row for row in record["metrics"]}
        changes.append(rows["output_throughput"]["change"])
        figures = [_figure(rows[name]) for name in SHOWN]
        print(record["outcome"], *figures, f"{record.get('seconds', 0):.0f} s", flush=True)
    print(f"{dict(outcomes)}; median change in throughput {statistics.median(changes):+.1%}")


def _figure(row: Record) -> str:
    ends = [f"{row[key]:+.1%}" for key in ("low", "high") if row[key] is not None]
    return f"{row['name']} {row['change']:+.1%} ({' to '.join(ends)})"


def name_causes(flags: list[str], folder: Path) -> None:
    for place, size in PLANTED.items():
        [record] = ab_records(1, slow_python(folder / place, place, size), flags, folder)
        first, total = record["causes"][0], record["explained"]
        print(f"{place}: {first['name']}, {first['change']:+.1%} of {total['change']:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mode", choices=["ab", "compare", "causes"])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--slowdown", type=float, default=0, help="a share of each step's time")
    parser.add_argument("--keep", type=Path, help="a folder for the records")
    ours, _, flags = " ".join(sys.argv[1:]).partition(" -- ")
    options = parser.parse_args(ours.split())
    with tempfile.TemporaryDirectory() as scratch, neighbour():
        folder = Path(scratch)
        if options.mode == "causes":
            return name_causes(flags.split(), folder)
        python = Path(sys.executable)
        if options.slowdown:
            python = slow_python(folder, "step", options.slowdown)
        records = ab_records if options.mode == "ab" else compare_records
        count_outcomes(records(options.runs, python, flags.split(), folder), options.keep)


if __name__ == "__main__":
    main()
