"""Figures for docs/performance.md. Takes overhead, startup, neighbour or window."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np

from minivllm import LLM, EngineConfig, SamplingParams
from minivllm_kernels.cpu import jobs

PLAIN_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": sys.argv[2]}], add_generation_prompt=True, return_tensors="pt"
)
model.generate(**inputs, max_new_tokens=1, streamer=TextStreamer(tokenizer, skip_prompt=True))
"""
STORY = "Write a long story about the keeper of lighthouse number {}, who found a map. "


def overhead() -> None:
    """All of a decode step but the model's kernels. The top-p kernel counts against us."""
    llm = LLM(enable_prefix_caching=False)
    params = SamplingParams(temperature=0.8, top_p=0.9, max_tokens=256, ignore_eos=True, seed=0)
    ops = llm._engine.executor.runner.decoder.ops
    for batch in (1, 64):
        stream = llm.stream([STORY.format(index) * 7 for index in range(batch)], params)
        next(chunk for chunk in stream if chunk.index == batch - 1)
        ops.log = log = bytearray()
        start, steps = time.perf_counter(), 200
        for _ in range(steps * batch):
            next(stream)
        whole, ops.log = time.perf_counter() - start, None
        stream.close()
        kernel, _, starts, ends = np.frombuffer(log).reshape(-1, 4).T
        model = (ends - starts)[kernel != jobs.SAMPLE.number].sum()
        print(f"Batch {batch}: {1 - model / whole:.1%} of {1000 * whole / steps:.1f} ms")


def startup() -> None:
    """From the start of the process to the first byte of text, offline."""
    prompt = "Why is the sky blue?"
    commands = {
        "minivllm": [sys.executable, "-m", "minivllm_cli", "run", prompt, "--max-tokens", "1"],
        "transformers": [sys.executable, "-c", PLAIN_SCRIPT, EngineConfig.model, prompt],
    }
    seconds = {name: [] for name in commands}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    for name, command in [*commands.items()] * 3:
        start = time.perf_counter()
        with subprocess.Popen(
            command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **pipes
        ) as process:
            assert process.stdout.read(1)
            seconds[name].append(time.perf_counter() - start)
            process.stdout.read()
    for name, own in seconds.items():
        print(f"{name}: {statistics.median(own):.1f} s")


def neighbour() -> None:
    """One stream beside processes that only spin."""
    llm, params = LLM(enable_prefix_caching=False), SamplingParams(max_tokens=128, ignore_eos=True)
    seconds = {count: [] for count in (0, 1, 2)}
    for count in [*seconds] * 3:
        others = [
            subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)
        ]
        try:
            start = time.perf_counter()
            llm.generate(STORY * 7, params)
            seconds[count].append(time.perf_counter() - start)
        finally:
            for other in others:
                other.kill()
                other.wait()
    alone, threads = statistics.median(seconds[0]), llm.config.threads
    for count in (1, 2):
        slower, fair = statistics.median(seconds[count]) / alone, (threads + count) / threads
        print(f"Beside {count}: {slower:.2f} times as long; a fair share would be {fair:.2f}")


def window() -> None:
    """Six engines decode in turns of a few tokens, so that all meet the same noise."""
    turns, tokens = 25, 4
    params = SamplingParams(temperature=0, max_tokens=turns * tokens + 2, ignore_eos=True)
    streams, times = {}, defaultdict(list)
    for size, length in itertools.product((None, 256), (512, 2048, 8192)):
        print(f"Reading a prompt for {length} tokens, window {size}", file=sys.stderr)
        llm = LLM(sliding_window=size, kv_cache_memory=200 << 20)
        prompt = np.random.default_rng(0).integers(1000, size=length - params.max_tokens).tolist()
        streams[size, length] = llm, llm.stream([{"prompt_token_ids": prompt}], params)
        next(streams[size, length][1])
    for _ in range(turns):
        for case, (_, stream) in streams.items():
            for _ in range(tokens):
                start = time.perf_counter()
                next(stream)
                times[case].append(1000 * (time.perf_counter() - start))
    for (size, length), (llm, _) in streams.items():
        held = len(llm._engine.core.scheduler.kv.pool.ref_counts)
        step = statistics.median(times[size, length])
        print(f"Window {size}, {length} tokens: {step:.1f} ms a token, {held} blocks")


if __name__ == "__main__":
    {check.__name__: check for check in (overhead, startup, neighbour, window)}[sys.argv[1]]()
