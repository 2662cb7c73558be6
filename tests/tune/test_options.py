"""The tuners, `doctor` and `--dry-run` take the engine's options as the engine does."""

import json
from dataclasses import asdict, fields, replace

import pytest

from minivllm import LLM, EngineConfig
from minivllm.core.step import Span, StepPlan
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.runtime.resolve import open_backend
from minivllm_bench.diagnostics.doctor.fit import check_fit
from minivllm_bench.own_engine import OwnEngine
from minivllm_bench.tune import attention_timers, built_in, calibration, cost_lookup, cost_model
from minivllm_bench.tune.dataset import load_dataset
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.tune.tuner import Tuner
from minivllm_bench.workloads.options import WorkloadOptions
from support.commands import busy_machine, minivllm, record_of, small
from support.models import edited_copy

CALIBRATED = {
    "revision": "v1",
    "load_format": "dummy",
    "dtype": "float16",
    "quantization": "int4",
    "group_size": 32,
    "kv_cache_dtype": "int8",
    "arithmetic": "float32",
    "device": "cpu",
    "backend": "reference",
    "threads": 1,
    "sliding_window": 64,
    "gpu_memory_utilization": 0.5,
    "enforce_eager": True,
    "compile": True,
}
SIMULATED = {
    "block_size": 8,
    "scheduling_policy": "sjf",
    "ageing_seconds": 0,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 8,
    "max_model_len": 50,
    "enable_prefix_caching": False,
    "eviction_policy": "lfu",
    "swap_space": 0.01,
    "kv_cache_memory": "1MiB",
    "num_kv_blocks": 100,
    "seed": 1,
}
REFUSED = {"speculative_model": "ngram", "kv_store": "redis://127.0.0.1:1"}
# The first release took these flags, and tuned one device.
WARNED = {
    "num_speculative_tokens": 3,
    "tensor_parallel_size": 2,
    "pipeline_parallel_size": 2,
    "data_parallel_size": 2,
    "enable_expert_parallel": None,
    "distributed_executor_backend": "ray",
    "ray_address": "auto --distributed-executor-backend ray",
    "worker_timeout": 5,
    "kv_store_timeout": 1,
}
WORK = {"input_len": "40:90", "output_len": "20:60", "num_prompts": 12}
QUICK = ["--input-len", 20, "--output-len", 4, "--num-prompts", 2, "--no-measure"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def fits(monkeypatch):
    """The options of each calibration. Its worker is replaced by one that assumes the costs."""
    calls = []

    def call(self, method, report, options, block_sizes):
        calls.append(options)
        config = EngineConfig(**options)
        costs = cost_model.assumed(config, Checkpoint(config.model))
        given = {name: value for name, value in options.items() if name != "model"}
        return asdict(costs) | {"options": given}

    monkeypatch.setattr(cost_lookup.WorkerProcess, "__init__", lambda *_: None)
    monkeypatch.setattr(cost_lookup.WorkerProcess, "__exit__", lambda *_: None)
    monkeypatch.setattr(cost_lookup.WorkerProcess, "call", call)
    for name in ("hardware", "versions"):  # These are slow to read.
        monkeypatch.setattr(cost_model, name, lambda *_: {})
    return calls


def tuner_for(model, work=WORK, tuning=None, **options):
    config = EngineConfig.load(model=model, **options)
    dataset = load_dataset(config, WorkloadOptions(**work), None, built_in.chat)
    return Tuner(config, dataset, TuneOptions(**tuning or {}))


def test_every_option_is_walked():
    # A history only chooses the block size, and the speed of swap is assumed in any folder.
    walked = {"model", "length_history", "swap_dir", *CALIBRATED, *SIMULATED, *REFUSED, *WARNED}
    walked.add("mamba_block_size")  # It needs recurrent layers: see bench/test_layer_tools.py.
    walked |= {"runner", "convert"}  # Tuners refuse to pool: see model/test_pooling.py.
    # These bear only on requests for sampling defaults or an adapter, and a tuner's make neither.
    walked |= {"generation_config", "enable_lora", "max_loras", "max_lora_rank"}
    assert walked == {field.name for field in fields(EngineConfig)}


@pytest.mark.parametrize(("name", "value"), CALIBRATED.items())
def test_an_option_reaches_the_calibration_and_the_cache_key(tiny, fits, name, value):
    base = {"quantization": "int8"} if name == "group_size" else {}
    for options in [base, base | {name: value}] * 2:
        tuner_for(tiny(), **options)
    assert [call.get(name) == value for call in fits] == [False, True]


@pytest.mark.parametrize(("name", "value"), SIMULATED.items())
def test_an_option_changes_the_simulation_and_needs_no_calibration(tiny, fits, name, value):
    work = WORK | {"num_prompts": 24, "prefix_len": 32, "num_prefixes": 5, "clip_lengths": True}
    base = {"num_kv_blocks": 20, "scheduling_policy": "ljf"}
    if name == "kv_cache_memory":
        del base["num_kv_blocks"]
    tuners = [tuner_for(tiny(), work, **options) for options in (base, base | {name: value})]
    before, after = (tuner.predict({}, tuner.jobs(tuner.sample(10**6))) for tuner in tuners)
    assert before != after and len(fits) == 1


@pytest.mark.parametrize(("name", "value"), REFUSED.items())
def test_what_is_not_simulated_is_refused(tiny, name, value):
    flag = "--" + name.replace("_", "-")
    words = [flag, *str(value or "").split()]
    run = minivllm("tune", "scheduler", "--model", tiny(), *QUICK, *words, status=2)
    assert flag in run.stderr.partition("Drop")[2]


@pytest.mark.parametrize(("name", "value"), WARNED.items())
def test_an_option_of_several_devices_is_named_as_left_out(tiny, name, value):
    words = ["--" + name.replace("_", "-"), *str(value or "").split()]
    flags = ["--model", tiny(), *QUICK, "--candidates", 16, *words]
    [warning] = record_of("tune", "block-size", *flags)["warnings"]
    assert name in warning


def test_a_deployments_file_still_opens_with_a_warning(tiny, tmp_path):
    (tmp_path / "c.yaml").write_text("tensor_parallel_size: 2\nspeculative_model: ngram")
    flags = ["--model", tiny(), "--config", tmp_path / "c.yaml", *QUICK]
    [warning] = record_of("tune", "block-size", *flags)["warnings"]
    assert "speculative_model, tensor_parallel_size" in warning


def test_a_sliding_window_is_simulated_as_the_engine_runs_it(tiny):
    options = {"num_kv_blocks": 20, "sliding_window": 16, "max_num_batched_tokens": 16}
    options["ageing_seconds"] = 1e9  # Ageing reads the clock, and the two clocks differ.
    tuner = tuner_for(tiny(), tuning={"measure": False}, **options)
    jobs = tuner.jobs(tuner.sample(10**6))
    real = OwnEngine(lambda *_: None)
    real.start({"model": tiny(), "device": "cpu", "threads": 1, **options})
    counters, predicted = real.run(jobs, None)["counters"], tuner.predict({}, jobs)
    for key in ("preemptions", "peak_kv_usage"):
        assert predicted[key] == counters[key]


def test_a_windowed_layer_pays_for_its_window(tiny):
    costs = cost_model.assumed(EngineConfig(model=tiny()), Checkpoint(str(tiny())))
    plan = StepPlan((Span(0, 100, (0,), ()), Span(1, 2, (0,) * 4, ())))
    rates = cost_model.Attention(alone=1e3, batched=1e3, pair=1e6)
    seconds = costs.seconds(plan, rates, 0, {4: 0.5, 1000: 0.5})
    assert round(seconds) == 1e3 * (3 + 100) / 2 + 1e6 * ((3 + 4 + 4 + 4) + (3 + 4 + 5 + 6)) / 2


def test_a_cost_model_of_release_1_opens_by_name_but_is_no_cache_hit(tiny, fits, tmp_path):
    tuner_for(tiny(), quantization="int4")
    [path] = (tmp_path / "cache").rglob("*.json")
    stored = json.loads(path.read_text())
    old = {key: stored[key] for key in stored.keys() - {"options", "warnings"}}
    path.write_text(json.dumps(old))
    named = tuner_for(tiny(), tuning={"measure": False, "cost_model": path}, quantization="int4")
    assert "may not follow --quantization" in named.warnings[0]
    path.chmod(0o444)  # A cache that cannot be written stops nothing.
    again = tuner_for(tiny(), quantization="int4")
    assert again.describe()["cost_model"]["source"] == "measured"


def test_a_read_only_cache_folder_stops_no_tuner(tiny, fits, tmp_path):
    tuner_for(tiny())
    (tmp_path / "cache/minivllm/cost-models").chmod(0o555)
    tuners = tuner_for(tiny()), tuner_for(tiny(), threads=1)
    assert [one.describe()["cost_model"]["source"] for one in tuners] == ["cached", "measured"]


def test_noise_is_kept_with_the_cost_model(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "MAX_ROUNDS", 2)
    monkeypatch.setattr(calibration, "CURVE_SIZES", (1, 2))
    monkeypatch.setattr(attention_timers, "COLD_BYTES", 0)
    options = {"model": str(tiny()), "device": "cpu", "threads": 1}
    with busy_machine():
        measured = calibration.Calibrator.fit(quiet_calibrator(), options, [16])
    path = cost_model.cache_path(EngineConfig(**options), Checkpoint(options["model"]))
    cost_model.CostModel.from_fields(measured).save(path)
    record = record_of("tune", "block-size", *small(tiny()), *QUICK, "--candidates", 16)
    assert record["cost_model"]["source"] == "cached" and "--refit" in record["warnings"][-1]
    assert any("Other processes used" in line for line in record["warnings"])
    report = minivllm("report", path)
    assert "Other processes used" in report.stdout + report.stderr


def quiet_calibrator():
    """Its constructor would take over this process's logging."""
    calibrator = object.__new__(calibration.Calibrator)
    calibrator._report = lambda *_: None
    return calibrator


def test_default_block_sizes_that_the_pool_cannot_hold_are_left_out(tiny):
    flags = ["tune", "block-size", "--model", tiny(), *QUICK, "--num-kv-blocks", 3]
    record = record_of(*flags)
    assert [row["block_size"] for row in record["candidates"]] == [8, 16, 24, 32, 48]
    assert "Left out blocks of 64, 128, 256" in record["notes"][0]
    assert "drop that block size" in minivllm(*flags, "--candidates", "8,64", status=2).stderr


@pytest.mark.parametrize("tuner", ["block-size", "scheduler", "cache"])
def test_help_gives_the_tuners_own_number_of_requests(tuner):
    text = " ".join(minivllm("tune", tuner, "--help").stdout.split())
    assert "16 on a CPU" not in text and "512 of given lengths" in text


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3-longrope", {}),
        ("llama", {"num_kv_blocks": 4}),
        ("llama", {"kv_cache_memory": "30KiB", "kv_cache_dtype": "int8"}),
        ("llama", {"num_kv_blocks": 4, "sliding_window": 8, "max_num_batched_tokens": 8}),
    ],
)
def test_a_dry_run_clips_to_the_engines_limit(tiny, family, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    work = ["--input-len", 600, "--output-len", 1, "--clip-lengths"]
    record = record_of("bench", "--dry-run", *small(tiny(family)), *work, *flags)
    engine = LLM(tiny(family), device="cpu", **options)._engine
    assert record["workload"]["longest_input"] + 1 == engine.factory.max_len


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llama", "max_model_len", 9999),
        ("llama", "quantization", "awq"),
        ("llama", "arithmetic", "int8"),
        ("llama", "speculative_model", "./no/such/folder"),
        ("mixtral", "compile", True),
    ],
)
def test_doctor_and_a_dry_run_refuse_what_the_engine_does(tiny, family, name, value):
    config = EngineConfig(model=tiny(family), device="cpu", **{name: value})
    with pytest.raises(InputError) as engine:
        LLM(**config.changes())
    with pytest.raises(InputError) as doctor:
        check_fit(config, open_backend(config))
    flag = f"--{name.replace('_', '-')}={value}".removesuffix("=True")
    run = minivllm("bench", "--dry-run", *small(tiny(family)), flag, status=2)
    assert str(doctor.value) == str(engine.value) and str(engine.value) in run.stderr


def test_a_dry_run_may_be_for_another_machine(tiny):
    flags = ["--model", tiny(), "--device", "cuda:99", "--input-len", 8]
    record = record_of("bench", "--dry-run", *flags)
    assert record["workload"]["requests"] == 256 and "not start here" in record["warnings"][0]


@pytest.mark.parametrize("with_draft", [False, True])
def test_doctor_sizes_the_pool_by_the_stored_weights_and_the_draft(tiny, tmp_path, with_draft):
    folder = edited_copy(tiny(), tmp_path / "model", dtype="bfloat16")  # They are float32.
    config = EngineConfig(model=folder, device="cpu", kv_cache_memory="200KiB")
    config = replace(config, speculative_model=tiny("gpt2") if with_draft else None)
    fit, _ = check_fit(config, open_backend(config))
    resolved = LLM(**config.changes()).config
    assert (fit["dtype"], fit["kv_tokens"]) == (resolved.dtype, 16 * resolved.num_kv_blocks)
