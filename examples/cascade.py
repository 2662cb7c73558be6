"""Answers with a small model, and passes the answers that it is unsure of to a larger one.

python examples/cascade.py SMALL LARGE "What is the capital of France?" "Who wrote Middlemarch?"
"""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from minivllm import LLM, CompletionOutput, SamplingParams


class Answer(NamedTuple):
    text: str
    model: str
    confidence: float  # The small model's, whichever answered.


def confidence(output: CompletionOutput) -> float:
    """The geometric mean of its tokens' probabilities."""
    return math.exp((output.cumulative_logprob or 0) / len(output.token_ids))


def cascade(small: LLM, large: LLM, questions: list[str], threshold: float = 0.7) -> list[Answer]:
    params = SamplingParams(temperature=0, max_tokens=64, logprobs=0)
    prompts = [{"messages": [{"role": "user", "content": text}]} for text in questions]
    answers = [
        Answer(one.outputs[0].text, small.config.model, confidence(one.outputs[0]))
        for one in small.generate(prompts, params)
    ]
    unsure = [index for index, answer in enumerate(answers) if answer.confidence < threshold]
    for index, output in zip(
        unsure, large.generate([prompts[i] for i in unsure], params), strict=True
    ):
        answers[index] = answers[index]._replace(
            text=output.outputs[0].text, model=large.config.model
        )
    return answers


if __name__ == "__main__":
    # On a GPU, each would otherwise take most of the card for its KV pool.
    with (
        LLM(sys.argv[1], kv_cache_memory="1GiB") as small,
        LLM(sys.argv[2], kv_cache_memory="1GiB") as large,
    ):
        for answer in cascade(small, large, sys.argv[3:]):
            print(f"[{answer.model}, {answer.confidence:.2f}] {answer.text!r}")
