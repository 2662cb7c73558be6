import json
import random

import pytest

from minivllm import EngineConfig
from minivllm_bench.own_engine import OwnEngine
from minivllm_bench.tune.cache_replay import Cache, Replay, stack_distances
from minivllm_bench.tune.cache_requests import Chains, States
from minivllm_bench.tune.dataset import load_dataset
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_reports.render import render
from minivllm_reports.views import view
from support.commands import minivllm, record_of, spawn
from support.fakes import VOCAB, drain, fake_engine, submit

BLOCK_BYTES = 16 * 384  # Of the tiny Llama.
SESSIONS = ["--turns", 4, "--num-prompts", 12, "--input-len", 60, "--output-len", 20]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def branching(tmp_path):
    """Each prompt continues a part of an earlier one. None ends at the end of a block."""
    rng = random.Random(0)
    prompts = [[]]
    for _ in range(60):
        start = rng.choice(prompts[-12:])[: rng.randrange(20, 110)]
        prompt = start + [rng.randrange(3, 200) for _ in range(rng.randrange(5, 40))]
        prompts.append(prompt + [7] * (len(prompt) % 16 == 0))
    rows = [{"prompt_token_ids": prompt} for prompt in prompts[1:]]
    return write_rows(tmp_path / "prompts.jsonl", rows)


def workload_of(model, **options):
    return load_dataset(EngineConfig(model=model), WorkloadOptions(**options), None, None).workload


def real_hits(model, workload, **options):
    engine = OwnEngine(lambda *_: None)
    engine.start({"model": model, "device": "cpu", "threads": 1, **options})
    return sum(one["cached_tokens"] for one in engine.run(workload.jobs(200), 1)["requests"])


def test_stack_distances_give_the_real_pools_hits_at_every_size(tiny, branching):
    requests = Chains(workload_of(tiny(), prompts=branching, output_len="1:9"), 16, lambda *_: 1)
    distances, replay = stack_distances(requests), Replay(requests, 4096)
    for size in range(requests.longest, distances[-1] + 2):
        hits = sum(one.hits for one in replay.run(Cache("lru", size)))
        assert (distances <= size).sum() == hits
    assert distances[-1] > 3 * requests.longest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "swap"), [("lru", 0), ("lfu", 0), ("arc", 0), ("hybrid", 0), ("hybrid", 12)]
)
def test_hits_are_the_real_engines(tiny, branching, policy, swap):
    options = {"num_kv_blocks": 12, "eviction_policy": policy}
    options["swap_space"] = f"{swap * BLOCK_BYTES}B"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    work = ["--prompts", branching, "--output-len", 2]
    record = record_of("tune", "cache", "--model", tiny(), *work, *flags)
    now = record["present"]
    hits = real_hits(tiny(), workload_of(tiny(), prompts=branching, output_len=2), **options)
    assert round(now["hit_rate"] * record["workload"]["input_tokens"]) == hits
    assert now["misses"]["evicted"] > 0 and (now["swap_hit_rate"] > 0) == bool(swap)
    assert now["hit_rate"] + sum(now["misses"].values()) == pytest.approx(1)


@pytest.mark.parametrize("policy", ["lru", "hybrid"])
@pytest.mark.parametrize(("pool", "swap"), [(100, 0), (300, 0), (150, 200), (9000, 0)])
def test_recurrent_states_are_kept_as_in_the_scheduler(tiny, tmp_path, policy, pool, swap):
    """The states at intervals overflow their half of all but the largest pool."""
    rng = random.Random(0)
    prompts = [[]]
    for _ in range(100):
        start = rng.choice(prompts[-8:])[: 4 * rng.randrange(30)]
        length = len(start) // 4 * 4 + 4 * rng.randrange(1, 20) + 1
        prompts.append(start + [rng.randrange(3, VOCAB) for _ in range(length - len(start))])
    rows = [{"prompt_token_ids": prompt} for prompt in prompts[1:]]
    workload = workload_of(tiny(), prompts=write_rows(tmp_path / "p.jsonl", rows), output_len=2)
    engine = fake_engine(pool, budget=1000, eviction=policy, swap=swap, state_blocks=8)
    hits = []
    for job in workload.jobs(200):
        request = submit(engine, job.prompt, 2)
        drain(engine)
        hits.append(request.num_cached_tokens)
    replay = Replay(Chains(workload, 4, lambda *_: 1, States(size=8, interval=4)), 4096)
    assert [4 * one.hits for one in replay.run(Cache(policy, pool, swap))] == hits and any(hits)


def test_a_sessions_answers_are_cached_as_in_the_real_engine(tiny):
    work = {"turns": 3, "num_prompts": 2, "input_len": 21, "output_len": 20, "prefix_len": 16}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in work.items()]
    record = record_of("tune", "cache", "--model", tiny(), *flags)
    hits = record["unbounded"]["hit_rate"] * record["workload"]["input_tokens"]
    assert round(hits) == real_hits(tiny(), workload_of(tiny(), **work))


def test_turns_interleave_by_their_times(tiny):
    def evicted(*flags):
        command = ["tune", "cache", "--model", tiny(), *SESSIONS, "--num-kv-blocks", 21]
        lru = ["--eviction-policy", "lru", "--request-rate", 1, "--burstiness", "inf"]
        return record_of(*command, *lru, *flags)["present"]["misses"]["evicted"]

    assert evicted("--think-time", 0) == 0 < evicted("--think-time", 30)


def test_a_pool_that_is_too_small_is_given_as_the_reason(tiny, tmp_path):
    prompts = [list(range(10, 43)), list(range(10, 210))]
    path = write_rows(tmp_path / "p.jsonl", [{"prompt_token_ids": ids} for ids in prompts])
    flags = ["--prompts", path, "--output-len", 2, "--num-kv-blocks", 4]
    record = record_of("tune", "cache", "--model", tiny(), *flags)
    assert record["recommended"]["hit_rate"] > record["present"]["hit_rate"]
    assert "Your pool does not hold the longest request." in view(record).conclusion


def test_text_after_an_edit_is_a_prefix_that_changed(tiny, tmp_path):
    text = list(range(10, 138))
    rows = [{"prompt_token_ids": text}, {"prompt_token_ids": [1, 2, 3, *text]}]
    path = write_rows(tmp_path / "p.jsonl", rows)
    record = record_of("tune", "cache", "--model", tiny(), "--prompts", path)
    misses = {"first_seen": 147 / 259, "evicted": 0, "prefix_changed": 112 / 259}
    assert record["present"]["misses"] == pytest.approx(misses)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["num_kv_blocks: 24", "kv_cache_memory: 144KiB"])
def test_a_written_config_passes_the_check(tiny, tmp_path, pool):
    path = tmp_path / "c.yaml"
    path.write_text(f"model: {tiny()}  # Mine\n{pool}\n")
    command = ["tune", "cache", "--config", path, *SESSIONS, "--max-pool", "384KiB", "--check"]
    failed = record_of(*command, "--write-config", path, "--goodput", "ttft:1", status=1)
    chosen = failed["recommended"]
    assert failed["regret"] > 0.03 and chosen["swap_space"] > 0
    assert chosen["mean_ttft_ms"] < failed["present"]["mean_ttft_ms"]
    assert "The check failed" in render([view(failed)], "html")
    passed = record_of(*command)
    assert passed["present"]["hit_rate"] == chosen["hit_rate"] and "# Mine" in path.read_text()
    assert view(passed).conclusion.count("Keep a") == 1


@pytest.mark.slow
def test_a_default_pool_that_is_enough_is_kept_with_no_torch(tiny, tmp_path):
    flags = ["--model", tiny(), *SESSIONS, "--write-config", tmp_path / "c.yaml"]
    run = spawn("tune", "cache", *flags, PYTHONPROFILEIMPORTTIME="1")
    assert "| torch" not in run.stderr
    assert run.stdout.startswith("Keep a pool of 2.0 GiB") and "assumed" in run.stdout
    assert EngineConfig.load(tmp_path / "c.yaml").kv_cache_memory is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--max-pool 4", "less than one block"), ("--goodput tpot:5", "only TTFT")],
)
def test_bad_input(tiny, flags, message):
    command = ["tune", "cache", "--model", tiny(), *SESSIONS, *flags.split()]
    assert message in minivllm(*command, status=2).stderr
