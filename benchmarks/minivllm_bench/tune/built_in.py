"""Synthetic chat traffic, for a user who has no trace at hand."""

import itertools

import numpy as np

from minivllm_bench.workloads.traces import Trace

NUM_CHATS = 1000
NUM_SYSTEM_PROMPTS = 20
MAX_TURNS = 12
PREFIX_BLOCK = 64  # Tokens that each prefix id stands for.
_ADVICE = "Give --trace FILE to tune for your own traffic."


def chat(seed: int) -> Trace:
    """Independent requests, which share no prefix."""
    rng = np.random.default_rng(seed % 2**64)
    input_lens = _lengths(rng, NUM_CHATS, sigma=1.0)
    output_lens = _lengths(rng, NUM_CHATS, sigma=0.7)
    note = f"Using built-in chat traffic: log-normal, about 96 tokens in and 96 out. {_ADVICE}"
    return Trace("built-in", "chat-like", input_lens, output_lens, notes=[note])


def conversations(seed: int) -> Trace:
    """Each turn's prompt is one of a few system prompts, the turns before it, and new tokens."""
    rng = np.random.default_rng(seed % 2**64)
    new_id = itertools.count()
    systems = [[next(new_id) for _ in range(rng.integers(1, 9))] for _ in range(NUM_SYSTEM_PROMPTS)]
    turns = []
    for chat_index in range(NUM_CHATS):
        ids = systems[min(rng.zipf(1.5), NUM_SYSTEM_PROMPTS) - 1]
        arrival = float(chat_index)
        for _ in range(min(rng.geometric(0.3), MAX_TURNS)):
            ids = ids + [next(new_id) for _ in range(rng.integers(1, 6))]
            turns.append((arrival, ids))
            arrival += rng.lognormal(np.log(30), 1.0)
    prefix_ids = [ids for _, ids in sorted(turns)]
    return Trace(
        name="built-in",
        format="conversations",
        input_lens=np.array([len(ids) * PREFIX_BLOCK + 1 for ids in prefix_ids]),
        output_lens=_lengths(rng, len(turns), sigma=0.7),
        prefix_ids=prefix_ids,
        prefix_block=PREFIX_BLOCK,
        notes=[f"Using built-in conversations that share system prompts and turns. {_ADVICE}"],
    )


def _lengths(rng: np.random.Generator, count: int, sigma: float, median: int = 96) -> np.ndarray:
    lengths = rng.lognormal(np.log(median), sigma, count)
    return np.clip(lengths, 4, 4 * median * 2**sigma).astype(np.int64)
