"""Finding a file, on disk or on the hub, refusing a bad one, and the commands on a good one."""

import importlib.util
import shutil
import struct

import gguf
import pytest

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.gguf.locate import choose_file
from minivllm.text.tokenizer import Tokenizer
from minivllm_bench.diagnostics.verify.dequantised import dequantised_state_dict
from minivllm_bench.peers.gguf_export import GgufExporter
from support.commands import minivllm, record_of, small
from support.gguf_models import FIXTURES, original, rewrite
from support.hub import mock_hub
from support.models import load

LLAMA, MIXED = FIXTURES / "llama.gguf", FIXTURES / "llama-mixed.gguf"
SHARDS = sorted(FIXTURES.glob("split-*"))
REPO = "owner/Tiny-GGUF"


def refusal(model, revision=None):
    with pytest.raises(InputError) as caught:
        Checkpoint(str(model), revision)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    data, path = LLAMA.read_bytes(), tmp_path / "cut.gguf"
    for size in [0, 3, 6, 20, *range(100, 12_000, 397), len(data) // 2, len(data) - 40]:
        path.write_bytes(data[:size])
        assert "cut short" in refusal(path)


def test_a_reranker_is_refused(tmp_path):
    changes = {"llama.pooling_type": gguf.PoolingType.RANK.value}
    assert "llama.pooling_type" in refusal(rewrite(LLAMA, tmp_path / "rank.gguf", changes))


def _with_new_type(data):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    return data[:at] + struct.pack("<I", 999) + data[at + 4 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: b"tjgg" + data[4:], "came before GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF" + struct.pack("<I", 4) + data[8:], "version 4, which is too new"),
        (lambda data: b"GGUF" + struct.pack("<I", 1) + data[8:], "too old"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:24] + b"\xff" * 99 + data[123:], "fetch it again"),
        (lambda data: data.replace(b"blk.1.attn_q.w", b"blk.1.attn_z.w"), "tensor blk.1.attn_z"),
        (_with_new_type, "tensor type that is too new"),
    ],
)
def test_a_foreign_or_too_new_file_is_refused(tmp_path, change, message):
    (tmp_path / "bad.gguf").write_bytes(change(LLAMA.read_bytes()))
    assert message in refusal(tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.architecture": "clip"}, "vision projector"),
        ({"general.architecture": "mamba"}, "'mamba', which is not supported in GGUF: only llama"),
        ({"llama.block_count": ...}, "lacks the key llama.block_count"),
        ({"llama.attention.head_count_kv": 3}, "bad.gguf: Heads must"),
    ],
)
@pytest.mark.slow
def test_a_file_that_is_no_supported_model_is_refused(tmp_path, changes, message):
    assert message in refusal(rewrite(LLAMA, tmp_path / "bad.gguf", changes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek", {"deepseek2.expert_gating_func": 1}, "only DeepSeek-V3's routing"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "LFM2 with a sliding window"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "Granite without RoPE"),
        ("glm4", {"glm4.rope.dimension_sections": [2, 1, 1, 0]}, "GLM-4V"),
        ("qwen35", {"prism.hadamard.version": 1}, "Hadamard"),
    ],
)
@pytest.mark.slow
def test_a_variant_that_would_run_wrongly_is_refused(tmp_path, name, changes, message):
    assert message in refusal(rewrite(FIXTURES / f"{name}.gguf", tmp_path / "bad.gguf", changes))


@pytest.mark.slow
def test_a_missing_or_misshapen_tensor_is_named(tmp_path):
    for key, data in {
        "blk.1.ffn_up.weight": lambda one: None,
        "output.weight": lambda one: one.data[:9],
    }.items():

        def convert(tensor, key=key, data=data):
            return data(tensor) if tensor.name == key else tensor.data, tensor.tensor_type

        with pytest.raises(InputError, match=f"{key}.*Convert the model again"):
            load(rewrite(MIXED, tmp_path / "bad.gguf", convert=convert))


@pytest.mark.slow
def test_the_peers_export_writes_what_we_read_and_refuses_other_families(tmp_path):
    GgufExporter.convert(None, str(LLAMA), False, "float32", None, str(tmp_path))
    written, due = (
        {tensor.name: tensor.data.tolist() for tensor in gguf.GGUFReader(path).tensors}
        for path in (tmp_path / "float32.gguf", LLAMA)
    )
    assert written == due
    for family in ("smollm3", "granite", "glm4", "lfm2"):
        with pytest.raises(InputError, match=f"This {family} model is not converted"):
            GgufExporter.convert(None, str(FIXTURES / f"{family}.gguf"), False, "float32", None, "")


@pytest.mark.slow
def test_verify_gives_transformers_the_experts_that_it_takes_only_fused():
    actual = dequantised_state_dict(Checkpoint(str(FIXTURES / "gptoss.gguf")))
    for key, due in original("gptoss").state_dict().items():
        assert actual[key].equal(due), key


def test_a_missing_or_renamed_shard_is_named(tmp_path):
    second = shutil.copy(SHARDS[1], tmp_path)
    assert f"{SHARDS[0].name} is missing" in refusal(second)
    shutil.copy(SHARDS[0], tmp_path)
    assert f"{SHARDS[2].name} is missing" in refusal(second)
    assert "is one of 3 shards" in refusal(shutil.copy(SHARDS[0], tmp_path / "model.gguf"))


def test_a_wrong_name_says_what_there_is(tmp_path):
    assert "does not exist" in refusal(tmp_path / "model.gguf")
    assert "holds GGUF files. Name one" in refusal(FIXTURES)
    assert "has no Q6_K file. It has deepseek-Q8_0.gguf" in refusal(f"{FIXTURES}:Q6_K")
    assert "several Q8_0 files" in refusal(f"{FIXTURES}:Q8_0")


def test_a_type_matches_whole_words_of_a_models_name():
    wanted = {
        "F16": "m-f16.gguf",
        "BF16": "BF16/m-BF16-00001-of-00002.gguf",
        "Q4_K": "m.Q4_K.gguf",
        "q4_k_m": "m-Q4_K_M.gguf",
        "Q4_0": "m-Q4_0.gguf",
        "UD-Q4_0": "m-UD-Q4_0.gguf",
        "Q2_K_XL": "m-UD-Q2_K_XL.gguf",
    }
    others = ["mmproj-F16.gguf", "m-Q4_0_4_4.gguf", "BF16/m-BF16-00002-of-00002.gguf", "m-F16.txt"]
    assert {tag: choose_file("", [*others, *wanted.values()], tag) for tag in wanted} == wanted


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "repo" / "Q8_0").mkdir(parents=True)
    for shard in SHARDS:
        shutil.copy(shard, tmp_path / "repo" / "Q8_0")
    shutil.copy(LLAMA, tmp_path / "repo" / "Tiny-F16.gguf")
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit = hub.push(REPO, tmp_path / "repo")
        hub.lists_files = True
        yield hub


def test_only_the_types_files_are_fetched_and_then_need_no_hub(hub):
    checkpoint = Checkpoint(f"{REPO}:Q8_0")
    assert (checkpoint.commit, checkpoint.stored_scheme.method) == (hub.commit, "gguf")
    assert {name for _, _, name in hub.requests} == {f"Q8_0/{shard.name}" for shard in SHARDS}
    hub.requests.clear()
    hub.lists_files = False
    for revision in (None, hub.commit):
        assert Checkpoint(f"{REPO}:q8_0", revision).path == checkpoint.path
    assert not hub.requests

    checkpoint.weight_files()[2].unlink()  # As after a download that was interrupted.
    assert Checkpoint(f"{REPO}:Q8_0").path == checkpoint.path


@pytest.mark.parametrize("name", [f"{REPO}:f16", f"{REPO}/Tiny-F16.gguf"])
def test_a_mirror_need_not_list_its_files(hub, name):
    hub.lists_files = False
    assert Checkpoint(name).path.read_bytes() == LLAMA.read_bytes()


def test_what_the_hub_lacks_is_named(hub):
    assert "has no Q4_0 file. It has Q8_0/split" in refusal(f"{REPO}:Q4_0")
    assert "has no other.gguf" in refusal(f"{REPO}/other.gguf")
    assert "has no revision v2" in refusal(f"{REPO}:F16", "v2")
    assert "nor a model open to you" in refusal("owner/absent:F16")
    assert f"as in {REPO}:Q4_K_M" in refusal(REPO)
    hub.lists_files = False
    assert "lists no files" in refusal(f"{REPO}:Q4_0")


@pytest.mark.slow
def test_run_verify_and_quantize_take_a_file(hub, tmp_path):
    assert minivllm("run", *small(f"{REPO}:Q8_0"), "--max-tokens", "3", "Hello").stdout
    for name in ("llama3", "qwen3moe-Q4_0"):
        minivllm("verify", *small(FIXTURES / f"{name}.gguf"))
    out = tmp_path / "int8"
    minivllm("quantize", *small(LLAMA), "--method", "int8", "--output", out)
    source, made = Checkpoint(str(LLAMA)), Checkpoint(str(out))
    assert made.eos_ids() == source.eos_ids()
    assert Tokenizer(out).encode("Hello <tool>") == Tokenizer(LLAMA).encode("Hello <tool>")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="needs llama-cpp-python")
def test_llama_cpp_runs_the_very_same_file():
    workload = ["--input-len", "8", "--output-len", "4", "--num-prompts", "2", "--repeats", "2"]
    record = record_of("bench", *small(SHARDS[0]), *workload, "--baseline", "llama.cpp")
    assert SHARDS[0].stem in str(record)
