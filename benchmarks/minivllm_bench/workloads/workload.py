"""From options to requests: their lengths, their tokens and when they arrive."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.text.tokenizer import Tokenizer
from minivllm_bench.driver.jobs import Job
from minivllm_bench.workloads.options import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, WorkloadOptions
from minivllm_bench.workloads.prompts import read_prompts
from minivllm_bench.workloads.traces import Trace, Units, read_trace

MAX_RUN_TOKENS = 200_000_000  # Prompts are held in memory as lists.

# Each use of the seed draws from a stream of its own, so that no option disturbs another's draws.
_INPUTS, _OUTPUTS, _GAPS, _TOKENS, _PREFIXES = range(5)


def _rng(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng([number % 2**64 for number in (seed, *stream)])


@dataclass(frozen=True)
class Workload:
    options: WorkloadOptions
    seed: int
    requests: Trace
    source: dict[str, Any] | None  # A summary of the whole file that the requests came from.
    scaled: int  # The number of requests that --scale-lengths changed.
    clipped: int  # The number that --clip-lengths changed.

    @property
    def longest(self) -> int:
        return int((self.requests.input_lens + self.requests.output_lens).max())

    def check_fits(self, max_len: int) -> None:
        totals = self.requests.input_lens + self.requests.output_lens
        if num_over := int((totals > max_len).sum()):
            raise InputError(
                f"{num_over:,} of {len(totals):,} requests are past the context length of "
                f"{max_len:,} tokens (max_model_len, or the KV pool); "
                f"the longest has {self.longest:,}. "
                "Shorten them, or add --clip-lengths or --scale-lengths."
            )

    def jobs(self, vocab_size: int) -> list[Job]:
        """Each prompt is its real tokens or its shared prefix, filled up with random tokens."""
        requests = self.requests
        num_tokens = int(requests.input_lens.sum())
        if num_tokens > MAX_RUN_TOKENS:
            raise InputError(
                f"The prompts hold {num_tokens:,} tokens and one run takes {MAX_RUN_TOKENS:,}. "
                "Lower --num-prompts."
            )
        rng = _rng(self.seed, _TOKENS)
        jobs = []
        for row, length in enumerate(requests.input_lens.tolist()):
            start = requests.prompts[row] if requests.prompts else self._prefix(row, vocab_size)
            if start and max(start) >= vocab_size:
                problem = f"token id {max(start)} is outside the vocabulary"
                raise InputError(f"{requests.name}: {problem}.")
            filler = rng.integers(vocab_size, size=max(0, length - len(start))).tolist()
            arrival = 0.0 if requests.arrivals is None else float(requests.arrivals[row])
            jobs.append(Job(start[:length] + filler, int(requests.output_lens[row]), arrival))
        return jobs

    def _prefix(self, row: int, vocab_size: int) -> list[int]:
        """Each prefix id seeds its own tokens, so equal ids give equal tokens."""
        requests = self.requests
        prefix_ids = requests.prefix_ids[row] if requests.prefix_ids else ()
        tokens: list[int] = []
        for num_blocks, prefix_id in enumerate(prefix_ids, 1):
            if len(tokens) >= requests.input_lens[row]:
                break
            size = round(num_blocks * requests.prefix_block) - len(tokens)
            tokens += _rng(self.seed, _PREFIXES, prefix_id).integers(vocab_size, size=size).tolist()
        return tokens

    def describe(self) -> dict[str, Any]:
        """The record's entry. Workloads with one fingerprint ask the same work of an engine."""
        requests = self.requests
        arrivals = np.zeros(1) if requests.arrivals is None else requests.arrivals
        shape = {
            "input_lens": requests.input_lens.tolist(),
            "output_lens": requests.output_lens.tolist(),
            "arrivals": arrivals.round(6).tolist() if arrivals.any() else None,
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


class WorkloadSource:
    """Reads the workload's file at once, so that a mistake in it is found before a model loads."""

    def __init__(
        self,
        options: WorkloadOptions,
        model: EngineConfig | str,
        seed: int,
        file: Trace | None = None,
    ) -> None:
        """`file`, if given, replaces the requests that the options name."""
        self._options = options
        self._model = model
        self._seed = seed
        self._file = file or self._read_file()

    def workload(self, default_count: int, max_len: int) -> Workload:
        options = self._options
        if options.num_prompts == "all":
            count = len(self._file or ())
        else:
            count = int(options.num_prompts or default_count)
        original = self._take_first(self._file, count) if self._file else self._synthetic(count)
        scaled = _scale(original, options.scale_lengths)
        clipped = _clip(scaled, max_len) if options.clip_lengths else scaled
        if options.trace_times and original.arrivals is not None:
            arrivals = (original.arrivals - original.arrivals[0]) / options.trace_speed
        else:
            arrivals = random_arrivals(options, self._seed, len(original))
        notes = list(original.notes)
        if options.burstiness != 1 and not options.request_rate:
            notes.append("--burstiness does nothing without --request-rate.")
        if options.trace_times:
            notes += original.time_notes
        elif original.arrivals is not None:
            notes.append("The trace's times are not used without --trace-times.")
        source = None
        if self._file:
            source = {"file": self._file.name, "format": self._file.format, **self._file.summary()}
        return Workload(
            options=options,
            seed=self._seed,
            requests=replace(clipped, arrivals=arrivals, notes=notes),
            source=source,
            scaled=_num_changed(original, scaled),
            clipped=_num_changed(scaled, clipped),
        )

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _take_first(self, file: Trace, count: int) -> Trace:
        order = np.arange(len(file))
        if self._options.trace_times and file.arrivals is not None:
            order = np.argsort(file.arrivals, kind="stable")
        notes = list(file.notes)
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

    def _draw(self, stream: int, length_range: tuple[int, int], count: int) -> Any:
        return _rng(self._seed, stream).integers(*length_range, size=count, endpoint=True)

    def _read_file(self) -> Trace | None:
        options = self._options
        if options.prompts:
            path = Path(options.prompts)
            file = read_prompts(path, lambda: self._tokenizer, with_lengths=not options.output_len)
        elif options.trace:
            file = self._read_trace(Path(options.trace))
        else:
            return None
        if options.output_len:
            return replace(file, output_lens=self._draw(_OUTPUTS, options.output_len, len(file)))
        return file

    def _read_trace(self, path: Path) -> Trace:
        options = self._options
        trace = read_trace(
            path,
            lambda text: self._tokenizer.encode(text, add_special_tokens=False),
            Units(options.trace_block_size, options.trace_time_unit),
        )
        if options.trace_times and trace.arrivals is None:
            raise InputError(f"--trace-times has nothing to replay. {trace.why_no_arrivals}")
        if options.trace_block_size and not trace.prefix_ids:
            trace.notes.append("--trace-block-size does nothing, since the trace has no hash_ids.")
        return trace

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        model = self._model
        config = model if isinstance(model, EngineConfig) else EngineConfig(model=model)
        try:
            checkpoint = Checkpoint.configured(config)
        except InputError as error:
            need = "Text needs the tokenizer of --model, or of `bench serve --tokenizer`."
            raise InputError(f"{need} {error}") from None
        if not checkpoint.has_tokenizer:
            raise InputError(f"{config.model} has no tokenizer. Give lengths or token ids.")
        return Tokenizer(checkpoint.folder)


def random_arrivals(options: WorkloadOptions, seed: int, count: int) -> Any:
    """Seconds from the start, or None if all requests arrive at once."""
    if not options.request_rate or count == 1:
        return None
    if options.burstiness == "inf":
        return np.arange(count) / options.request_rate
    gaps = _rng(seed, _GAPS).gamma(options.burstiness, size=count - 1) + 1e-300  # Never all zero.
    # Gaps are scaled to the exact mean, or a short run's load would depend on its seed.
    return np.cumsum([0, *(gaps / gaps.mean() / options.request_rate)])


def _scale(requests: Trace, factor: float) -> Trace:
    if factor == 1:
        return requests
    return replace(
        requests,
        input_lens=np.rint(requests.input_lens * factor).clip(min=1).astype(np.int64),
        output_lens=np.rint(requests.output_lens * factor).clip(min=1).astype(np.int64),
        prefix_block=requests.prefix_block * factor,
    )


def _clip(requests: Trace, max_len: int) -> Trace:
    """Cuts the end of the prompt first, down to half the limit, and then the output."""
    max_input_lens = np.maximum(max_len - requests.output_lens, max_len // 2)
    input_lens = np.minimum(requests.input_lens, max_input_lens)
    output_lens = np.minimum(requests.output_lens, max_len - input_lens)
    return replace(requests, input_lens=input_lens, output_lens=output_lens)


def _num_changed(before: Trace, after: Trace) -> int:
    changed = (before.input_lens != after.input_lens) | (before.output_lens != after.output_lens)
    return int(changed.sum())
