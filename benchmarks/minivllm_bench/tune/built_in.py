"""Made-up chat traffic, for a first look with no trace at hand."""

import itertools

import numpy as np

from minivllm_bench.workloads.traces import Trace

REQUESTS, CONVERSATIONS = 1000, 1000
SYSTEM_PROMPTS, PREFIX_BLOCK = 20, 64
_ADVICE = "Give --trace FILE for figures about your own traffic."


def _lengths(random: np.random.Generator, median: int, spread: float, count: int) -> np.ndarray:
    return np.clip(
        random.lognormal(np.log(median), spread, count), 4, 4 * median * 2**spread
    ).astype(np.int64)


def chat(seed: int) -> Trace:
    random = np.random.default_rng(seed % 2**64)
    inputs, outputs = _lengths(random, 96, 1.0, REQUESTS), _lengths(random, 96, 0.7, REQUESTS)
    note = f"Using a built-in chat-like distribution: log-normal, about 96 in and 96 out. {_ADVICE}"
    return Trace("built-in", "chat-like", inputs, outputs, notes=[note])


def conversations(seed: int) -> Trace:
    """Each turn repeats the turns before it, after one of a few system prompts."""
    random, ids, turns = np.random.default_rng(seed % 2**64), itertools.count(), []
    systems = [[next(ids) for _ in range(random.integers(1, 9))] for _ in range(SYSTEM_PROMPTS)]
    for start in range(CONVERSATIONS):
        blocks, time = systems[min(random.zipf(1.5), SYSTEM_PROMPTS) - 1], float(start)
        for _ in range(min(random.geometric(0.3), 12)):
            blocks = blocks + [next(ids) for _ in range(random.integers(1, 6))]
            turns.append((time, blocks))
            time += random.lognormal(np.log(30), 1.0)
    prefix_ids = [blocks for _, blocks in sorted(turns)]
    return Trace(
        "built-in",
        "conversations",
        np.array([len(blocks) * PREFIX_BLOCK + 1 for blocks in prefix_ids]),
        _lengths(random, 96, 0.7, len(turns)),
        prefix_ids=prefix_ids,
        prefix_block=PREFIX_BLOCK,
        notes=[f"Using built-in conversations that share system prompts and turns. {_ADVICE}"],
    )
