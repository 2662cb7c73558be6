import os

import pytest
import torch

from minivllm import EngineConfig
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
    ],
)
def test_yaml_1_1_values(tmp_path, line, value):
    (tmp_path / "c.yaml").write_text(line)
    assert getattr(EngineConfig.load(tmp_path / "c.yaml"), line.partition(":")[0]) == value


def test_keywords_override_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text(CLEAN)
    config = EngineConfig.load(tmp_path / "c.yaml", num_kv_blocks=9, dtype=torch.float16)
    assert (config.block_size, config.num_kv_blocks, config.kv_cache_memory) == (24, 9, None)
    assert config.dtype == "float16"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("blok_size: 8", "Unknown engine option 'blok_size'. Did you mean 'block_size'"),
        ("block_size: 257", "block_size must be a whole number from 1 to 256, or auto, not 257"),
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


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ValueError, match="No space left"):
        files.write_atomically(tmp_path / "r.json", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]
