"""Workers that die or hang, replicas, and the tools across ranks."""

import json
import os
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import minivllm
from minivllm import EngineConfig, GenerationError, SamplingParams
from minivllm.server.router import ReplicaRouter
from minivllm_bench.tune.deployment import Deployment
from minivllm_bench.tune.parallel import tune_parallel
from minivllm_reports.render import render
from minivllm_reports.views import view
from support.commands import COMMAND, WITH_RAY, eventually, record_of, small
from support.commands import minivllm as command
from support.models import edited_copy, load
from support.servers import fetch, serving

ENDLESS = SamplingParams(max_tokens=500, ignore_eos=True)
SHAPE_8B = os.path.join(os.path.dirname(__file__), "..", "..", "benchmarks", "shapes", "llama-8b")

pytestmark = pytest.mark.service


def gone(processes):
    return not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in processes)


@pytest.mark.parametrize(
    ("backend", "sizes", "how", "words"),
    [
        ("mp", "tensor_parallel_size", signal.SIGKILL, "ended with signal 9"),
        ("mp", "pipeline_parallel_size", signal.SIGSTOP, "gave no answer for 2 s"),
        pytest.param("ray", "tensor_parallel_size", signal.SIGKILL, "ended", marks=WITH_RAY),
    ],
)
def test_a_worker_that_dies_or_hangs_is_named_and_none_is_left(tiny, backend, sizes, how, words):
    before = set(psutil.Process().children(recursive=True))
    options = {sizes: 2, "distributed_executor_backend": backend, "worker_timeout": 2, "threads": 1}
    with load(tiny("llama-64"), **options) as llm:
        started = set(psutil.Process().children(recursive=True)) - before
        for connection in (one for process in started for one in process.net_connections("tcp")):
            assert connection.laddr.ip.endswith("127.0.0.1")
        streams = [llm.stream(prompt, ENDLESS) for prompt in "ab"]
        for stream in streams:
            next(stream)
        os.kill(llm._engine.executor.workers[1].pid, how)
        for stream in streams:
            with pytest.raises(GenerationError, match=f"Rank 1 .* {words}"):
                list(stream)
        eventually(lambda: gone(started))
        with pytest.raises(GenerationError, match="Rank 1"):
            llm.generate("a")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_the_drivers_end_leaves_no_worker(tiny, tmp_path, how):
    folder = edited_copy(tiny(), tmp_path, max_position_embeddings=100_000)
    flags = [
        *small(folder),
        "--pipeline-parallel-size",
        "2",
        "--ignore-eos",
        "--max-tokens",
        "90000",
    ]
    with subprocess.Popen(
        [*COMMAND, "run", "Hi", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        workers = psutil.Process(process.pid).children()
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert len(workers) == 2 and process.returncode == (130 if how == signal.SIGINT else -9)
    eventually(lambda: gone(workers))


def test_a_full_socket_does_not_outlast_the_timeout(tiny):
    with load(tiny(), pipeline_parallel_size=2, worker_timeout=1, threads=1) as llm:
        executor = llm._engine.executor
        os.kill(executor.workers[1].pid, signal.SIGSTOP)
        with pytest.raises(GenerationError, match=r"^Rank 1 \([^)]*\) gave no answer"):
            executor.write_blocks([[0]] * 100, [bytes(executor.block_bytes)] * 100)


def test_the_router_weighs_cache_against_load():
    router, prompt, both = ReplicaRouter(2, 16, 100), list(range(320)), [0, 1]
    # 320 cached tokens are worth two and a half sequences.
    with ExitStack() as first, ExitStack() as rest:
        assert [first.enter_context(router.route(prompt, 1, both)) for _ in range(3)] == [0] * 3
        assert rest.enter_context(router.route(prompt, 1, both)) == 1
        first.close()
        assert rest.enter_context(router.route([7] * 50, 1, both)) == 0
        assert rest.enter_context(router.route(prompt, 1, [1])) == 1
    assert router.open_sequences == [0, 0]


def test_replicas_share_the_load_and_outlive_one_another(tiny):
    with serving(tiny(), {"data_parallel_size": 2}) as server, ThreadPoolExecutor() as pool:
        prompts = [[token] * 200 for token in range(4)]
        first = list(pool.map(lambda prompt: server.complete(prompt, max_tokens=100), prompts))
        assert server.metric("generation_tokens_total", engine="0") == server.metric(
            "generation_tokens_total", engine="1"
        )
        for prompt, earlier in zip(prompts, first, strict=True):
            again = server.complete(prompt, max_tokens=100)
            assert (
                again.choices == earlier.choices
                and again.usage.prompt_tokens_details.cached_tokens == 192
            )
        os.kill(server.engine.executor.workers[0].pid, signal.SIGSTOP)
        eventually(lambda: server.server.service.threads[0].is_stalled)
        assert server.complete([9], max_tokens=1).usage.completion_tokens == 1
        os.kill(server.engine.executor.workers[0].pid, signal.SIGKILL)
        eventually(lambda: fetch(server.url + "/health")[0] == 503)
        assert [server.complete(prompt, max_tokens=100).choices for prompt in prompts] == [
            one.choices for one in first
        ]


def test_profiles_and_snapshots_cover_every_rank(tiny, tmp_path):
    limits = {"bytes_per_second": 1e10, "flops_per_second": 1e11}
    with load(tiny("llama-64"), tensor_parallel_size=2, threads=1) as llm:
        with minivllm.profile(llm, limits=limits) as result:
            llm.generate(["a", "b"], SamplingParams(max_tokens=30, ignore_eos=True))
        with minivllm.memory_snapshot(device="cpu") as recorder:
            segments = recorder.take()["segments"]
        held = llm._engine.executor.ranks[1].weight_bytes
    for rank in result.record["ranks"]:
        assert (
            rank["collective_seconds"] > 0
            and 0 < rank["kernel_seconds"]["matmul"] < rank["compute_seconds"]
        )
    result.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = Counter(one["name"] for one in events if one.get("cat") == "rank")
    # After the embedding, each half of two layers, and the logits.
    assert slices == {"step": 2 * 30, "collective": 2 * 30 * 6}
    assert "Kernels by rank" in render([view(result.record)], "html")
    assert sum(one["total_size"] for one in segments if one["device"] == 2) > held


def test_one_file_describes_the_deployment_for_each_command(tiny, tmp_path):
    (path := tmp_path / "deploy.yaml").write_text(
        json.dumps({"model": str(tiny()), "device": "cpu", "pipeline_parallel_size": 2})
    )
    record = record_of(
        "bench",
        "--config",
        path,
        "--input-len",
        40,
        "--output-len",
        30,
        "--num-prompts",
        1,
        "--repeats",
        1,
    )
    # One request is in one stage at a time.
    assert (
        all(rank["bubble_seconds"] > 0.2 * record["duration"] for rank in record["ranks"])
        and len(record["ranks"]) == 2
    )
    assert "pipeline 2" in command("verify", "--config", path, "--max-tokens", 50).stdout


def test_layouts_are_ranked_by_what_fits_and_by_the_links():
    def best(**given):
        record = tune_parallel(EngineConfig(model=SHAPE_8B), Deployment(devices=4, **given))
        assert "an estimate" in view(record).title
        options = record["recommended"]
        return options and tuple(
            options[f"{kind}_parallel_size"] for kind in ("tensor", "pipeline", "data")
        )

    assert best(concurrency=1024) == (1, 1, 4)
    assert best(concurrency=1) == (4, 1, 1)
    assert best(device_memory="7GB", link_bandwidth=1, link_latency=50) == (
        1,
        4,
        1,
    )  # 16 GB of weights.
    assert best(device_memory="3GB") is None
