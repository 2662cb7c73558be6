"""Embeddings and reranking beside sentence-transformers: agreement, and texts a second.

Both run at their defaults, in turns, on sentences and paragraphs of Python's own manual. Other
arguments are engine options, such as arithmetic=float32.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from minivllm import LLM

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does an exception leave a loop?"
NUM_TEXTS = 256
NUM_WARMUP = 32
ROUNDS = 3

Run = Callable[[list[str]], Any]


def mixed_texts() -> list[str]:
    """Lengths are log-uniform from 4 to 200 words, as from queries to passages."""
    words = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]
    draw = random.Random(0)
    starts = [draw.randrange(len(words) - 200) for _ in range(NUM_TEXTS)]
    return [" ".join(words[start : start + round(4 * 50 ** draw.random())]) for start in starts]


def race(name: str, texts: list[str], ours: Run, theirs: Run) -> tuple[Any, Any]:
    """Prints the speeds, and returns the two results."""
    results = {run: run(texts[:NUM_WARMUP]) for run in (ours, theirs)}
    seconds: dict[Run, list[float]] = {ours: [], theirs: []}
    for turn in range(ROUNDS):
        for run in (ours, theirs) if turn % 2 else (theirs, ours):
            time.sleep(0.3)  # The other's threads stop spinning.
            start = time.perf_counter()
            results[run] = run(texts)
            seconds[run].append(time.perf_counter() - start)
    own, other = (NUM_TEXTS / statistics.median(seconds[run]) for run in (ours, theirs))
    ratios = np.divide(seconds[theirs], seconds[ours])
    print(
        f"{name}: {own:.0f} texts/s against {other:.0f}, or {own / other:.2f} times "
        f"({ratios.min():.2f} to {ratios.max():.2f} in {ROUNDS} rounds)"
    )
    return np.array(results[ours]), np.array(results[theirs])


def main() -> None:
    options: dict[str, Any] = dict(argument.split("=") for argument in sys.argv[1:])
    texts = mixed_texts()
    call: dict[str, Any] = {"truncate_prompt_tokens": -1, "use_tqdm": False}

    llm, embedder = LLM(EMBEDDER, **options), SentenceTransformer(EMBEDDER)
    lengths = [len(ids) for ids in embedder.tokenizer(texts, truncation=True)["input_ids"]]
    print(f"{NUM_TEXTS} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all")
    print(llm.backend)
    ours, theirs = race(
        f"embed, in {llm.config.arithmetic}",
        texts,
        lambda texts: [output.outputs.embedding for output in llm.embed(texts, **call)],
        embedder.encode,
    )
    print(f"  lowest cosine {(ours * theirs).sum(axis=1).min():.7f}")

    llm, reranker = LLM(RERANKER, **options), CrossEncoder(RERANKER)
    ours, theirs = race(
        f"rerank, in {llm.config.arithmetic}",
        texts,
        lambda texts: [output.outputs.score for output in llm.score(QUERY, texts, **call)],
        lambda texts: reranker.predict([(QUERY, text) for text in texts]),
    )
    same = (np.argsort(ours) == np.argsort(theirs)).sum()
    print(f"  {same} of {NUM_TEXTS} ranks equal; scores within {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
