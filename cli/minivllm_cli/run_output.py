"""What `minivllm run` prints as it goes, and what it records."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from minivllm import RequestOutput, StreamChunk
from minivllm.utils.progress import progress
from minivllm_reports.document import visible

LEAST_LOGPROB = -9999.0  # JSON has no minus infinity.


def ids_as_text(chunk: StreamChunk) -> str:
    return "".join(f"{token} " for token in chunk.token_ids)


def follow(
    chunks: Iterable[StreamChunk],
    counts: list[int],
    as_text: Callable[[StreamChunk], str],
    show: bool,
) -> tuple[list[RequestOutput], float]:
    """All prompts run together. They are shown in order, so a later one's text waits its turn."""
    outputs: dict[int, RequestOutput] = {}
    *firsts, count = accumulate(counts, initial=0)  # Each prompt's first sample, among all.
    unshown = [""] * count
    finished: set[int] = set()
    current, first_token = 0, 0.0
    # Text in a pipe may still reach the terminal, where a bar would erase it.
    unseen = not show or stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    with progress("Generating", enabled=unseen) as report:
        for chunk in chunks:
            first_token = first_token or time.perf_counter()
            outputs[chunk.index] = chunk.output
            place = firsts[chunk.index] + chunk.sample
            unshown[place] += as_text(chunk)
            if chunk.finish_reason:
                finished.add(place)
                unshown[place] += "\n" if place == count - 1 else "\n\n"
            while show and current < count:
                print(visible(unshown[current]), end="", flush=True)
                unshown[current] = ""
                if current not in finished:
                    break
                current += 1
            report(len(finished), count)
    return [outputs[index] for index in range(len(counts))], first_token


def speed(outputs: list[RequestOutput], ttft: float, duration: float) -> dict[str, float]:
    made = sum(len(one.token_ids) for output in outputs for one in output.outputs)
    return {
        "duration": duration,
        "total_input_tokens": sum(len(output.prompt_token_ids) for output in outputs),
        "total_output_tokens": made,
        "output_throughput": made / duration,
        "ttft_ms": 1000 * ttft,
    }


def describe(output: RequestOutput, params: dict[str, Any]) -> list[dict[str, Any]]:
    def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            key: max(value, LEAST_LOGPROB)
            if isinstance(value, float) and key == "logprob"
            else value
            for key, value in pairs
        }

    fields = asdict(output, dict_factory=finite)
    completions = fields.pop("outputs")
    del fields["finished"]
    return [fields | completion | {"sampling": params} for completion in completions]
