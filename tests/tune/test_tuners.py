import json
from dataclasses import replace

import pytest

from minivllm import LLM, EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm_bench.driver.jobs import Job
from minivllm_bench.own_engine import OwnEngine
from minivllm_bench.stats.intervals import Ratio
from minivllm_bench.tune import built_in, cost_model
from minivllm_bench.tune.block_size import tune_block_size
from minivllm_bench.tune.cache import tune_cache
from minivllm_bench.tune.cost_model import Attention
from minivllm_bench.tune.dataset import load_dataset
from minivllm_bench.tune.deployment import Deployment
from minivllm_bench.tune.gains import Rule
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.tune.parallel import tune_parallel
from minivllm_bench.tune.scheduler import tune_scheduler
from minivllm_bench.tune.tuner import Tuner
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_reports.render import render
from minivllm_reports.views import view
from support.commands import minivllm, real_data, record_of, small, spawn


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def make_tuner(tiny, tmp_path):
    """With costs that are easy to add up: a step takes 1 s, and 0.1 s for each token past 1."""

    def make(workload, sizes=(), objectives=None, attention=None, family="llama", **options):
        config = EngineConfig(model=tiny(family), **options)
        line, none = [[1, 1.0], [1001, 101.0]], [[1, 1e-12], [2, 1e-12]]
        rates = {size: Attention(*[rate] * 3) for size, rate in (attention or {16: 1e-12}).items()}
        costs = cost_model.assumed(config, Checkpoint(config.model))
        costs = replace(costs, decode=line, prefill=line, head=none, attention=rates)
        replace(costs, request_seconds=1e-12).save(tmp_path / "costs.json")
        dataset = load_dataset(config, WorkloadOptions(**workload), None, built_in.chat)
        tuning = TuneOptions(measure=False, cost_model=tmp_path / "costs.json")
        return Tuner(config, dataset, tuning, sizes, objectives)

    return make


def test_a_simulation_by_hand(make_tuner):
    jobs = [Job([1] * 11, 3), Job([2] * 21, 2, arrival=100)]
    metrics = make_tuner({"input_len": 1}).predict({"max_num_batched_tokens": 16}, jobs)
    assert metrics["duration"] == pytest.approx(100 + 2.5 + 1.4 + 1)
    assert metrics["mean_ttft_ms"] == pytest.approx(1000 * (2 + 3.9) / 2)
    held = 2 * 11 + 12 + 13 + 2.5 * 16 + 1.4 * 21 + 22
    assert metrics["kv_use"] == pytest.approx(held / (4 * 16 + 4.9 * 32))


@pytest.mark.parametrize(("family", "num_kv_blocks"), [("llama", 20), ("gemma3", 14)])
def test_the_simulation_schedules_as_the_real_engine_does(make_tuner, tiny, family, num_kv_blocks):
    workload = {"input_len": "40:90", "output_len": "20:60", "num_prompts": 12, "prefix_len": 32}
    options = {"num_kv_blocks": num_kv_blocks, "max_num_batched_tokens": 50}
    options["ageing_seconds"] = 1e9  # Ageing reads the clock, and the two clocks differ.
    simulated = make_tuner(workload, family=family, **options)
    jobs = simulated.jobs(simulated.sample(10**6))
    real = OwnEngine(lambda *_: None)
    real.start({"model": tiny(family), "device": "cpu", **options})
    run, predicted = real.run(jobs, None), simulated.predict({}, jobs)
    assert run["counters"]["preemptions"] == predicted["preemptions"] > 0
    hits = sum(one["cached_tokens"] for one in run["requests"])
    assert hits == round(predicted["prefix_cache_hit_rate"] * predicted["total_input_tokens"]) > 0
    assert run["counters"]["peak_kv_usage"] == predicted["peak_kv_usage"]


def test_a_mixed_model_is_tuned_on_requests_that_fit_only_by_its_windows(make_tuner, tiny):
    # Eight blocks in each group are 128 tokens, but the windowed group needs only three.
    options = {"num_kv_blocks": 8, "max_num_batched_tokens": 16}
    workload = {"input_len": 190, "output_len": 10, "num_prompts": 2}
    tuner = make_tuner(workload, family="gemma3", **options)
    real = OwnEngine(lambda *_: None).start({"model": tiny("gemma3"), "device": "cpu", **options})
    assert tuner.max_request_len(16, 16) == real["max_len"] - 1 == 13 * 16

    record = tune_scheduler(tuner, {"max_num_batched_tokens": [8, 16, 64]}, 0.9)
    assert record["simulated_requests"] == 2 and not record["warnings"]
    assert [row["max_num_batched_tokens"] for row in record["candidates"]] == [16, 8]
    assert "from 64 up were not tried" in record["notes"][0]


def test_the_pool_is_raised_only_for_the_layers_that_keep_a_long_request(make_tuner):
    workload = {"input_len": 2**24 - 2, "output_len": 1, "num_prompts": 1}
    tuner = make_tuner(workload, family="gemma3", max_num_batched_tokens=16)
    assert tuner.num_kv_blocks(16) == (2**20 + 4) // 2  # Two groups, and one needs three blocks.


@pytest.mark.service
def test_a_pipeline_is_estimated_to_hold_the_kv_that_the_engine_gives_it(tiny):
    # Each stage has one of the two layers, but its blocks have room for both cache groups.
    config = EngineConfig(model=tiny("gemma3"), gpu_memory_utilization=1)
    record = tune_parallel(config, Deployment(devices=2, device_memory="2MiB"))
    [row] = [row for row in record["layouts"] if row["options"]["pipeline_parallel_size"] == 2]
    free_bytes = 2**21 - row["weight_bytes"]
    with LLM(
        config.model, device="cpu", pipeline_parallel_size=2, kv_cache_memory=free_bytes
    ) as llm:
        assert row["kv_tokens"] // 16 == llm.config.num_kv_blocks


def test_a_layout_is_estimated_for_sessions(tiny):
    def estimate(**load):
        deployment = Deployment(devices=1, input_len=30, output_len=10, concurrency=8, **load)
        return tune_parallel(EngineConfig(model=tiny()), deployment)["layouts"][0]

    # Sessions of one, two and three turns have 0, 0 + 1 and 0 + 1 + 2 earlier turns.
    assert Deployment(input_len=20, output_len=10, turns="1:3").history_len == 30 * 4 / 6
    assert estimate(turns=1) == estimate()
    assert estimate(turns=5)["tpot_ms"] > estimate()["tpot_ms"]
    thinking = estimate(turns=5, think_time=10)  # Each session gives 50 tokens in 40 s.
    assert thinking["batch"] == 1 and thinking["output_throughput"] == pytest.approx(10, rel=0.01)
    assert not estimate(turns=10**9)["fits"]


def test_sessions_are_tuned_by_their_own_rate(make_tuner):
    workload = {"input_len": 11, "output_len": 1, "num_prompts": 4, "turns": 3, "think_time": 500}
    options = {"max_num_seqs": 1, "enable_prefix_caching": False}
    tuner = make_tuner(workload, objectives={"ttft": 1e9}, **options)
    record = tune_scheduler(tuner, {"max_num_batched_tokens": []}, 0.9)
    # The prompts have 11, 23 and 35 tokens. Thinking takes none of the engine's time.
    assert record["recommended"]["max_request_rate"] == pytest.approx(1 / (2 + 3.2 + 4.4))
    assert "sessions a second" in view(record).conclusion
    record = tune_block_size(make_tuner(workload, [8], num_kv_blocks=12), [8])
    assert record["simulated_requests"] == 12 and record["present"]["requests_that_fit"] == 6


@pytest.mark.parametrize(
    ("blocks", "attention", "best"),
    [
        (1000, {8: 1e-9, 16: 1e-9, 128: 1e-9}, 16),
        (1000, {8: 1e-2, 16: 1e-2, 128: 1e-9}, 128),
        (16, {8: 1e-3, 16: 1e-3, 128: 1e-9}, 8),
    ],
    ids=["level, so the present size", "faster kernels", "a tight pool"],
)
def test_what_decides_the_block_size(make_tuner, blocks, attention, best):
    workload = {"input_len": 10, "output_len": 10, "num_prompts": 32}
    record = tune_block_size(
        make_tuner(workload, [8, 128], None, attention, num_kv_blocks=blocks), [8, 128]
    )
    assert record["recommended"]["block_size"] == best
    assert record["recommended"]["num_kv_blocks"] == blocks * 16 // best
    assert [one["kv_blocks"] for one in record["candidates"]] == [2 * blocks, blocks // 8]
    assert 'alt="KV held over time"' in render([view(record)], "html")


def test_room_is_a_gain_only_where_the_pool_is_the_limit(make_tuner):
    # A request of 17 tokens holds 32 slots in blocks of 16, and 24 in blocks of 8.
    workload = {"input_len": 16, "output_len": 1, "num_prompts": 400}
    options = {"max_num_batched_tokens": 4096, "attention": {8: 1e-12, 16: 1e-12}}
    tight = tune_block_size(make_tuner(workload, [8], num_kv_blocks=180, **options), [8])
    fitting = [one["requests_that_fit"] for one in (tight["present"], *tight["candidates"])]
    assert fitting == [90, 120] and tight["recommended"]["block_size"] == 8
    assert "33.3% more requests fit" in view(tight).conclusion
    roomy = tune_block_size(make_tuner(workload, [8], num_kv_blocks=9000, **options), [8])
    assert view(roomy).conclusion == "Keep block size 16: nothing else is measurably better."


@pytest.mark.parametrize(
    ("whole", "short", "measured", "changes", "outcome"),
    [
        (1.10, 1.10, Ratio(1.10, 0.75, 1.45), False, "undecided"),
        (1.10, 1.10, Ratio(1.10), False, "undecided"),
        (1.10, 1.10, Ratio(1.00, 0.99, 1.01), False, "passed"),
        (1.02, 1.02, Ratio(1.02, 1.019, 1.021), False, "passed"),
        (1.02, 1.02, Ratio(1.05, 1.01, 1.09), True, "undecided"),
        (1.02, 1.02, Ratio(1.05, 1.04, 1.06), True, "failed"),
        (1.30, 1.00, Ratio(1.00, 0.99, 1.01), True, "failed"),
        (1.04, 1.00, Ratio(1.00, 0.99, 1.01), False, "undecided"),
    ],
    ids=[
        "noise",
        "one start",
        "refuted",
        "small",
        "likely",
        "sure",
        "a full pool",
        "only simulated",
    ],
)
def test_a_change_needs_evidence(whole, short, measured, changes, outcome):
    rule = Rule("output_throughput", max_regret=0.03)
    gain = rule.corrected(rule.predicted({}, whole), short, measured)
    assert (bool(rule.best([gain])), rule.outcome(gain)) == (changes, outcome)


@pytest.mark.parametrize(
    ("speed", "outcome"), [(1.02, "passed"), (1.07, "undecided"), (1.09, "failed")]
)
def test_a_prediction_fails_a_check_only_beyond_its_own_error(speed, outcome):
    rule = Rule("output_throughput", max_regret=0.03)
    assert rule.outcome(rule.predicted({}, speed)) == outcome


def test_a_check_sets_the_exit_status_and_is_a_junit_case(tiny, tmp_path):
    flags = ["tune", "block-size", *small(tiny()), "--no-measure", "--candidates", "16,256"]
    flags += ["--input-len", 12, "--output-len", 4, "--num-prompts", 32, "--block-size", 256]
    flags += ["--num-kv-blocks", 2, "--output-json", tmp_path / "r.json"]
    assert minivllm(*flags).stdout.startswith("Change block size from 256 to 16")
    for limit, status in (("3%", 1), ("99%", 0)):
        shown = minivllm(*flags, "--check", "--max-regret", limit, status=status).stdout
        assert shown.startswith(("Passed", "Failed")[status]) and "TTFT" not in shown
        report = minivllm("report", tmp_path / "r.json", "--format", "junit").stdout
        assert f'tests="1" failures="{status}"' in report


def test_the_scheduler_is_tuned_for_throughput_or_for_goodput(make_tuner):
    workload = {"input_len": 200, "output_len": 20, "num_prompts": 60}
    axes = {"max_num_batched_tokens": [32, 512], "max_num_seqs": [1, 64]}
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 32}
    best = tune_scheduler(make_tuner(workload, **options), axes, 0.9)["recommended"]
    assert (best["max_num_seqs"], best["max_num_batched_tokens"]) == (64, 512)

    # A prompt computed whole holds up every other request's next token for 20 s.
    record = tune_scheduler(make_tuner(workload, objectives={"tpot": 4200}), axes, 0.9)
    best = record["recommended"]
    assert best["max_num_batched_tokens"] == 32
    assert record["present"]["max_request_rate"] < best["max_request_rate"] < 1 / 22
    assert "highest rate" in render([view(record)], "html")


@pytest.mark.parametrize(
    ("objectives", "rate", "missed", "words"),
    [
        ({"ttft": 20_000, "tpot": 9000}, None, ["ttft"], "prompt of 200 tokens takes 20,900 ms"),
        ({"tpot": 900}, None, ["tpot"], "a decode step alone"),
        ({"e2el": 20_000}, 1, ["e2el"], "200 tokens in and 3 out takes 22,900 ms"),
        ({"ttft": 30_000, "tpot": 1e6}, 1, ["ttft"], "wait for each other"),
    ],
)
def test_an_objective_that_cannot_be_met_is_named(make_tuner, objectives, rate, missed, words):
    workload = {"input_len": 200, "output_len": 3, "num_prompts": 10, "request_rate": rate}
    tuner = make_tuner(workload, objectives=objectives)
    record = tune_scheduler(tuner, {"max_num_batched_tokens": [32, 512]}, 0.9)
    assert record["recommended"] is None
    assert [one["objectives"] for one in record["unmet"]] == [missed]
    assert words in view(record).conclusion


def test_an_objective_far_out_of_reach_is_not_searched_for(make_tuner):
    workload = {"input_len": 200, "output_len": 3, "num_prompts": 10}
    tuner = make_tuner(workload, objectives={"ttft": 1000})
    record = tune_scheduler(tuner, {"max_num_batched_tokens": [32, 512]}, 0.9)
    assert len(record["candidates"]) == 1 and "the prefill alone" in view(record).conclusion


def test_nothing_is_written_for_an_objective_that_cannot_be_met(tiny, tmp_path):
    flags = [*small(tiny()), "--input-len", 20, "--output-len", 2, "--num-prompts", 2]
    flags += ["--no-measure", "--goodput", "ttft:1e-6", "--output-json", tmp_path / "r.json"]
    minivllm("tune", "scheduler", *flags, "--write-config", tmp_path / "c.yaml", status=1)
    assert not (tmp_path / "c.yaml").exists()
    assert "prefill alone" in minivllm("report", tmp_path / "r.json").stdout


def cache_record(model, trace, **options):
    config = EngineConfig(model=model)
    dataset = load_dataset(config, WorkloadOptions(trace=trace), None, built_in.conversations)
    return tune_cache(config, dataset, options.get("block_size"), options.get("sizes", [1 << 60]))


def test_hits_by_hand(tiny, tmp_path):
    rows = [(1100, [1, 2, 3]), (1024, [1, 2]), (1200, [1, 4, 5]), (1100, [1, 2, 3])]
    lines = (
        json.dumps({"input_length": n, "output_length": 9, "hash_ids": ids}) for n, ids in rows
    )
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    for size, hits in ((None, 512 + 512 + 1024), (64, 960 + 512 + 1088)):
        record = cache_record(tiny(), tmp_path / "t.jsonl", block_size=size)
        assert record["unbounded"]["hit_rate"] == hits / 4424
    # Three blocks hold one request, so the third pushes out what the fourth wants.
    record = cache_record(tiny(), tmp_path / "t.jsonl", sizes=[3 * 512 * 384])
    assert record["sizes"][0]["hit_rates"]["lru"] == 3 * 512 / 4424
    assert "unbounded" in render([view(record)], "html")


def test_mooncake_reaches_its_ceiling(tiny):
    record = cache_record(tiny(), real_data("traces/mooncake_conversation_trace.jsonl"))
    assert (record["block_size"], record["simulated_requests"]) == (512, 12031)
    assert record["unbounded"]["hit_rate"] == pytest.approx(0.373, abs=0.001)


def test_azure_waste_without_torch(tiny):
    trace = real_data("traces/AzureLLMInferenceTrace_conv.csv")
    arguments = ["--trace", trace, "--no-measure", "--sample", 20, "--output-json", "-"]
    run = spawn("tune", "block-size", *small(tiny()), *arguments, PYTHONPROFILEIMPORTTIME="1")
    assert "| torch" not in run.stderr and "past the context length" in run.stderr
    record = json.loads(run.stdout)
    totals = [record["workload"][key] for key in ("requests", "input_tokens", "output_tokens")]
    assert totals == [19366, 22361870, 4088665]
    waste = {one["block_size"]: round(one["waste_at_finish"], 6) for one in record["candidates"]}
    published = {8: 0.002555, 16: 0.005438, 24: 0.008337, 32: 0.011222, 64: 0.022064}
    assert waste.items() >= (published | {128: 0.043763, 256: 0.080172}).items()


def test_a_histogram_of_billions_is_exact(tiny, tmp_path):
    (tmp_path / "h.csv").write_text("length,count\n1,5\n20,3000000000\n")
    flags = ["--no-measure", "--candidates", "16", "--sample", 10, *small(tiny())]
    for flag in ("--histogram", "--trace"):
        record = record_of("tune", "block-size", flag, tmp_path / "h.csv", *flags)
        workload = record["workload"]
        assert workload["input_tokens"] + workload["output_tokens"] == 60_000_000_005
        assert record["candidates"][0]["waste_at_finish"] == 1 - 60_000_000_005 / 96_000_000_080


@pytest.mark.slow
def test_measuring_caches_saves_and_writes_a_config(tiny, tmp_path):
    config, costs = tmp_path / "c.yaml", tmp_path / "costs.json"
    config.write_text(f"model: {tiny()}  # Mine\ndevice: cpu\nthreads: 1\n")
    flags = [
        "tune",
        "block-size",
        "--config",
        config,
        "--candidates",
        "8,16",
        "--input-len",
        "9:40",
    ]
    flags += ["--output-len", 4, "--num-prompts", 8]
    outputs = ["--write-config", config, "--save-cost-model", costs]
    record = record_of(*flags, *outputs, "--measure-seconds", 0.5)
    assert (record["measured"]["turns"], record["measured"]["starts"]) == ("step", 3)
    assert record["cost_model"]["source"] == "measured"
    finalists = record["measured"]["finalists"]
    assert {one["options"]["block_size"] for one in finalists} == {8, 16}
    assert all(one["measured"]["output_throughput"] > 0 for one in finalists)
    assert EngineConfig.load(config).block_size == record["recommended"]["block_size"]
    assert "# Mine" in config.read_text()

    cached, loaded = (
        record_of(*flags, "--no-measure", *more) for more in ([], ["--cost-model", costs])
    )
    assert cached["cost_model"]["source"] == "cached"
    assert record["candidates"] == cached["candidates"] == loaded["candidates"]
    assert "in a batch" in minivllm("report", costs).stdout
    assert json.loads(costs.read_text())["options"] == {"device": "cpu", "threads": 1}
    other = minivllm(*flags, "--model", tiny("gpt2"), "--cost-model", costs, status=2)
    assert "Give that as --model" in other.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("block-size --candidates 8,0", "--candidates must be a whole number"),
        ("block-size --candidates 512", "can only be simulated"),
        ("block-size --input-len 600", "--clip-lengths, --scale-lengths or --no-measure"),
        ("block-size --no-measure --kv-cache-memory 1KiB", "smaller than one block of 256"),
        ("block-size --max-regret 3", "must be a percentage"),
        ("cache --sizes 1,4", "less than one block"),
        ("scheduler --policies best", "--policies must be one of"),
        ("cache --input-len 10", "share no prefix"),
    ],
)
def test_bad_input(tiny, arguments, message):
    assert message in minivllm("tune", *arguments.split(), "--model", tiny(), status=2).stderr
