"""Figures for docs/performance.md. Takes cost, policies or forks, and then a model if you like."""

import random
import statistics
import sys
import time

import numpy as np

from minivllm import LLM, BeamSearchParams, SamplingParams
from minivllm.config.engine_config import SCHEDULING_POLICIES
from minivllm.core.kv.eviction import HybridPolicy
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.policies import POLICIES
from minivllm.core.request_factory import RequestFactory
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepResult


def prompt(draw: random.Random, length: int) -> list[int]:
    return [draw.randrange(1000) for _ in range(length)]


def cost() -> None:
    """Planning and committing a step of 256 running requests, as some end and others start."""
    for name, policy in POLICIES.items():
        means = []
        for waiting in (100, 10_000):
            draw = random.Random(0)
            scheduler = Scheduler(KVCacheManager(10_000, 16, True, HybridPolicy), 256, 2048, policy)
            factory, seconds = RequestFactory(scheduler.kv, 1000, 4096), []
            for _ in range(700):
                while len(scheduler.waiting) < waiting:
                    labels = {"priority": draw.randrange(4), "client": str(draw.randrange(20))}
                    params = SamplingParams(max_tokens=draw.randint(200, 300), **labels)
                    request = factory.create(prompt(draw, draw.randint(100, 200)), params)
                    scheduler.add(request, time.perf_counter())
                start = time.perf_counter()
                plan = scheduler.schedule(start)
                result = StepResult({span.request_id: [1] for span in plan.spans if span.sampling})
                scheduler.update(plan, result, start)
                if len(plan.spans) == 256:
                    seconds.append(time.perf_counter() - start)
            means.append(f"{1000 * statistics.mean(seconds):.2f} ms with {waiting:,} waiting")
        print(f"{name}: {', '.join(means)}")


def policies(*model: str) -> None:
    """One client sends 28 requests, and then another sends 4 with a higher priority."""
    draw = random.Random(0)
    prompts = [{"prompt_token_ids": prompt(draw, draw.randint(16, 128))} for _ in range(32)]
    params = [
        SamplingParams(
            max_tokens=round(8 * 12 ** draw.random()),
            ignore_eos=True,
            client="bulk" if index < 28 else "urgent",
            priority=int(index < 28),
        )
        for index in range(32)
    ]
    options = {"max_num_seqs": 8, "enable_prefix_caching": False}
    engines = {name: LLM(*model, scheduling_policy=name, **options) for name in SCHEDULING_POLICIES}
    runs = {name: [] for name in engines}
    for _ in range(3):
        for name, llm in engines.items():
            start, ends = time.perf_counter(), np.zeros(len(prompts))
            for chunk in llm.stream(prompts, params):
                ends[chunk.index] = time.perf_counter() - start
            runs[name].append([ends.mean(), np.percentile(ends, 99), ends[28:].mean()])
    for name, figures in runs.items():
        line = "mean {:.2f} s, p99 {:.2f} s, mean of the second client {:.2f} s"
        print(f"{name}: {line.format(*np.median(figures, axis=0))}")


def forks(*model: str) -> None:
    """The most blocks held for 8 outputs of 64 tokens after one prompt of 500."""
    request = {"prompt_token_ids": prompt(random.Random(0), 500)}
    llm, settings = LLM(*model, enable_prefix_caching=False), {"max_tokens": 64, "ignore_eos": True}
    for name, run in {
        "8 requests": lambda: llm.generate([request] * 8, SamplingParams(**settings)),
        "n=8": lambda: llm.generate(request, SamplingParams(n=8, **settings)),
        "8 beams": lambda: llm.beam_search(request, BeamSearchParams(8, **settings)),
    }.items():
        stats, start = llm._engine.core.scheduler.stats, time.perf_counter()
        stats.peak_blocks = 0
        run()
        print(f"{name}: {stats.peak_blocks} blocks, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    {"cost": cost, "policies": policies, "forks": forks}[sys.argv[1]](*sys.argv[2:])
