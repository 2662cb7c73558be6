"""Measures the profiler's overhead on its worst case, the decode steps of one stream."""

import statistics
import time
import timeit
from typing import Annotated

import typer

from minivllm import LLM, EngineConfig, SamplingParams, profile
from minivllm.core.observer import Observer
from minivllm_bench.stats.intervals import paired_ratio

STEPS_PER_RUN = 8
HOOKS_PER_STEP = 6


def main(model: Annotated[str, typer.Argument()] = EngineConfig.model, rounds: int = 100) -> None:
    llm = LLM(model)
    params = SamplingParams(max_tokens=STEPS_PER_RUN, ignore_eos=True)

    def run() -> float:
        start = time.perf_counter()
        llm.generate({"prompt_token_ids": [1]}, params)
        return time.perf_counter() - start

    with profile(llm) as first:
        run()
    off, on, covered, reported = [], [], [], []
    for _ in range(rounds):
        run()  # This wakes the threads, which slept while the last profile was added up.
        before = run()
        with profile(llm, limits=first.record["limits"]) as result:
            on.append(run())
        run()
        off.append((before + run()) / 2)
        covered.append(sum(result.record["phases"].values()) / on[-1])
        reported.append(result.record["overhead"]["share"])

    cost, low, high = (f"{ratio - 1:+.1%}" for ratio in paired_ratio(off, on))
    hook = timeit.Timer("with observer.phase('sample'): pass", globals={"observer": Observer()})
    hook_seconds = min(hook.repeat(number=10**5)) / 10**5
    step_seconds = statistics.median(off) / STEPS_PER_RUN
    print(f"{llm.backend}; a step takes {1000 * step_seconds:.1f} ms")
    print(f"On:  {cost} ({low} to {high}); the profiler reports {statistics.median(reported):.1%}")
    print(f"Off: {HOOKS_PER_STEP * hook_seconds / step_seconds:.3%} of a step is in empty hooks")
    print(f"The phases cover {statistics.median(covered):.1%} of the wall time")


if __name__ == "__main__":
    typer.run(main)
