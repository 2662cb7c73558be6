"""Models from a hub: what is fetched, from which commit, and what happens without it."""

import json
import shutil

import pytest
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from minivllm import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.runtime.resolve import open_backend
from minivllm.utils.progress import silent
from minivllm_bench.diagnostics.doctor.fit import check_fit
from minivllm_bench.own_engine import OwnEngine
from support.commands import minivllm, record_of, small
from support.hub import mock_hub
from support.models import EOS, TEMPLATE, assert_logprobs_match, edited_copy, load

MODEL = "owner/tiny"
STOP = 7  # Only generation_config.json has it.


@pytest.fixture
def source(tiny, tmp_path):
    changes = {"eos_token_id": [EOS, STOP]}
    return edited_copy(tiny(), tmp_path / "source", "generation_config.json", **changes)


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.first = hub.push(MODEL, source)
        yield hub


def half_fill():
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        hf_hub_download(MODEL, name)


def assert_whole(llm):
    assert llm.get_tokenizer().chat_template == TEMPLATE
    assert llm._engine.checkpoint.eos_ids() == {EOS, STOP}


@pytest.mark.parametrize("absent", ["hub", 404, 403, 401])
@pytest.mark.parametrize("weights", ["one file", "shards"])
def test_a_model_is_fetched_by_name_and_then_needs_no_hub(hub, source, tiny, absent, weights):
    if weights == "shards":
        (source / "model.safetensors").unlink()
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
        model.generation_config.eos_token_id = [EOS, STOP]
        model.save_pretrained(source, max_shard_size="100KB")
    (source / "pytorch_model.bin").write_text("The same weights again.")
    commit = hub.push(MODEL, source)
    hub.absent = absent
    llm = load(MODEL)
    assert_whole(llm)
    assert (llm.config.revision, llm.config.requested.revision) == (commit, None)
    downloaded = sorted(name for method, _, name in hub.requests if method == "GET")
    assert downloaded == sorted({path.name for path in source.iterdir()} - {"pytorch_model.bin"})

    hub.requests.clear()
    assert_whole(load(MODEL))
    assert_whole(load(MODEL, revision=commit))
    assert hub.requests == []


def test_a_branch_that_moves_during_the_download_is_not_followed(hub, tiny):
    hub.after_download = lambda: hub.push(MODEL, tiny("qwen2"))
    assert_logprobs_match(load(MODEL), tiny())


@pytest.mark.parametrize("cache", ["empty", "half filled"])
def test_a_mirror_may_serve_branches_alone(hub, cache):
    hub.serves_commits = False
    if cache == "half filled":
        half_fill()
    llm = load(MODEL)
    assert_whole(llm)
    assert llm.config.revision == hub.first


def test_two_commits_of_such_a_branch_are_not_mixed(hub, tiny, monkeypatch):
    def download_after_a_push(*arguments, **options):
        hub.push(MODEL, tiny("qwen2"))
        return hf_hub_download(*arguments, **options)

    hub.serves_commits = False
    checkpoint = Checkpoint(MODEL)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_after_a_push)
    with pytest.raises(InputError, match="changed during the download"):
        checkpoint.weight_files()


@pytest.mark.parametrize("absent", ["hub", 404])
def test_a_file_that_is_forbidden_for_a_while_is_not_taken_for_absent(hub, absent):
    hub.absent = absent
    hub.broken["generation_config.json"] = 403
    with pytest.raises(InputError, match=r"generation_config\.json .* \(HTTP 403\)"):
        Checkpoint(MODEL)
    hub.broken.clear()
    assert Checkpoint(MODEL).eos_ids() == {EOS, STOP}


def test_a_mirrors_false_404_hides_no_file_from_other_tools(hub):
    hub.broken["generation_config.json"] = 404
    Checkpoint(MODEL)
    hub.broken.clear()
    path = hf_hub_download(MODEL, "generation_config.json")
    assert try_to_load_from_cache(MODEL, "generation_config.json") == path
    assert Checkpoint(MODEL).eos_ids() == {EOS, STOP}


@pytest.mark.parametrize("branch", ["still", "moved", "moved, and the old commit is gone"])
def test_a_half_filled_cache_is_completed(hub, source, tmp_path, branch):
    half_fill()
    expected = hub.first
    if "moved" in branch:
        latest = hub.push(MODEL, edited_copy(source, tmp_path / "new", rms_norm_eps=0.1))
    if "gone" in branch:
        del hub.commits[MODEL, hub.first]
        expected = latest
    llm = load(MODEL)
    assert_whole(llm)
    assert llm.config.revision == expected


def test_a_listing_that_another_tool_cached_shows_that_the_cache_is_whole(hub, source, tmp_path):
    for path in source.iterdir():
        hf_hub_download(MODEL, path.name)
    files = {path.name: {"size": 1, "blob_id": "0" * 40} for path in source.iterdir()}
    (trees := tmp_path / "cache" / "models--owner--tiny" / "trees").mkdir()
    (trees / f"{hub.first}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    hub.requests.clear()
    assert_whole(load(MODEL))
    assert hub.requests == []


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "HTTP 503", "HTTP 401", "refused"])
def test_a_half_filled_cache_runs_with_a_warning_when_the_hub_does_not(hub, monkeypatch, cause):
    half_fill()
    if cause == "HF_HUB_OFFLINE":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    elif cause == "refused":
        hub.shutdown()
        hub.server_close()
    else:
        hub.broken["config.json"] = int(cause[-3:])
    run = minivllm("run", "Hi", *small(MODEL), "--max-tokens", 1)
    [warning] = [line for line in run.stderr.splitlines() if line.startswith("warning")]
    assert all(word in warning for word in ("generation_config.json", "chat_template.jinja", cause))


def test_a_download_that_fails_is_an_error_and_the_next_run_completes_it(hub):
    hub.broken["chat_template.jinja"] = 400
    with pytest.raises(InputError, match=r"chat_template\.jinja .* \(HTTP 400\)"):
        load(MODEL)
    hub.broken.clear()
    assert_whole(load(MODEL))


@pytest.mark.parametrize(
    ("model", "revision", "absent", "message"),
    [
        (MODEL, "v9", "hub", "has no revision v9"),
        (MODEL, "v9", 404, "at revision v9 is neither a folder nor a model open to you at http"),
        ("owner/other", None, "hub", r"owner/other is neither .* \(HTTP 401\)"),
        (MODEL, "gguf", "hub", r"has no config\.json"),
        (MODEL, "no-weights", "hub", r"has no model\.safetensors"),
    ],
)
def test_an_error_names_what_the_hub_lacks(hub, source, model, revision, absent, message):
    hub.absent = absent
    for branch, file in {"no-weights": "model.safetensors", "gguf": "config.json"}.items():
        (source / file).unlink()
        hub.push(MODEL, source, branch)
    with pytest.raises(InputError, match=message):
        load(model, revision=revision)


def test_a_revision_is_the_models_and_not_the_draft_models(hub, tiny):
    commit = hub.push(MODEL, tiny("qwen2"), "refs/pr/1")
    llm = load(MODEL, revision="refs/pr/1", speculative_model=MODEL)
    assert (llm.config.revision, llm._engine.checkpoint.spec.family) == (commit, "qwen2")
    assert llm._engine.core.speculator.proposer.runner.config.revision == hub.first


def test_a_folder_has_no_revision(tiny):
    run = minivllm("run", "Hi", *small(tiny()), "--revision", "v2", "--output-json", "-")
    assert "revision v2 is ignored" in run.stderr
    assert json.loads(run.stdout)["options"]["revision"] is None


@pytest.mark.parametrize(
    "command",
    [
        ["run", "Hi", "--max-tokens", 1],
        ["verify", "--max-tokens", 32],
        ["quantize", "--method", "int8", "--output", "out"],
    ],
    ids=lambda command: command[0],
)
def test_a_record_has_the_commit(hub, tiny, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    commit = hub.push(MODEL, tiny("llama-64"), "v2")
    record = record_of(*command, *small(MODEL), "--revision", "v2")
    assert record["options"]["revision"] == commit
    assert {revision for _, revision, _ in hub.requests} == {"v2", commit}


@pytest.mark.parametrize("tuner", ["block-size", "scheduler", "cache", "parallel", "dry run"])
def test_a_plan_has_the_commit(hub, tiny, tmp_path, monkeypatch, tuner):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "costs"))
    commit = hub.push(MODEL, tiny("qwen2"), "v2")
    work = ["--input-len", 20, "--output-len", 4, "--num-prompts", 2, "--prefix-len", 16]
    command = {
        "parallel": ["tune", "parallel", "--devices", 2],
        "dry run": ["bench", "--dry-run", *work],
    }.get(tuner, ["tune", tuner, *work, "--no-measure"])
    path = tmp_path / "record.json"
    run = minivllm(*command, "--model", MODEL, "--revision", "v2", "--output-json", path)
    record = json.loads(path.read_text())
    assert record["revision"] == record.get("options", record)["revision"] == commit
    assert f"{MODEL} at {commit[:7]}" in run.stdout


def test_doctor_has_the_commit(hub):
    config = EngineConfig(model=MODEL)
    fit, _ = check_fit(config, open_backend(config))
    assert fit["revision"] == hub.first


def test_peers_are_given_the_folder_of_the_same_commit(hub, tiny, monkeypatch):
    monkeypatch.setattr("minivllm_bench.harness.worker_process.configure_logging", lambda: None)
    commit = hub.push(MODEL, tiny("qwen2"), "v2")
    started = OwnEngine(silent).start({"model": MODEL, "revision": "v2", "num_kv_blocks": 8})
    assert started["options"]["revision"] == commit
    assert transformers.AutoConfig.from_pretrained(started["folder"]).model_type == "qwen2"


@pytest.mark.service
def test_workers_load_the_drivers_commit(hub, tiny, tmp_path):
    # Another tool fetches a newer commit, and so moves the cache's branch, as the driver starts.
    other = hub.push(MODEL, tiny("qwen2"), "other")
    Checkpoint.configured(EngineConfig(model=MODEL, revision="other")).weight_files()
    Checkpoint(MODEL)
    refs = tmp_path / "cache" / "models--owner--tiny" / "refs"
    hub.after_download = lambda: shutil.copy(refs / "other", refs / "main")
    with load(MODEL, pipeline_parallel_size=2) as llm:
        assert (refs / "main").read_text() == other
        assert llm.config.revision == hub.first
        assert_logprobs_match(llm, tiny())
