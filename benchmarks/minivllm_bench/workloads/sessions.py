"""Synthetic sessions, and the limits and waits that options put on a file's."""

from dataclasses import replace

import numpy as np

from minivllm.errors import InputError
from minivllm_bench.workloads.options import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, WorkloadOptions
from minivllm_bench.workloads.streams import Stream, draw_lengths, rng
from minivllm_bench.workloads.traces.trace import Trace, turns_left_out

MAX_TURNS = 10**7  # Of all sessions together.


def synthetic_sessions(options: WorkloadOptions, seed: int, count: int) -> Trace:
    """The shared prefix is a system prompt, which comes before the first turn's new tokens."""
    assert isinstance(options.turns, tuple)
    sizes = draw_lengths(seed, Stream.TURNS, options.turns, count)
    total = int(sizes.sum())
    if total > MAX_TURNS:
        raise InputError(f"That is {total:,} turns. Lower --num-prompts or --turns.")
    turns = np.arange(total) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    new_lens = draw_lengths(seed, Stream.INPUTS, options.input_len or DEFAULT_INPUT_LEN, total)
    outputs = draw_lengths(seed, Stream.OUTPUTS, options.output_len or DEFAULT_OUTPUT_LEN, total)
    waits = rng(seed, Stream.THINK_TIMES).uniform(*options.think_time or (0, 0), total)
    if options.tool_len:
        is_tool = (rng(seed, Stream.TOOLS).random(total) < options.tool_share) & (turns > 0)
        tool_lens = draw_lengths(seed, Stream.TOOL_LENS, options.tool_len, total)
        tool_times = rng(seed, Stream.TOOL_TIMES).uniform(*options.tool_time or (0, 0), total)
        new_lens = np.where(is_tool, tool_lens, new_lens)
        waits = np.where(is_tool, tool_times, waits)
    ids = None
    if options.prefix_len:
        new_lens += options.prefix_len * (turns == 0)
        prefixes = np.repeat(np.arange(count) % options.num_prefixes, sizes).tolist()
        ids = [[] if turn else [prefix] for turn, prefix in zip(turns, prefixes, strict=True)]
    requests = Trace(
        "", "random", new_lens, outputs, prefix_ids=ids, prefix_block=options.prefix_len
    )
    requests = replace(requests, turns=turns, think_times=waits * (turns > 0))
    return requests.with_lengths(new_lens, outputs)


def adjust_sessions(requests: Trace, options: WorkloadOptions, seed: int) -> Trace:
    """A file's sessions, cut to --turns, with the waits that the options ask for."""
    assert requests.turns is not None
    if isinstance(options.turns, tuple):
        limits = draw_lengths(seed, Stream.TURNS, options.turns, requests.num_sessions)
        kept = np.flatnonzero(requests.turns < requests.for_each_turn(limits))
        if num_cut := len(requests) - len(kept):
            requests = replace(
                requests.take(kept), notes=[*requests.notes, turns_left_out(num_cut)]
            )
    think_times, offsets = requests.think_times, requests.offsets
    if options.think_time:
        think_times = rng(seed, Stream.THINK_TIMES).uniform(*options.think_time, len(requests))
        think_times[requests.first_rows] = 0
    elif think_times is not None:
        think_times = think_times / options.trace_speed
    keeps_times = options.trace_times and not options.think_time
    offsets = offsets / options.trace_speed if keeps_times and offsets is not None else None
    return replace(requests, think_times=think_times, offsets=offsets)
