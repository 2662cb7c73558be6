import os

import pytest
import torch

from minivllm import EngineConfig
from minivllm.config.engine_config import read_config_file
from minivllm.utils import files, host
from minivllm.utils.units import parse_size

CLEAN = "block_size: 24\nkv_cache_memory: 1GiB\nenable_prefix_caching: false\n"
EXPECTED = EngineConfig(block_size=24, kv_cache_memory=2**30, enable_prefix_caching=False)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        b"---\n# vLLM's spelling\n" + CLEAN.replace("_", "-").encode(),
        b'schema_version: 1\nBlock_Size: "24"\nkv_cache_memory: 1024 MiB\n'
        b"enable_prefix_caching: 'no'\nthreads:\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    assert EngineConfig.load(tmp_path / "c.yaml") == EXPECTED


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("enable_prefix_caching: off", False),
        ("enable_prefix_caching: Yes", True),
        ("gpu_memory_utilization: 5e-1", 0.5),
        ("model: 1e-4", "1e-4"),
        ("model: n", "n"),
        ("model: 0123", "0123"),
        ("model: no", "no"),
        ("max_model_len: 32k", 32000),
        ("max_model_len: 1.5k", 1500),
        ("max_num_batched_tokens: 8K", 8192),
    ],
)
def test_yaml_1_1_values(tmp_path, line, value):
    (tmp_path / "c.yaml").write_text(line)
    assert getattr(EngineConfig.load(tmp_path / "c.yaml"), line.partition(":")[0]) == value


@pytest.mark.parametrize(
    ("line", "server"),
    [
        ('uvicorn-log-level: "info"', {}),
        ("uvicorn-log-level: warning", {"disable_uvicorn_access_log": True}),
        ("enable-log-requests: true", {"log_requests": True}),
        ("disable-log-requests: true", {"log_requests": False}),
        ("served-model-name: [0123]", {"served_model_name": "0123"}),
        ("served-model-name: [a, 7]", {"served_model_name": ["a", "7"]}),
        ("no-enable-log-requests: true", {"log_requests": False}),
        ("no-enable-prefix-caching: false", {}),
        ("api-key: 0123", {"api_key": "0123"}),
        ("enable-chunked-prefill: true", {}),
    ],
)
def test_a_file_of_vllm_serve(tmp_path, line, server):
    (tmp_path / "c.yaml").write_text(line)
    assert read_config_file(tmp_path / "c.yaml") == ({}, server)


def test_keywords_override_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text(CLEAN)
    config = EngineConfig.load(tmp_path / "c.yaml", num_kv_blocks=9, dtype=torch.float16)
    assert (config.block_size, config.num_kv_blocks, config.kv_cache_memory) == (24, 9, None)
    assert config.dtype == "float16"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("blok_size: 8", "Unknown option 'blok_size'. Did you mean 'block_size'"),
        ("block_size: 257", "block_size must be a whole number from 1 to 256, or auto, not 257"),
        ("api-key: [a, b]", "takes one api_key"),
        ("no-enable-chunked-prefill: true", "Chunked prefill is always on"),
        ("no-compile: true\ncompile: true", "no_compile and compile"),
        ("block_size: true", "block_size must be"),
        ("block_size: 8\nblock-size: 9", "set again on line 2"),
        ("seed: 1\n\nseed: 1", "set again on line 3"),
        ("dtype: int4", "dtype must be one of auto, float32"),
        ("kv_cache_memory: lots", "a size such as"),
        ("kv_cache_memory: 1GB\nnum_kv_blocks: 4", "Give one"),
        ("- a\n- b", "expected lines of"),
        ("a: 1\n b: [", "line 2: not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("schema_version: 2", "Upgrade minivllm"),
        ("#" * (2**20 + 1), "larger than the limit of 1.0 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(ValueError, match=rf"c\.yaml.*{message}"):
        EngineConfig.load(tmp_path / "c.yaml")


def test_sizes():
    sizes = [parse_size(size) for size in (512, "10MiB", "1.5 GB", "2gi", "3k", "7 B")]
    assert sizes == [512, 10 << 20, 1_500_000_000, 2 << 30, 3000, 7]


def test_container_limits_are_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert host.available_memory() > 0
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert (host.usable_cores(), host.available_memory()) == (1, 0)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        (
            "0::/slurm/job/step",
            {
                "cpu.max": "max 100000",
                "slurm/cpu.max": "150000 100000",
                "slurm/job/cpu.max": "400000 100000",
                "slurm/job/memory.max": "5000",
                "slurm/job/step/memory.max": "9000",
                "slurm/other/memory.max": "10",
            },
        ),
        (
            "5:memory:/a/b\n4:cpu,cpuacct:/c/d\n1:name=systemd:/e",
            {
                "memory/memory.limit_in_bytes": str(2**63 - 4096),
                "memory/a/memory.limit_in_bytes": "5000",
                "cpu/c/d/cpu.cfs_quota_us": "-1",
                "cpu/c/d/cpu.cfs_period_us": "100000",
                "cpu/c/cpu.cfs_quota_us": "150000",
                "cpu/c/cpu.cfs_period_us": "100000",
            },
        ),
        (
            "0::/user.slice/run.scope",
            {
                "user.slice/cpu.max": "150000 100000",
                "user.slice/memory.high": "5000",
                "user.slice/run.scope/memory.high": "max",
                "user.slice/run.scope/memory.max": "9000",
            },
        ),
    ],
    ids=["version 2", "version 1", "systemd's MemoryHigh"],
)
def test_the_tightest_limit_on_the_cgroups_path_holds(tmp_path, monkeypatch, membership, limits):
    for name, content in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "membership")
    assert (host.container_cores(), host.container_memory()) == (1.5, 5000)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ValueError, match="No space left"):
        files.write_atomically(tmp_path / "r.json", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]


@pytest.mark.parametrize("length", ["-1", "auto"])
def test_vllms_negated_switches_and_automatic_length(tmp_path, length):
    text = f"no-enable-prefix-caching: true\nmax-model-len: {length}\nmodel: m\ntokenizer: m"
    (tmp_path / "c.yaml").write_text(text)
    changes = EngineConfig.load(tmp_path / "c.yaml").changes()
    assert changes == {"model": "m", "enable_prefix_caching": False}
