import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from minivllm import EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm_bench.plan.sample import Load, take_sample
from minivllm_bench.plan.variant import Variant
from minivllm_bench.tune import built_in, cost_model
from minivllm_bench.tune.dataset import load_dataset
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_cli.app import run_command

# A request is one step of 1.9 s, and one arrives every half second. So four replicas keep up.
STEADY = "--input-len 10 --output-len 1 --request-rate 2 --burstiness inf --num-prompts 100"


@pytest.fixture
def costs(tiny, tmp_path):
    """A step takes 1 s, and 0.1 s for each token past 1, all over `speed`."""

    def save(name="costs.json", speed=1, **options):
        config = EngineConfig(model=tiny())
        line, none = [[1, 1 / speed], [1001, 101 / speed]], [[1, 1e-12], [2, 1e-12]]
        model = cost_model.assumed(config, Checkpoint(config.model))
        model = replace(model, decode=line, prefill=line, head=none, request_seconds=1e-12)
        attention = {16: cost_model.Attention(1e-12, 1e-12, 1e-12)}
        replace(model, attention=attention, options=options).save(tmp_path / name)
        return f"--cost-model {tmp_path / name}"

    return save


@pytest.fixture
def plan(tiny, tmp_path, capsys):
    def run(flags, status=0):
        path = tmp_path / "plan.json"
        words = ["plan", "--model", str(tiny()), "--output-json", str(path), *flags.split()]
        assert run_command(words) == status
        shown = capsys.readouterr()
        record = json.loads(path.read_text()) if status < 2 else None
        return record, " ".join((shown.out + shown.err).split())

    return run


@pytest.mark.slow
def test_a_plan_by_hand(plan, costs, tmp_path):
    config = tmp_path / "engine.yaml"
    config.write_text("num_kv_blocks: 64\nport: 8123\n")
    flags = f"--goodput ttft:1950 --price-per-hour 3.6 --config {config} --write-config {config}"
    record, shown = plan(f"{STEADY} {costs()} {flags}")
    best = record["recommended"]
    assert shown.startswith("Deploy 4 replicas: 100.0% of requests meet TTFT 1,950 ms")
    assert all(each["attainment"] < 0.9 for each in record["candidates"] if each["replicas"] < 4)
    assert best["latency_ms"]["ttft"] == pytest.approx(1900)
    assert best["headroom"] == pytest.approx(2 / 1.9 - 1, abs=0.02)
    assert best["cost_per_million_tokens"] == pytest.approx(4 * 0.001 * 49.5 / 1100 * 1e6)
    written = EngineConfig.load(config)
    assert (written.data_parallel_size, written.kv_cache_memory) == (4, best["kv_cache_memory"])
    assert "port: 8123" in config.read_text()
    assert run_command(["report", str(tmp_path / "plan.json")]) == 0


@pytest.mark.slow
def test_the_fewest_devices_win(plan, costs):
    int8 = costs("int8.json", speed=2, quantization="int8")
    split = costs("split.json", speed=4, tensor_parallel_size=4)
    record, _ = plan(f"{STEADY} {costs()} {int8} {split} --goodput ttft:1950")
    best = record["recommended"]
    assert (best["cost_model"], best["options"]["quantization"]) == ("int8.json", "int8")
    assert {each["devices"] % 4 for each in record["candidates"][-2:]} == {0}
    assert not record["warnings"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--goodput ttft:1000 tpot:5", "ttft:1000 cannot be met: the prefill alone"),
        ("--goodput ttft:1950 --max-replicas 3", "--max-replicas"),
    ],
)
def test_an_unmet_objective_is_named(plan, costs, tmp_path, flags, reason):
    config = tmp_path / "engine.yaml"
    record, shown = plan(f"{STEADY} {costs()} {flags} --write-config {config}", status=1)
    assert record["recommended"] is None
    assert [miss["objectives"] for miss in record["unmet"]] == [["ttft"]]
    assert reason in shown
    assert not config.exists()


def test_an_objective_far_out_of_reach_is_not_searched_for(plan, costs):
    record, shown = plan(f"{STEADY} {costs()} --goodput ttft:1000", status=1)
    assert "the prefill alone of a prompt of 10 tokens takes 1,900 ms" in shown
    assert len(record["candidates"]) == 2


@pytest.mark.slow
def test_replicas_that_the_router_leaves_idle_do_not_help(plan, costs):
    """Only a request that does not wait meets this TTFT, but the router lets it wait for a hit."""
    load = "--prefix-len 384 --input-len 385 --output-len 1 --request-rate 1.5 --burstiness inf"
    flags = f"{load} --num-prompts 200 --seqs 1 --budgets 512 --max-num-seqs 1 {costs()}"
    record, shown = plan(f"{flags} --goodput ttft:1100 --attainment 99", status=1)
    assert "More replicas would stay idle" in shown
    assert len({each["attainment"] for each in record["candidates"] if each["replicas"] > 99}) == 1


def test_with_no_cache_a_prefix_does_not_hold_requests_on_one_replica(tiny):
    config = EngineConfig(model=tiny(), enable_prefix_caching=False)
    options = WorkloadOptions(
        prefix_len=384, input_len=385, output_len=1, request_rate=1e6, num_prompts=3
    )
    dataset = load_dataset(config, options, None, built_in.chat)
    variant = Variant(config, dataset, TuneOptions(measure=False))
    _, figures = variant.simulate(variant.present, 3, variant.jobs(dataset.workload), 16)
    assert figures["unused_replicas"] == 0


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--input-len 10 --goodput ttft:1", "--request-rate"),
        ("--input-len 10 --request-rate 1 --num-prompts 1 --goodput ttft:1", "several requests"),
        (STEADY, "--goodput"),
        (f"{STEADY} --goodput ttft:1 --price-per-hour 1 --price-per-hour 2", "once"),
    ],
)
def test_bad_input(plan, flags, remedy):
    assert remedy in plan(flags, status=2)[1]


@pytest.mark.slow
def test_a_thousand_replicas_are_sampled_with_no_torch(tiny, costs, tmp_path):
    load = "--input-len 10 --output-len 1 --request-rate 526 --burstiness inf --sample 500"
    path, page = tmp_path / "plan.json", tmp_path / "plan.html"
    flags = f"--model {tiny()} {load} {costs()} --goodput ttft:1950 --output-json {path}"
    code = "import sys, minivllm_cli.app as app; app.run_command(sys.argv[1:]); "
    code += "assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "plan", *flags.split(), "--html", page]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert json.loads(path.read_text())["recommended"]["replicas"] == pytest.approx(1000, rel=0.02)
    assert "Planned by sampling" in shown
    assert "TTFT against replicas" in page.read_text()


@pytest.mark.parametrize(
    ("family", "workload", "engine"),
    [
        ("llama", {}, {"max_num_seqs": 3}),
        ("llama", {}, {"num_kv_blocks": 14}),
        ("llama", {}, {"num_kv_blocks": 14, "swap_space": 0.001, "scheduling_policy": "sjf"}),
        ("llama", {"turns": 3, "input_len": "5:30", "output_len": "1:30"}, {}),
        ("gemma3", {}, {"max_num_batched_tokens": 32}),
    ],
)
def test_skipping_steps_is_exact(tiny, family, workload, engine):
    config = EngineConfig(model=tiny(family), **engine)
    lengths = {"input_len": "5:100", "output_len": "1:80", "num_prompts": 20} | workload
    options = WorkloadOptions(**lengths, request_rate=500)
    dataset = load_dataset(config, options, None, built_in.chat)
    variant = Variant(config, dataset, TuneOptions(measure=False))
    jobs = variant.jobs(dataset.workload)
    stepped = variant.predict({}, jobs)
    timings, figures = variant.simulate(variant.present, 1, jobs, variant.block_size)
    for name, token in (("mean_ttft_ms", 0), ("mean_e2el_ms", -1)):
        mean = np.mean([timing.token_times[token] - timing.arrival for timing in timings])
        assert 1000 * mean == pytest.approx(stepped[name], rel=1e-6)
    assert figures["preemptions"] == stepped["preemptions"]
    assert bool(figures["preemptions"]) == ("num_kv_blocks" in engine)


def test_a_sample_keeps_a_burst_and_whole_sessions(tiny):
    options = WorkloadOptions(input_len=8, output_len=4, turns=2, request_rate=1, num_prompts=2000)
    workload = load_dataset(EngineConfig(model=tiny()), options, None, built_in.chat).workload
    starts = np.sort(np.concatenate([np.arange(1000.0), np.linspace(500, 501, 1000)]))
    requests = replace(workload.requests, arrivals=np.repeat(starts, 2))
    sample = take_sample(replace(workload, requests=requests), 400, 16, Load(200, 1, 512))
    taken = sample.workload.requests
    assert taken.turns.tolist() == [0, 1] * 200
    assert np.mean(abs(taken.arrivals - 500.5) <= 0.5) == pytest.approx(0.5, abs=0.01)
    assert sample.scale(200) == (20, pytest.approx(1))


def test_a_request_past_the_context_does_not_stop_a_plan(tiny, costs, tmp_path, monkeypatch):
    costs()
    fitted = cost_model.CostModel.load(tmp_path / "costs.json"), "measured"
    monkeypatch.setattr("minivllm_bench.tune.tuner.find_cost_model", lambda *_: fitted)
    config = EngineConfig(model=tiny(), max_model_len=32)
    options = WorkloadOptions(input_len=40, output_len=1, request_rate=1, num_prompts=3)
    variant = Variant(config, load_dataset(config, options, None, built_in.chat), TuneOptions())
    assert "3 request(s) are past the context length of 32 tokens" in variant.warnings[0]
