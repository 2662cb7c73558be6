"""From options to requests: their lengths, their tokens and when they arrive."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.sampling_params import SamplingParams
from minivllm.text.prompt_file import MAX_PROMPT_FILE_BYTES, PromptEntry, parse_prompts
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.files import read_text
from minivllm_bench.driver.loop import Job
from minivllm_bench.workloads.options import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, WorkloadOptions
from minivllm_bench.workloads.traces import Trace, read_trace

MAX_RUN_TOKENS = 200_000_000  # Prompts are held in memory as lists.

# Each use of the seed draws from a stream of its own, so that no option disturbs another's draws.
_INPUTS, _OUTPUTS, _GAPS, _TOKENS, _PREFIXES = range(5)


def _random(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng([number % 2**64 for number in (seed, *stream)])


@dataclass(frozen=True)
class Workload:
    options: WorkloadOptions
    seed: int
    requests: Trace
    source: dict[str, Any] | None  # The whole file that the requests were taken from.
    scaled: int
    clipped: int

    @property
    def longest(self) -> int:
        return int((self.requests.input_lens + self.requests.output_lens).max())

    def check_fits(self, max_len: int) -> None:
        totals = self.requests.input_lens + self.requests.output_lens
        if over := int((totals > max_len).sum()):
            raise InputError(
                f"{over:,} of {len(totals):,} requests are past the limit of {max_len:,} tokens "
                f"(max_model_len, or the KV pool); the longest has {self.longest:,}. "
                "Shorten them, or add --clip-lengths or --scale-lengths."
            )

    def jobs(self, vocab_size: int) -> list[Job]:
        requests = self.requests
        if (total := int(requests.input_lens.sum())) > MAX_RUN_TOKENS:
            raise InputError(
                f"The prompts hold {total:,} tokens and one run takes {MAX_RUN_TOKENS:,}. "
                "Lower --num-prompts."
            )
        random = _random(self.seed, _TOKENS)
        arrivals = (
            [0.0] * len(requests) if requests.arrivals is None else requests.arrivals.tolist()
        )
        jobs = []
        for row, length in enumerate(requests.input_lens.tolist()):
            known = requests.prompts[row] if requests.prompts else self._prefix(row, vocab_size)
            if known and max(known) >= vocab_size:
                raise InputError(
                    f"{requests.name}: token id {max(known)} is outside the vocabulary."
                )
            rest = random.integers(vocab_size, size=max(0, length - len(known))).tolist()
            jobs.append(Job(known[:length] + rest, int(requests.output_lens[row]), arrivals[row]))
        return jobs

    def _prefix(self, row: int, vocab_size: int) -> list[int]:
        tokens: list[int] = []
        requests = self.requests
        for count, block in enumerate(requests.prefix_ids[row] if requests.prefix_ids else (), 1):
            if len(tokens) >= requests.input_lens[row]:
                break
            size = round(count * requests.prefix_block) - len(tokens)
            tokens += _random(self.seed, _PREFIXES, block).integers(vocab_size, size=size).tolist()
        return tokens

    def describe(self) -> dict[str, Any]:
        """For the record. Workloads with one fingerprint ask the same work of an engine."""
        requests = self.requests
        timed = requests.arrivals is not None and requests.arrivals.any()
        shape = {
            "input_lens": requests.input_lens.tolist(),
            "output_lens": requests.output_lens.tolist(),
            "arrivals": np.round(requests.arrivals, 6).tolist() if timed else None,  # type: ignore[arg-type]
            "prefix_ids": requests.prefix_ids,
            "prefix_block": float(requests.prefix_block),
            "max_concurrency": self.options.max_concurrency,
        }
        digest = hashlib.sha256(json.dumps([shape, requests.prompts]).encode()).hexdigest()
        return {
            **requests.summary(),
            "fingerprint": digest[:16],
            "seed": self.seed,
            "options": asdict(self.options),
            "source": self.source,
            "scaled_requests": self.scaled,
            "clipped_requests": self.clipped,
            "notes": requests.notes,
            **shape,
        }


class Source:
    """Reads the workload's file at once, so that a mistake in it is found before a model loads."""

    def __init__(
        self, options: WorkloadOptions, model: str, seed: int, file: Trace | None = None
    ) -> None:
        """`file` stands in for the options' own source of requests."""
        self._options, self._model, self._seed = options, model, seed
        self._file = file
        if file:
            return
        if options.trace:
            self._file = read_trace(
                Path(options.trace), lambda text: self._tokenizer.encode(text, False)
            )
            if options.trace_times and self._file.arrivals is None:
                raise InputError(
                    f"--trace-times has nothing to replay. {self._file.why_no_arrivals}"
                )
        elif options.prompts:
            self._file = self._read_prompts(options.prompts)

    def workload(self, default_count: int, max_len: int) -> Workload:
        options = self._options
        count = (
            len(self._file or ())
            if options.num_prompts == "all"
            else int(options.num_prompts or default_count)
        )
        requests = self._first(self._file, count) if self._file else self._synthetic(count)
        scaled = _scale(requests, options.scale_lengths)
        clipped = _clip(scaled, max_len) if options.clip_lengths else scaled
        source = self._file and {
            "file": self._file.name,
            "format": self._file.format,
            **self._file.summary(),
        }
        timed = replace(clipped, arrivals=self._arrivals(clipped))
        if options.burstiness != 1 and not options.request_rate:
            timed = replace(timed, notes=[*timed.notes, "--burstiness does nothing with no rate."])
        return Workload(
            options,
            self._seed,
            timed,
            source or None,
            _changed(requests, scaled),
            _changed(scaled, clipped),
        )

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _first(self, file: Trace, count: int) -> Trace:
        notes, order = list(file.notes), np.arange(len(file))
        if self._options.trace_times and file.arrivals is not None:
            order = np.argsort(file.arrivals, kind="stable")
        if count < len(file):
            notes.append(
                f"Took the first {count:,} of {len(file):,} requests; --num-prompts all takes all."
            )
        elif count > len(file) and self._options.num_prompts:
            notes.append(f"The file has only {len(file):,} of the {count:,} requests asked for.")
        return replace(file.take(order[:count]), notes=notes)

    def _synthetic(self, count: int) -> Trace:
        options = self._options
        inputs = self._draw(_INPUTS, options.input_len or DEFAULT_INPUT_LEN, count)
        outputs = self._draw(_OUTPUTS, options.output_len or DEFAULT_OUTPUT_LEN, count)
        ids = [[row % options.num_prefixes] for row in range(count)] if options.prefix_len else None
        return Trace("", "random", inputs, outputs, prefix_ids=ids, prefix_block=options.prefix_len)

    def _draw(self, stream: int, ends: tuple[int, int], count: int) -> Any:
        return _random(self._seed, stream).integers(*ends, size=count, endpoint=True)

    def _arrivals(self, requests: Trace) -> Any:
        options = self._options
        if options.trace_times and requests.arrivals is not None:
            return (requests.arrivals - requests.arrivals[0]) / options.trace_speed
        return random_arrivals(options, self._seed, len(requests))

    def _read_prompts(self, name: str) -> Trace:
        entries = parse_prompts(read_text(Path(name), MAX_PROMPT_FILE_BYTES), name)
        outputs = self._draw(_OUTPUTS, self._options.output_len or DEFAULT_OUTPUT_LEN, len(entries))
        prompts = []
        for row, entry in enumerate(entries):
            try:
                prompts.append(self._encode(entry))
                if "max_tokens" in entry.sampling and not self._options.output_len:
                    outputs[row] = SamplingParams(
                        max_tokens=entry.sampling["max_tokens"]
                    ).max_tokens
            except ValueError as error:
                raise InputError(f"{entry.where}: {error}") from None
        return Trace(name, "prompts", np.array(list(map(len, prompts))), outputs, prompts=prompts)

    def _encode(self, entry: PromptEntry) -> list[int]:
        match entry.prompt:
            case {"prompt": str(text)}:
                return self._tokenizer.encode(text)
            case {"messages": messages}:
                return self._tokenizer.encode_chat(messages, add_generation_prompt=True)[1]
            case {"prompt_token_ids": [_, *_] as ids} if all(
                type(i) is int and i >= 0 for i in ids
            ):
                return list(ids)
        raise InputError("The prompt must be text, messages, or a list of token ids.")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        checkpoint = Checkpoint(self._model)
        if not checkpoint.has_tokenizer:
            raise InputError(
                f"{self._model} has no tokenizer for this text. Give lengths or token ids."
            )
        return Tokenizer(checkpoint.folder)


def random_arrivals(options: WorkloadOptions, seed: int, count: int) -> Any:
    if not options.request_rate or count == 1:
        return None
    gaps = _random(seed, _GAPS).gamma(options.burstiness, size=count - 1) + 1e-300
    # Scaled to the exact mean, or a short run's load would depend on its seed.
    return np.cumsum([0, *(gaps / gaps.mean() / options.request_rate)])


def _scale(requests: Trace, factor: float) -> Trace:
    if factor == 1:
        return requests
    inputs, outputs = (
        np.maximum(1, np.rint(lengths * factor)).astype(np.int64)
        for lengths in (requests.input_lens, requests.output_lens)
    )
    return replace(
        requests,
        input_lens=inputs,
        output_lens=outputs,
        prefix_block=requests.prefix_block * factor,
    )


def _clip(requests: Trace, max_len: int) -> Trace:
    """The prompt gives way first, down to half the limit. It keeps its start."""
    inputs = np.minimum(
        requests.input_lens, np.maximum(max_len - requests.output_lens, max_len // 2)
    )
    return replace(
        requests, input_lens=inputs, output_lens=np.minimum(requests.output_lens, max_len - inputs)
    )


def _changed(before: Trace, after: Trace) -> int:
    return int(
        ((before.input_lens != after.input_lens) | (before.output_lens != after.output_lens)).sum()
    )
