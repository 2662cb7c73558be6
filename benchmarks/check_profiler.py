"""Measures what the profiler costs, and how much of a run its phases account for.

Decode steps of one stream are its worst case. Short runs with it on and off take turns.
"""

import statistics
import sys
import time
import timeit

from minivllm import LLM, SamplingParams, profile
from minivllm.core.observer import Observer
from minivllm_bench.stats.intervals import paired_ratio

PAIRS, STEPS = 100, 8
HOOKS_PER_STEP = 6


def main() -> None:
    llm = LLM(*sys.argv[1:])
    params = SamplingParams(max_tokens=STEPS, ignore_eos=True)

    def run() -> float:
        start = time.perf_counter()
        llm.generate({"prompt_token_ids": [1]}, params)
        return time.perf_counter() - start

    with profile(llm) as first:
        run()
    off, on, covered, stated = [], [], [], []
    for _ in range(PAIRS):
        run()  # Wakes the threads, which slept while the last profile was added up.
        before = run()
        with profile(llm, limits=first.record["limits"]) as result:
            on.append(run())
        run()
        off.append((before + run()) / 2)
        covered.append(sum(result.record["phases"].values()) / on[-1])
        stated.append(result.record["overhead"]["share"])

    cost = [f"{ratio - 1:+.1%}" for ratio in paired_ratio(off, on)]
    hook = min(timeit.repeat("with o.phase(''): pass", globals={"o": Observer()}, number=10**5))
    step = statistics.median(off) / STEPS
    print(f"{llm.backend}; a step takes {1000 * step:.1f} ms")
    print("On:  {} ({} to {})".format(*cost), f"| it states {statistics.median(stated):.1%}")
    print(f"Off: {HOOKS_PER_STEP * hook / 10**5 / step:.3%} of a step is in hooks that do nothing")
    print(f"The phases cover {statistics.median(covered):.1%} of the wall time")


if __name__ == "__main__":
    main()
