"""From options to requests: their lengths, their tokens and when they arrive."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.text.tokenizer import Tokenizer
from minivllm_bench.driver.jobs import Job, Turn
from minivllm_bench.workloads.options import (
    DEFAULT_INPUT_LEN,
    DEFAULT_OUTPUT_LEN,
    SESSION_OPTIONS,
    WorkloadOptions,
)
from minivllm_bench.workloads.prompts import read_prompts, text_encoder
from minivllm_bench.workloads.sessions import adjust_sessions, synthetic_sessions
from minivllm_bench.workloads.streams import Stream, draw_lengths, rng
from minivllm_bench.workloads.traces import Trace, Units, read_trace

MAX_RUN_TOKENS = 200_000_000  # Prompts are held in memory as lists.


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

    @property
    def arrival_times(self) -> list[float]:
        """Of each job."""
        requests = self.requests
        if requests.arrivals is None:
            return [0.0] * requests.num_sessions
        return list(requests.arrivals[requests.first_rows].tolist())

    def check_fits(self, max_len: int) -> None:
        totals = self.requests.input_lens + self.requests.output_lens
        if self.requests.turns is not None and self.longest > max_len:
            num_over = (np.maximum.reduceat(totals, self.requests.first_rows) > max_len).sum()
            raise InputError(
                f"{num_over:,} of {self.requests.num_sessions:,} sessions outgrow the context "
                f"length of {max_len:,} tokens (max_model_len, or the KV pool), from turn "
                f"{self.requests.turns[totals > max_len].min() + 1:,}; the longest reaches "
                f"{self.longest:,}. Lower --turns, or add --clip-lengths or --scale-lengths."
            )
        if num_over := int((totals > max_len).sum()):
            raise InputError(
                f"{num_over:,} of {len(totals):,} requests are past the context length of "
                f"{max_len:,} tokens (max_model_len, or the KV pool); "
                f"the longest has {self.longest:,}. "
                "Shorten them, or add --clip-lengths or --scale-lengths."
            )

    def jobs(self, vocab_size: int) -> list[Job]:
        """One for each session. New tokens are real, or a shared prefix and then random ones."""
        requests = self.requests
        new_lens = requests.new_lens.tolist()
        num_tokens = sum(new_lens)
        if num_tokens > MAX_RUN_TOKENS:
            raise InputError(
                f"The prompts hold {num_tokens:,} tokens and one run takes {MAX_RUN_TOKENS:,}. "
                "Lower --num-prompts."
            )
        random = rng(self.seed, Stream.TOKENS)
        turns = []
        for row, length in enumerate(new_lens):
            start = (
                requests.prompts[row] if requests.prompts else self._prefix(row, length, vocab_size)
            )
            if start and max(start) >= vocab_size:
                problem = f"token id {max(start)} is outside the vocabulary"
                raise InputError(f"{requests.name}: {problem}.")
            filler = random.integers(vocab_size, size=max(0, length - len(start))).tolist()
            waits = [
                0.0 if by_row is None else float(by_row[row])
                for by_row in (requests.think_times, requests.offsets)
            ]
            turns.append(Turn(start[:length] + filler, int(requests.output_lens[row]), *waits))
        spans = pairwise([*requests.first_rows.tolist(), len(requests)])
        return [
            Job(turns[first].tokens, turns[first].output_len, arrival, turns[first + 1 : end] or ())
            for (first, end), arrival in zip(spans, self.arrival_times, strict=True)
        ]

    def _prefix(self, row: int, length: int, vocab_size: int) -> list[int]:
        """Each prefix id seeds its own tokens, so equal ids give equal tokens."""
        requests = self.requests
        prefix_ids = requests.prefix_ids[row] if requests.prefix_ids else ()
        tokens: list[int] = []
        for num_blocks, prefix_id in enumerate(prefix_ids, 1):
            if len(tokens) >= length:
                break
            size = round(num_blocks * requests.prefix_block) - len(tokens)
            random = rng(self.seed, Stream.PREFIXES, prefix_id)
            tokens += random.integers(vocab_size, size=size).tolist()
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
        options = asdict(self.options)
        if requests.turns is None:
            options = {name: options[name] for name in options if name not in SESSION_OPTIONS}
        else:
            waits = (
                np.zeros(len(requests)) if requests.think_times is None else requests.think_times
            )
            shape["turns"] = requests.turns.tolist()
            shape["think_times"] = waits.round(6).tolist()
            shape["offsets"] = (
                None if requests.offsets is None else requests.offsets.round(6).tolist()
            )
        digest = hashlib.sha256(json.dumps([shape, requests.prompts]).encode()).hexdigest()
        return {
            **requests.summary(),
            "fingerprint": digest[:16],
            "seed": self.seed,
            "options": options,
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
            count = self._file.num_sessions if self._file else 0
        else:
            count = int(options.num_prompts or default_count)
        original = self._take_first(self._file, count) if self._file else self._synthetic(count)
        scaled = _scale(original, options.scale_lengths)
        fitting = _end_sessions(scaled, max_len) if options.clip_lengths else scaled
        clipped = _clip(fitting, max_len) if options.clip_lengths else fitting
        if options.trace_times and clipped.arrivals is not None:
            arrivals = (clipped.arrivals - clipped.arrivals[0]) / options.trace_speed
        else:
            arrivals = random_arrivals(options, self._seed, clipped)
        notes = list(clipped.notes)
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
            scaled=min(_num_changed(original, scaled), len(clipped)),
            clipped=_num_changed(fitting, clipped),
        )

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _take_first(self, file: Trace, count: int) -> Trace:
        total = file.num_sessions
        order = np.arange(total)
        if self._options.trace_times and file.arrivals is not None:
            order = np.argsort(file.arrivals[file.first_rows], kind="stable")
        notes = list(file.notes)
        what = "requests" if file.turns is None else "sessions"
        if count < total:
            notes.append(
                f"Took the first {count:,} of {total:,} {what}; --num-prompts all takes all."
            )
        elif count > total and self._options.num_prompts:
            notes.append(f"The file has only {total:,} of the {count:,} {what} asked for.")
        taken = replace(file.take_sessions(order[:count]), notes=notes)
        return taken if taken.turns is None else adjust_sessions(taken, self._options, self._seed)

    def _synthetic(self, count: int) -> Trace:
        options, seed = self._options, self._seed
        if options.turns:
            return synthetic_sessions(options, seed, count)
        inputs = draw_lengths(seed, Stream.INPUTS, options.input_len or DEFAULT_INPUT_LEN, count)
        outputs = draw_lengths(
            seed, Stream.OUTPUTS, options.output_len or DEFAULT_OUTPUT_LEN, count
        )
        ids = [[row % options.num_prefixes] for row in range(count)] if options.prefix_len else None
        return Trace("", "random", inputs, outputs, prefix_ids=ids, prefix_block=options.prefix_len)

    def _read_file(self) -> Trace | None:
        options = self._options
        if options.prompts:
            file = read_prompts(Path(options.prompts), lambda: self._tokenizer, options)
        elif options.trace:
            file = self._read_trace(Path(options.trace))
        else:
            return None
        if options.trace_times and file.arrivals is None:
            raise InputError(f"--trace-times has nothing to replay. {file.why_no_arrivals}")
        if options.output_len:
            outputs = draw_lengths(self._seed, Stream.OUTPUTS, options.output_len, len(file))
            return file.with_lengths(file.new_lens, outputs)
        return file

    def _read_trace(self, path: Path) -> Trace:
        options = self._options
        units = Units(options.trace_block_size, options.trace_time_unit, bool(options.turns))
        trace = read_trace(path, text_encoder(lambda: self._tokenizer), units)
        if options.trace_block_size and not trace.prefix_ids:
            trace.notes.append("--trace-block-size does nothing, since the trace has no hash_ids.")
        return trace

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        model = self._model
        config = model if isinstance(model, EngineConfig) else EngineConfig(model=model)
        try:
            checkpoint = Checkpoint.configured(config, may_pool=True)
        except InputError as error:
            need = "Text needs the tokenizer of --model, or of `bench serve --tokenizer`."
            raise InputError(f"{need} {error}") from None
        if not checkpoint.has_tokenizer:
            raise InputError(f"{config.model} has no tokenizer. Give lengths or token ids.")
        return Tokenizer(checkpoint.path)


def random_arrivals(options: WorkloadOptions, seed: int, requests: Trace) -> Any:
    """Seconds from the start, or None if all arrive at once. The rate is that of sessions."""
    count = requests.num_sessions
    if not options.request_rate or count == 1:
        return None
    if options.burstiness == "inf":
        return requests.for_each_turn(np.arange(count) / options.request_rate)
    gaps = rng(seed, Stream.GAPS).gamma(options.burstiness, size=count - 1) + 1e-300  # Not all 0.
    # Gaps are scaled to the exact mean, or a short run's load would depend on its seed.
    return requests.for_each_turn(np.cumsum([0, *(gaps / gaps.mean() / options.request_rate)]))


def _scale(requests: Trace, factor: float) -> Trace:
    if factor == 1:
        return requests
    new_lens, output_lens = (
        np.rint(lens * factor).clip(min=1).astype(np.int64)
        for lens in (requests.new_lens, requests.output_lens)
    )
    scaled = requests.with_lengths(new_lens, output_lens)
    return replace(scaled, prefix_block=requests.prefix_block * factor)


def _end_sessions(requests: Trace, max_len: int) -> Trace:
    """Each session ends at its last turn that fits. Its first stays, to be clipped."""
    if requests.turns is None:
        return requests
    is_cut = (requests.input_lens + requests.output_lens > max_len) & (requests.turns > 0)
    if not is_cut.any():
        return requests
    num_sessions = np.logical_or.reduceat(is_cut, requests.first_rows).sum()
    note = (
        f"Ended {num_sessions:,} of {requests.num_sessions:,} sessions at the context length, "
        f"which left out {is_cut.sum():,} turn(s)."
    )
    return replace(requests.take(np.flatnonzero(~is_cut)), notes=[*requests.notes, note])


def _clip(requests: Trace, max_len: int) -> Trace:
    """Cuts the end of the prompt first, down to half the limit, and then the output."""
    max_input_lens = np.maximum(max_len - requests.output_lens, max_len // 2)
    input_lens = np.minimum(requests.input_lens, max_input_lens)
    output_lens = np.minimum(requests.output_lens, max_len - input_lens)
    return replace(requests, input_lens=input_lens, output_lens=output_lens)


def _num_changed(before: Trace, after: Trace) -> int:
    changed = (before.input_lens != after.input_lens) | (before.output_lens != after.output_lens)
    return int(changed.sum())
