"""A peer must run at its best, and the record must say when it did not."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict

import psutil
import pytest
import torch

from minivllm_bench.driver import processes
from minivllm_bench.driver.jobs import Timing
from minivllm_bench.driver.loop import busy_seconds
from minivllm_bench.harness import fairness
from minivllm_bench.peers import baselines, llama_cpp_peer, processor
from minivllm_bench.peers.base import PeerConfig

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
MIB = 2**20

# Three processes. Each has the mapped file, and the memory from before the forks, and some its own.
FAMILY = """
import mmap, os, sys
from minivllm_bench.driver import processes

before = processes.peak_memory(processes.own_tree())
with open(sys.argv[1], "rb") as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
inherited = b"x" * (40 << 20)
root = os.getpid()
ready, signal = os.pipe()
os.fork() or os.fork()
mapped.find(b"absent")
own = b"y" * (30 << 20)
if os.getpid() != root:
    os.write(signal, b".")
else:
    os.read(ready, 1), os.read(ready, 1)
    print(processes.peak_memory(processes.own_tree()) - before, flush=True)
sys.stdin.read()
"""


@on_linux
def test_memory_covers_the_tree_and_counts_shared_pages_once(tmp_path):
    (tmp_path / "weights").write_bytes(b"w" * (50 * MIB))
    command = [sys.executable, "-c", FAMILY, tmp_path / "weights"]
    with ExitStack() as stack:
        for _ in range(2):  # The first family's use of the file must not lower the second's count.
            family = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(family)
            assert int(family.stdout.readline()) / MIB == pytest.approx(50 + 40 + 3 * 30, abs=10)


@on_linux
def test_the_cpu_time_of_a_child_is_read():
    program = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        child.stdout.readline()
        seconds = processes.cpu_nanoseconds(processes.own_tree())[child.pid] / 1e9
        assert seconds == pytest.approx(sum(psutil.Process(child.pid).cpu_times()[:2]), abs=0.03)
        child.communicate(b"\n")
    assert seconds >= 0.2 and not processes.cpu_nanoseconds([child.pid])


def request(submitted, *token_times):
    return Timing(8, len(token_times), submitted, submitted, submitted, None, list(token_times))


def test_waits_for_arrivals_are_not_busy_time():
    timings = [request(0, 1, 4), request(1, 2, 3), request(3, 5), request(9), request(10, 11, 12)]
    assert (busy_seconds(timings), busy_seconds(timings, until=11)) == (7, 6)


@pytest.mark.parametrize(("busiest", "warns"), [(1.0, True), (1.9, False), (None, False)])
def test_a_peer_that_leaves_a_core_to_a_spinning_helper_gets_a_warning(busiest, warns):
    repeat = {"metrics": {"cores_used": 2.0, "busiest_process_cores": busiest}}
    warnings = fairness.core_warnings([repeat], threads=2)
    assert ["1.0 of the 2 core(s)" in text for text in warnings] == [True] * warns


def test_a_slow_first_token_gets_a_warning_though_decoding_hides_it():
    limits = {"flops_per_second": 100, "bytes_per_second": 10}
    steps = [("prefill", 100, 1, 2.0), ("decode", 1, 90, 10.0)]  # At least 1 s, and 9 s.

    def shares(*token_times, failed=0):
        requests = [asdict(request(0, *token_times))]
        repeat = {"metrics": {"failed": failed}, "requests": requests}
        return fairness.shares_of_limit(repeat, {"metrics": {"failed": 0}, "steps": steps}, limits)

    assert shares(25, 40) == {"first_tokens": 0.04, "run": 0.25}
    [warning] = fairness.share_warnings(shares(25, 40), shares(2, 12))
    assert "only 4.0% of the roofline until every request had its first token. " in warning
    assert not fairness.share_warnings(shares(5, 40), shares(2, 12))
    assert not fairness.share_warnings(shares(25, 40), shares(20, 30))  # We are as slow.
    assert not shares(failed=1)


@pytest.mark.parametrize(
    ("feature", "isa", "dtypes"),
    [
        ("avx2", "", ["float32"]),
        ("avx512_f", "", ["float32"]),
        ("avx512_bf16", "", ["float32", "bfloat16"]),
        ("amx_bf16", "avx2", ["float32"]),
        ("bf16", "", ["float32", "bfloat16"]),
        ("fp16_arith", "", ["float32", "float16"]),
    ],
)
def test_types_suit_the_processor(monkeypatch, feature, isa, dtypes):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    monkeypatch.setenv("MINIVLLM_CPU_ISA", isa)
    assert processor.torch_dtypes() == dtypes


def test_cores_are_chosen_before_their_hyperthreads(monkeypatch, tmp_path):
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4-5", "4-5"]):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)
    monkeypatch.setattr(processor, "CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 3, 4, 5}, raising=False)
    assert [processor.choose_cpus(count) for count in (3, 4)] == [[1, 2, 4], [1, 2, 4, 3]]


def test_a_newer_build_of_llama_cpp_is_not_passed_off_as_avx2():
    built = "CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | LLAMAFILE = 1 | "
    llama_cpp_peer._check_built_for_avx2(built)
    for feature in ("AVX512", "AVX_VNNI", "AMX_INT8"):
        with pytest.raises(RuntimeError, match=f"uses {feature}.*GGML_NATIVE=OFF"):
            llama_cpp_peer._check_built_for_avx2(f"{built}{feature} = 1 | ")


# As the real ones do, this torch answers from one function, and this vLLM spawns its worker.
FAKE_PACKAGES = {
    "torch/__init__.py": "from . import cpu\nclass cuda: is_initialized = lambda: False",
    "torch/cpu.py": """
def get_capabilities(): return {"avx2": True, "avx512_f": True, "avx512_bf16": True}
def _is_avx512_supported(): return get_capabilities()["avx512_f"]
""",
    "vllm/platforms.py": "class current_platform: is_cpu = lambda: True",
    "vllm/__init__.py": """
import json, multiprocessing, os
from types import SimpleNamespace
import torch

__version__ = "0"

class EngineArgs(SimpleNamespace):
    def create_model_config(self):
        return SimpleNamespace(
            get_total_num_hidden_layers=lambda: 1, get_total_num_kv_heads=lambda: 1,
            get_head_size=lambda: 1, dtype=SimpleNamespace(itemsize=4))

def work(arguments):
    seen = vars(arguments) | dict(os.environ, avx512=torch.cpu._is_avx512_supported())
    with open(arguments.model, "a") as file:
        print(json.dumps(seen), file=file)

class LLMEngine:
    engine_core = SimpleNamespace(shutdown=lambda: None)
    def reset_prefix_cache(self): pass

    @classmethod
    def from_engine_args(cls, arguments):
        worker = multiprocessing.get_context("spawn").Process(target=work, args=[arguments])
        worker.start()
        worker.join()
        return cls()
""",
}


@on_linux
@pytest.mark.parametrize("isa", ["", "avx2"])
def test_vllms_worker_gets_its_cores_and_types_and_stays_on_loopback(tmp_path, monkeypatch, isa):
    for name, source in FAKE_PACKAGES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MINIVLLM_CPU_ISA", isa)
    for name in ("MINIVLLM_VLLM_PYTHON", "VLLM_CPU_OMP_THREADS_BIND"):
        monkeypatch.delenv(name, raising=False)
    cpus = os.sched_getaffinity(0)
    log = tmp_path / "log"
    config = PeerConfig(str(log), False, "cpu", "bfloat16", None, len(cpus), 1, 8, 8, False, 0.9)
    vllm = baselines.BASELINES["vllm"]
    with baselines._worker(vllm, vllm.target, config.threads) as peer:
        info = peer.call("start", config=asdict(config), jobs=[], max_concurrency=None)
    loads = [json.loads(line) for line in log.read_text().splitlines()]
    assert {load["dtype"] for load in loads} == ({"float32"} if isa else {"float32", "bfloat16"})
    assert info["max_isa"] == (isa or None)
    for load in loads:
        assert set(map(int, load["VLLM_CPU_OMP_THREADS_BIND"].split(","))) == cpus
        assert load["avx512"] == (not isa)
        assert load.get("ONEDNN_MAX_CPU_ISA") == ("AVX2" if isa else None)
        assert (load["VLLM_HOST_IP"], load["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
        assert load["VLLM_NO_USAGE_STATS"] == "1" and load["kv_cache_memory_bytes"] < MIB
