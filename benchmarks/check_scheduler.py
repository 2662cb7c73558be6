"""Measures the scheduler and its policies, for docs/performance.md."""

import random
import statistics
import time
from typing import Annotated

import numpy as np
import typer

from minivllm import LLM, BeamSearchParams, EngineConfig, SamplingParams
from minivllm.core.kv.eviction import HybridPolicy
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.policies import POLICIES, Policy
from minivllm.core.request_factory import RequestFactory
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepResult

Model = Annotated[str, typer.Argument()]
app = typer.Typer(help=__doc__, add_completion=False)


def random_tokens(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(1000) for _ in range(length)]


def step_millis(policy: type[Policy], num_waiting: int) -> float:
    rng = random.Random(0)
    kv = KVCacheManager(num_blocks=10_000, block_size=16, eviction_class=HybridPolicy)
    scheduler = Scheduler(kv, max_num_seqs=256, token_budget=2048, policy_class=policy)
    factory = RequestFactory(kv, vocab_size=1000, max_model_len=4096)
    seconds = []
    for _ in range(700):
        while len(scheduler.waiting) < num_waiting:
            labels = {"priority": rng.randrange(4), "client": str(rng.randrange(20))}
            params = SamplingParams(max_tokens=rng.randint(200, 300), **labels)
            request = factory.create(random_tokens(rng, rng.randint(100, 200)), params)
            scheduler.add(request, time.perf_counter())
        start = time.perf_counter()
        plan = scheduler.schedule(start)
        result = StepResult({span.request_id: [1] for span in plan.spans if span.sampling})
        scheduler.update(plan, result, start)
        if len(plan.spans) == scheduler.max_num_seqs:
            seconds.append(time.perf_counter() - start)
    return 1000 * statistics.mean(seconds)


@app.command()
def cost() -> None:
    """The time to schedule and update 256 running requests, as some end and others start."""
    for name, policy in POLICIES.items():
        for num_waiting in (100, 10_000):
            print(f"{name}: {step_millis(policy, num_waiting):.2f} ms with {num_waiting:,} waiting")


@app.command()
def policies(model: Model = EngineConfig.model) -> None:
    """Latencies when one client sends 28 requests, and then another sends 4 urgent ones."""
    rng = random.Random(0)
    prompts = [{"prompt_token_ids": random_tokens(rng, rng.randint(16, 128))} for _ in range(32)]
    labels = [{"client": "bulk", "priority": 1}] * 28 + [{"client": "urgent", "priority": 0}] * 4
    params = [
        SamplingParams(max_tokens=round(8 * 12 ** rng.random()), ignore_eos=True, **label)
        for label in labels
    ]
    options = {"max_num_seqs": 8, "enable_prefix_caching": False}
    engines = {name: LLM(model, scheduling_policy=name, **options) for name in POLICIES}
    runs = {name: [] for name in engines}
    for name, llm in list(engines.items()) * 3:
        ends = np.zeros(len(prompts))
        start = time.perf_counter()
        for chunk in llm.stream(prompts, params):
            ends[chunk.index] = time.perf_counter() - start
        runs[name].append([ends.mean(), np.percentile(ends, 99), ends[28:].mean()])
    for name in engines:
        mean, p99, urgent = np.median(runs[name], axis=0)
        print(f"{name}: mean {mean:.2f} s, p99 {p99:.2f} s, the urgent ones' mean {urgent:.2f} s")


@app.command()
def forks(model: Model = EngineConfig.model) -> None:
    """The peak number of KV blocks for 8 outputs of 64 tokens after one prompt of 500."""
    llm = LLM(model, enable_prefix_caching=False)
    stats = llm._engine.core.scheduler.stats
    prompt = {"prompt_token_ids": random_tokens(random.Random(0), 500)}
    length = {"max_tokens": 64, "ignore_eos": True}
    runs = {
        "8 requests": lambda: llm.generate([prompt] * 8, SamplingParams(**length)),
        "n=8": lambda: llm.generate(prompt, SamplingParams(n=8, **length)),
        "8 beams": lambda: llm.beam_search(prompt, BeamSearchParams(8, **length)),
    }
    for name, run in runs.items():
        stats.peak_blocks = 0
        start = time.perf_counter()
        run()
        print(f"{name}: {stats.peak_blocks} blocks, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    app()
