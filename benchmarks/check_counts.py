"""Checks that `bench counts` gives equal counts on every run, beside a noisy neighbour.

python benchmarks/check_counts.py --runs 20 -- --request-rate 5
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import Counter

from neighbour import neighbour


def counts(flags: list[str]) -> str:
    command = [sys.executable, "-m", "minivllm_cli", "bench", "counts", *flags]
    run = subprocess.run([*command, "--output-json", "-"], capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return json.dumps(json.loads(run.stdout)["counts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("flags", nargs="*", help="Flags of bench counts, after --.")
    options = parser.parse_args()
    results: Counter[str] = Counter()
    seconds = []
    with neighbour():
        for index in range(options.runs):
            start = time.perf_counter()
            results[counts(options.flags)] += 1
            seconds.append(time.perf_counter() - start)
            print(f"Run {index + 1}: {seconds[-1]:.1f} s, {len(results)} distinct", file=sys.stderr)
    median = statistics.median(seconds)
    print(f"{max(results.values())} equal runs of {options.runs}; the median took {median:.1f} s.")
    sys.exit(len(results) > 1)


if __name__ == "__main__":
    main()
