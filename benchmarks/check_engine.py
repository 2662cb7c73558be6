"""Measures the engine around its kernels, on the default model, for docs/performance.md."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing

import numpy as np
import typer

from minivllm import LLM, EngineConfig, SamplingParams
from minivllm.runtime.executor import local_runner
from minivllm_kernels.cpu import jobs

TRANSFORMERS_SCRIPT = """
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

app = typer.Typer(help=__doc__, add_completion=False)


@app.command()
def overhead(num_steps: int = 200) -> None:
    """The share of a decode step outside the model's kernels. Sampling counts as outside."""
    llm = LLM(enable_prefix_caching=False)
    params = SamplingParams(temperature=0.8, top_p=0.9, max_tokens=256, ignore_eos=True, seed=0)
    ops = local_runner(llm._engine.executor).decoder.ops
    for batch_size in (1, 64):
        prompts = [STORY.format(index) * 7 for index in range(batch_size)]
        with closing(llm.stream(prompts, params)) as stream:
            next(chunk for chunk in stream if chunk.index == batch_size - 1)  # Prefill is over.
            ops.log = bytearray()
            start = time.perf_counter()
            for _ in range(num_steps * batch_size):
                next(stream)
            seconds = time.perf_counter() - start
        kernel, _, starts, ends = np.frombuffer(ops.log).reshape(-1, 4).T
        ops.log = None
        share = 1 - (ends - starts)[kernel != jobs.SAMPLE.number].sum() / seconds
        print(f"Batch {batch_size}: {share:.1%} of {1000 * seconds / num_steps:.1f} ms")


@app.command()
def startup(rounds: int = 3) -> None:
    """The time from starting a process to its first byte of text, offline."""
    prompt = "Why is the sky blue?"
    commands = {
        "minivllm": [sys.executable, "-m", "minivllm_cli", "run", prompt, "--max-tokens", "1"],
        "transformers": [sys.executable, "-c", TRANSFORMERS_SCRIPT, EngineConfig.model, prompt],
    }
    os.environ["HF_HUB_OFFLINE"] = "1"
    seconds = defaultdict(list)
    for name, command in list(commands.items()) * rounds:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout.read(1)
            seconds[name].append(time.perf_counter() - start)
            run.stdout.read()
    for name in commands:
        print(f"{name}: {statistics.median(seconds[name]):.1f} s")


@app.command()
def neighbour(rounds: int = 3, max_tokens: int = 128) -> None:
    """The slowdown of one stream beside processes that only spin."""
    llm = LLM(enable_prefix_caching=False)
    seconds = defaultdict(list)
    for num_spinners in [0, 1, 2] * rounds:
        with ExitStack() as stack:
            for _ in range(num_spinners):
                spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                stack.callback(stack.enter_context(spinner).kill)
            start = time.perf_counter()
            llm.generate(STORY * 7, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
            seconds[num_spinners].append(time.perf_counter() - start)
    for num_spinners in (1, 2):
        slowdown = statistics.median(seconds[num_spinners]) / statistics.median(seconds[0])
        fair = 1 + num_spinners / llm.config.threads
        print(f"Beside {num_spinners}: {slowdown:.2f} times as long; a fair share is {fair:.2f}")


@app.command()
def window(max_len: int = 8192) -> None:
    """A decode step with and without a sliding window, at three lengths of context."""
    params = SamplingParams(temperature=0, max_tokens=102, ignore_eos=True)
    engines = {}
    for size, length in itertools.product((None, 256), (max_len // 16, max_len // 4, max_len)):
        print(f"Prefill for {length} tokens, window {size}", file=sys.stderr)
        llm = LLM(sliding_window=size, kv_cache_memory="200MiB")
        prompt = np.random.default_rng(0).integers(1000, size=length - params.max_tokens)
        stream = llm.stream({"prompt_token_ids": prompt}, params)
        next(stream)
        engines[f"Window {size}, {length} tokens"] = llm, stream
    millis = defaultdict(list)
    # The engines take 25 turns of 4 tokens, so that all meet the same noise.
    for _, name, _ in itertools.product(range(25), engines, range(4)):
        _, stream = engines[name]
        start = time.perf_counter()
        next(stream)
        millis[name].append(1000 * (time.perf_counter() - start))
    for name, (llm, _) in engines.items():
        num_blocks = llm.memory_stats()["owned_blocks"]
        print(f"{name}: {statistics.median(millis[name]):.1f} ms a token, {num_blocks} blocks")


if __name__ == "__main__":
    app()
