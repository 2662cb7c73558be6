"""What release 1 offered and stored keeps working. freeze.py made the files in 1/."""

import gzip
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from minivllm import LLM, EngineConfig, SamplingParams
from release.surface import surface
from support.commands import minivllm, record_of, small
from support.models import TINY, VOCAB, assert_logprobs_match, load, random_prompt, save_random
from support.servers import fetch, serving

COMMIT = "c35b6fd2c2fb75a038a4a22735c5560c75f365af"
FROZEN = Path(__file__).with_name("1")
LLAMA = FROZEN / "models" / "llama"
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
STORES = json.loads(gzip.decompress((FROZEN / "kv_store.json.gz").read_bytes()))
WORK = ["--input-len", 20, "--output-len", 3, "--num-prompts", 2, "--num-kv-blocks", 64]


@pytest.fixture
def as_frozen(monkeypatch):
    monkeypatch.chdir(FROZEN)
    monkeypatch.setenv("MINIVLLM_CPU_ISA", "portable")


def test_every_command_flag_and_argument_is_still_taken():
    frozen, present = json.loads((FROZEN / "surface.json").read_text()), surface()
    for name, parameters in frozen.items():
        assert {key: present[name].get(key) for key in parameters} == parameters, name
        added = present[name].keys() - parameters.keys()
        assert not [key for key in added if present[name][key]["required"]], name


def test_a_program_that_uses_the_python_interface(tmp_path):
    runpy.run_path(str(FROZEN / "python_interface.py"))["main"](LLAMA, tmp_path)


def test_the_routes_and_metrics():
    names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "weight_bytes"]
    names += ["kv_cache_bytes", "gpu_reserved_bytes", "prompt_tokens_total"]
    names += ["generation_tokens_total", "prefix_cache_queries_total", "prefix_cache_hits_total"]
    names += ["num_preemptions_total", "request_success_total", "request_errors_total"]
    histograms = ["time_to_first_token", "inter_token_latency", "e2e_request_latency"]
    names += [f"{name}_seconds_count" for name in (*histograms, "request_queue_time")]
    bodies = {
        "/health": None,
        "/v1/models": None,
        "/v1/models/tiny": None,
        "/v1/completions": {"prompt": "Hi"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        "/generate": {"prompt": "Hi"},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [5]},
    }
    with serving(LLAMA) as server:
        statuses = {path: fetch(server.url + path, body)[0] for path, body in bodies.items()}
        assert statuses == dict.fromkeys(bodies, 200)
        assert all(server.metric(name, model_name="tiny") >= 0 for name in names)


def test_the_example_extension(tmp_path, monkeypatch):
    project = (FROZEN / "tiled_attention" / "pyproject.toml").read_text()
    entries = project[project.index("[project.entry-points") :].replace("project.entry-points.", "")
    (info := tmp_path / "tiled_attention-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tiled-attention\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entries.replace('"', ""))
    shutil.copy(FROZEN / "tiled_attention" / "tiled_attention.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tiled_attention", raising=False)

    shape = TINY["llama"][1]
    config = transformers.AutoConfig.for_model("seed_oss", vocab_size=VOCAB, head_dim=16, **shape)
    save_random(transformers.AutoModelForCausalLM, config, tmp_path / "seed")
    for model in (tmp_path / "seed", FROZEN / "models" / "gemma3"):
        assert_logprobs_match(load(model, "tiled", block_size=4), model)
    llm = LLM(LLAMA, scheduling_policy="short-prompts", max_num_seqs=1)
    chunks = llm.stream(list(map(random_prompt, (9, 2, 5))), SamplingParams(max_tokens=1))
    assert [chunk.index for chunk in chunks] == [1, 2, 0]
    assert Path(sys.modules.pop("tiled_attention").__file__).parent == tmp_path


@pytest.mark.parametrize("path", sorted(FROZEN.glob("records/*")), ids=lambda path: path.stem)
def test_a_record_opens_whole(path):
    stored = json.loads(path.read_text())
    assert record_of("report", path)["records"] == stored.get("records", [stored])
    assert len(minivllm("report", path, "--format", "csv").stdout.splitlines()) > 1


@pytest.mark.slow
def test_a_stored_benchmark_is_compared_with_a_new_one(as_frozen, tmp_path):
    minivllm("bench", *small("models/llama"), *WORK, "--output-json", tmp_path / "new.json")
    sides = "records/bench.throughput.json", tmp_path / "new.json"
    record = record_of("bench", "compare", *sides, "--max-regression", "1000000%", status=None)
    rows = {row["name"]: row for row in record["metrics"]}
    stored = json.loads(Path(sides[0]).read_text())
    measured = [repeat["metrics"]["output_throughput"] for repeat in stored["repeats"]]
    assert min(measured) <= rows["output_throughput"]["a"] <= max(measured)
    assert record["refusal"] is None and not record["differences"]["workload"]
    # Options that came later must not part the runs of one history.
    old, new = (json.loads(Path(side).read_text()) for side in sides)
    options = {name: new["options"][name] for name in old["options"]}
    (tmp_path / "old.json").write_text(json.dumps(new | {"options": options, "label": "old"}))
    [group] = record_of("bench", "history", tmp_path)["groups"]
    assert len(group["runs"]) == 2


def test_the_config_history_and_cost_model(as_frozen, tmp_path):
    tuned = json.loads((FROZEN / "records" / "tune.block-size.json").read_text())
    assert EngineConfig.load("tuned.yaml").block_size == tuned["recommended"]["block_size"]

    history = shutil.copy("history.json", tmp_path)
    stored = json.loads(Path(history).read_text())
    load(LLAMA, length_history=history, block_size="auto").generate(EXPECTED["prompt"], GREEDY)
    added = json.loads(Path(history).read_text())
    assert added["lengths"] == stored["lengths"] | {"48": 1}
    assert added["output_tokens"] == stored["output_tokens"] + 8

    flags = ["--no-measure", "--cost-model", "cost_model.json"]
    predicted = record_of("tune", "scheduler", *small("models/llama"), *WORK, *flags)
    before = json.loads((FROZEN / "records" / "tune.scheduler.json").read_text())
    rates = [[row["output_throughput"] for row in one["candidates"]] for one in (predicted, before)]
    assert rates[0] == pytest.approx(rates[1])


def test_snapshots():
    growth = record_of("memdiff", FROZEN / "before.pkl.gz", FROZEN / "after.pkl.gz")
    site = growth["sites"][0]
    assert (site["file"], site["line"], site["delta_bytes"]) == ("train.py", 3, 4 * 4096)
    engine = FROZEN / "engine.pkl.gz"
    assert "blocks" in minivllm("memdiff", engine, engine).stdout


@pytest.mark.parametrize("method", EXPECTED["quantised"])
def test_a_quantised_checkpoint_gives_the_same_tokens(as_frozen, method):
    [output] = load(f"models/{method}").generate(EXPECTED["prompt"], GREEDY)
    assert output.outputs[0].token_ids == EXPECTED["quantised"][method]


@pytest.mark.service
@pytest.mark.parametrize("stored", STORES, ids=lambda one: str(one["options"]))
def test_a_kv_store_is_hit_and_filled_alike(as_frozen, store, stored):
    config = EngineConfig(device="cpu", threads=1, num_kv_blocks=64, **stored["options"])

    def answer():
        with LLM(config=replace(config, kv_store=store.url, kv_store_timeout=20)) as llm:
            [output] = llm.generate(EXPECTED["prompt"], GREEDY)
        return output.num_cached_tokens, output.outputs[0].token_ids

    assert answer() == (0, stored["tokens"])
    assert {key.decode() for key in store.scan_iter()} == stored["values"].keys()
    store.mset({key: bytes.fromhex(value) for key, value in stored["values"].items()})
    assert answer() == (32, stored["tokens"])


@pytest.fixture(scope="module")
def release_python(tmp_path_factory):
    """An interpreter that has the release's source, and borrows our dependencies."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=FROZEN.parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone that has the release's commit")
    root = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(root, filter="data")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "venv"], check=True)
    [packages] = root.glob("venv/lib/*/site-packages")
    folders = [root / name for name in (".", "benchmarks", "cli", "kernels", "reports")]
    paths = [*folders, Path(transformers.__file__).parents[1]]
    (packages / "release.pth").write_text("\n".join(map(str, paths)))
    return root / "venv" / "bin" / "python"


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["ours", "the release's"])
def test_bench_ab_runs_against_the_release(release_python, tmp_path, driver):
    pythons = [sys.executable, release_python]
    python, other = pythons if driver == "ours" else reversed(pythons)
    # The release's C kernels are not built here.
    words = ["bench", "ab", *small(LLAMA), *WORK, "--backend", "reference", "--repeats", 2]
    words += ["--a", f"python={other}", "--max-regression", "1000000%", "--output-json", "-"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, "-m", "minivllm_cli", *map(str, words)]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    a, b = json.loads(output)["runs"]
    assert a["total_output_tokens"] == b["total_output_tokens"] == 6
    assert a["kv_use"] and b["kv_use"] and a["peak_kv_bytes"] == b["peak_kv_bytes"]
    assert a["versions"]["build"] != b["versions"]["build"]
