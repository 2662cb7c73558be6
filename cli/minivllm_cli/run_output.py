"""What `minivllm run` prints as it goes, and what it records."""

import os
import stat
import sys
import time
from collections.abc import Generator, Iterable
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from minivllm.outputs import BeamSearchOutput, CompletionOutput, RequestOutput, StreamChunk
from minivllm.records.record import Record
from minivllm.utils.progress import progress
from minivllm_reports.document import visible

MIN_LOGPROB = -9999.0  # JSON has no minus infinity.


def beams_as_chunks(results: list[BeamSearchOutput]) -> Generator[StreamChunk, None, None]:
    """Each beam becomes one sample of its prompt, in one chunk."""
    for index, result in enumerate(results):
        best = result.sequences[0]
        prompt_tokens = best.tokens[: -len(best.output_tokens)]
        output = RequestOutput(str(index), None, prompt_tokens, outputs=[], finished=True)
        for rank, beam in enumerate(result.sequences):
            text = beam.output_text or ""
            sample = CompletionOutput(rank, text, beam.output_tokens, beam.cum_logprob)
            sample.finish_reason = beam.finish_reason
            output.outputs.append(sample)
            yield StreamChunk(index, text, beam.output_tokens, beam.finish_reason, output, rank)


def collect(
    chunks: Iterable[StreamChunk], num_samples: list[int], show: bool, as_ids: bool
) -> tuple[list[RequestOutput], float]:
    """Returns the outputs, and the time of the first token.

    All samples are generated together but shown in order, so a later one's text waits its turn.
    """
    outputs: dict[int, RequestOutput] = {}
    *first_samples, total = accumulate(num_samples, initial=0)
    pending_text = [""] * total
    finished: set[int] = set()
    current = 0  # The sample that is being shown.
    first_token = 0.0
    # Text in a pipe may still reach the terminal, where a progress bar would erase it.
    has_bar = not show or stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    with progress("Generating", enabled=has_bar, unit="outputs") as report:
        for chunk in chunks:
            first_token = first_token or time.perf_counter()
            outputs[chunk.index] = chunk.output
            sample = first_samples[chunk.index] + chunk.sample
            text = "".join(f"{token} " for token in chunk.token_ids) if as_ids else chunk.text
            if chunk.finish_reason:
                finished.add(sample)
                text += "\n" if sample == total - 1 else "\n\n"
            pending_text[sample] += text
            while show and current < total:
                print(visible(pending_text[current]), end="", flush=True)
                pending_text[current] = ""
                if current not in finished:
                    break
                current += 1
            report(len(finished), total)
    return [outputs[index] for index in sorted(outputs)], first_token


def speed(outputs: list[RequestOutput], ttft: float, duration: float) -> Record:
    num_tokens = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    return {
        "duration": duration,
        "total_input_tokens": sum(len(output.prompt_token_ids) for output in outputs),
        "total_output_tokens": num_tokens,
        "output_throughput": num_tokens / duration,
        "ttft_ms": 1000 * ttft,
    }


def record_rows(output: RequestOutput, params: dict[str, Any]) -> list[Record]:
    """A row for each sample, which repeats the fields of its prompt."""
    fields = asdict(output, dict_factory=_with_finite_logprob)
    samples = fields.pop("outputs")
    del fields["finished"]
    return [fields | sample | {"sampling": params} for sample in samples]


def _with_finite_logprob(items: list[tuple[str, Any]]) -> Record:
    return {key: max(value, MIN_LOGPROB) if key == "logprob" else value for key, value in items}


def print_summary(record: Record) -> None:
    tokens = f"{record['total_input_tokens']:,} tokens in, {record['total_output_tokens']:,} out"
    if any(row["finish_reason"] == "length" for row in record["outputs"]):
        tokens += " (cut at the length limit)"
    rate = f"{record['output_throughput']:,.1f} output tok/s"
    latency = f"first token in {record['ttft_ms']:,.0f} ms"
    print(tokens, rate, latency, record["setting"], sep=" | ", file=sys.stderr)
