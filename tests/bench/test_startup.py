"""A start's phases, and whether a cold one is cold."""

import json
import os
import resource
from importlib import import_module
from operator import attrgetter

import pytest

from minivllm import EngineConfig
from minivllm.records.schemas.startup import PHASES
from minivllm_bench.suites.startup import child, page_cache, run
from minivllm_reports.views import view
from support.commands import minivllm, record_of, small


def test_every_timed_function_exists_and_has_a_known_phase():
    for module, functions in child.PHASES.items():
        for path, phase in functions.items():
            assert callable(attrgetter(path)(import_module(module))) and phase in PHASES


def test_a_nested_phase_takes_its_time_from_the_outer_one(monkeypatch):
    ticks = iter(range(100))
    with monkeypatch.context() as patch:
        patch.setattr(child, "STARTED", 0)
        patch.setattr(child.time, "monotonic", lambda: next(ticks))
        clock = child.PhaseClock()
        clock.run("first token", clock.run, "graphs", lambda: None)
        clock.run("weights", lambda: None)
    seconds = {"import standard library": 0, "other": 1, "first token": 2, "graphs": 1}
    assert clock.at_first_token == {"time": 4, "seconds": seconds}


def test_a_file_that_is_said_to_be_dropped_is_read_from_storage(tmp_path):
    file, size = tmp_path / "weights", 1 << 20
    file.write_bytes(os.urandom(size))
    with file.open("rb") as opened:
        assert page_cache.cached_bytes(opened.fileno(), size) == size
    total, cached = page_cache.evict([file, tmp_path / "missing"])
    assert total == size
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    file.read_bytes()
    read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
    if not read:
        pytest.skip("this file system reports no reads")
    assert read >= size - cached > 0


def test_options_reach_the_start_as_flags():
    config = EngineConfig(enable_prefix_caching=False, enforce_eager=True, seed=-1)
    assert run._flags(config) == ["--no-enable-prefix-caching", "--enforce-eager", "--seed=-1"]


@pytest.mark.slow
def test_phases_add_up_and_two_records_compare(tiny, tmp_path, monkeypatch):
    # A model with no tokenizer needs no transformers, and other tests need their files in memory.
    (tmp_path / "config.json").write_bytes((tiny() / "config.json").read_bytes())
    evicted = []
    monkeypatch.setattr(page_cache, "evict", lambda files: evicted.extend(files) or (100, 50))
    flags = [*small(tmp_path), "--load-format", "dummy", "--repeats", "1"]
    record = record_of("bench", "startup", *flags)
    assert (tmp_path / "config.json").resolve() in evicted
    assert any("torch" in path.parts for path in evicted)
    for start in (record["cold"], record["warm"]):
        assert sum(start["phases"].values()) == pytest.approx(start["seconds"], abs=1e-6)
        assert set(start["phases"]) == set(PHASES) - {"tokenizer", "workers"}
        assert min(start["phases"].values()) > 0 and "torch" in start["imports"]
    assert "partly warm" in view(record).warnings[0]

    file = tmp_path / "startup.json"
    file.write_text(json.dumps(record))
    rows = record_of("bench", "compare", file, file)["metrics"]
    assert {row["name"] for row in rows} == {"cold_start_ms", "warm_start_ms"}


def test_a_wrong_model_is_refused_before_any_start(tmp_path):
    assert "config.json" in minivllm("bench", "startup", *small(tmp_path), status=2).stderr
