"""Files that commands share, may not write or cannot parse, and what commands print."""

import errno
import fcntl
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from minivllm import EngineConfig
from minivllm.config.yaml_file import update_config
from minivllm.records.record import read_json
from minivllm.text.prompt_file import parse_prompts
from minivllm.utils import files, logs, progress
from minivllm_bench.tune.histogram import read_histogram
from support.commands import COMMAND, eventually, minivllm, record_of, small

BRIEF = ["--input-len", "8", "--output-len", "2", "--num-prompts", "2"]


@pytest.mark.slow
def test_a_second_sweep_on_one_file_is_refused_and_a_killed_one_holds_no_lock(tiny, tmp_path):
    path = tmp_path / "s.json"
    (tmp_path / "link.json").symlink_to(path)
    sweep = ["bench", "sweep", *small(tiny()), *BRIEF, "--output-json"]
    with subprocess.Popen([*COMMAND, *sweep, path, "--repeats", "99"]) as first:
        try:
            eventually(psutil.Process(first.pid).children)  # It has saved nothing yet.
            second = minivllm(*sweep, tmp_path / "link.json", "--repeats", 1, status=2)
        finally:
            first.kill()
    assert "Another command is using" in second.stderr
    with files.locked(path):
        pass
    assert not list(tmp_path.glob(".*"))


def test_a_sweep_does_not_replace_its_own_input(tiny, tmp_path):
    (path := tmp_path / "t.csv").write_text("in,out\n1,2\n")
    flags = [*small(tiny()), "--trace", path, "--output-json", path, "--restart", "--repeats", 1]
    assert "also an input" in minivllm("bench", "sweep", *flags, status=2).stderr


def test_tuners_that_write_one_config_keep_each_others_options(tmp_path):
    options = {f"option_{number}": number for number in range(12)}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda item: update_config(tmp_path / "c", dict([item])), options.items()))
    assert (tmp_path / "c").read_text().count("option_") == 12
    assert os.listdir(tmp_path) == ["c"]


def test_a_file_system_with_no_locks_still_works(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    update_config(tmp_path / "c", {"seed": 1})
    assert "Cannot lock" in caplog.text and EngineConfig.load(tmp_path / "c").seed == 1


def test_a_read_only_output_is_kept(tiny, tmp_path):
    (path := tmp_path / "r.json").write_text("{}")
    path.chmod(0o444)
    run = minivllm("bench", "--dry-run", "--model", tiny(), "--output-json", path, status=2)
    assert "it is read-only" in run.stderr and not run.stdout
    with pytest.raises(ValueError, match="it is read-only"):
        files.write_atomically(path, "new")
    assert path.read_text() == "{}"


def test_a_cache_that_cannot_be_made_stops_nothing(tiny, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("abc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))  # Root cannot write there either.
    flags = [*small(tiny()), *BRIEF, "--no-measure", "--candidates", 16]
    assert record_of("tune", "block-size", *flags)["recommended"]["block_size"] == 16
    assert files.file_digest(tmp_path / "file").startswith("ba7816bf8f01cfea")


def test_a_read_only_cache_is_read_and_left_as_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    real = files.cache_folder("things")
    (real / "old").write_text("kept")
    (real / "old").chmod(0o444)
    real.chmod(0o555)
    assert (files.cache_folder("things") / "old").read_text() == "kept"
    for name in ("old", "new"):
        files.write_atomically(files.cache_folder("things") / name, "more")
    assert [path.read_text() for path in real.iterdir()] == ["kept"]
    assert caplog.text.count("Set XDG_CACHE_HOME") == 1


def test_a_log_line_spells_out_control_characters(capsys, monkeypatch):
    logger = logging.getLogger("minivllm")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(os, "environ", {})
    logs.configure_logging()
    logger.warning("%s", "a\x1b[2J\r\nb\u202e", exc_info=ValueError("c\x07"))
    assert capsys.readouterr().err == "warning: a\\x1b[2J\\r\\nb\\u202e\nValueError: c\\x07\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_spells_out_control_characters(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.progress("a\x1b]0;b") as report:
        report(1, 2)
    assert "a\\x1b]0;b" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_bench_that_is_ended_prints_no_traceback_and_leaves_no_worker(tiny, sent, status):
    flags = [*small(tiny()), "--output-len", "400", "--input-len", "8", "--num-prompts", "9999"]
    with subprocess.Popen([*COMMAND, "bench", *flags], stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"Running"))
        [worker] = psutil.Process(process.pid).children()
        used = worker.cpu_times().user
        eventually(lambda: worker.cpu_times().user > used + 0.05)
        process.send_signal(sent)
        # The pipe closes only when the worker has ended too.
        assert b"Traceback" not in process.stderr.read() and process.wait() == status


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("block_size:\xa032\n", r"line 1: .* no-break space \(U\+00A0\)"),
        ("# a\xa0b\nseed: 1\nblock_size:\xa032\ndtype: auto\n", "line 3: .* no-break space"),
        ("seed: 1\nblock_size: \u202f32\n", "line 2: .* narrow no-break space"),
        ("block_size\u200b: 32\n", "zero width space"),
        ("block_size\uff1a32\n", "fullwidth colon"),
        ("model: 'a\xa0b'\nblock_size: many\n", "block_size must be"),
    ],
)
def test_a_character_that_yaml_takes_for_a_letter_is_named(tmp_path, text, message):
    (tmp_path / "c").write_text(text)
    with pytest.raises(ValueError, match=message):
        EngineConfig.load(tmp_path / "c")


def test_json_names_such_a_character_too():
    with pytest.raises(ValueError, match=r"line 1: not valid JSON .*NO-BREAK SPACE"):
        parse_prompts('{"prompt":\xa0"a"}', "p.jsonl")


def test_data_in_a_markdown_fence_is_read_and_a_prompt_keeps_its_own(tmp_path):
    def fenced(text):
        (tmp_path / "f").write_text(f"```text\n{text}\n```\n")
        return tmp_path / "f"

    assert EngineConfig.load(fenced("seed: 7")).seed == 7
    assert read_json(fenced('{"a": 1}')) == {"a": 1}
    assert read_histogram(fenced("100,3")).counts == {100: 3}
    [entry] = parse_prompts(fenced(json.dumps({"prompt": "```\nx\n```"})).read_text(), "p")
    assert (entry.where, entry.prompt) == ("p, line 2", {"prompt": "```\nx\n```"})


def out_of_memory(*_, **__):
    raise MemoryError


@pytest.mark.parametrize("step", ["charset_normalizer.from_bytes", "json.JSONDecoder.raw_decode"])
@pytest.mark.parametrize(
    "command",
    ["bench --dry-run --trace", "bench --dry-run --prompts", "report", "bench compare f.json"],
)
def test_memory_that_runs_out_in_a_file_is_blamed_on_it(tmp_path, monkeypatch, command, step):
    monkeypatch.chdir(tmp_path)
    Path("f.json").write_text('{"input_len": 1, "output_len": 1}')
    monkeypatch.setattr(step, out_of_memory)
    assert (
        "Out of memory while reading f.json"
        in minivllm(*command.split(), "f.json", status=2).stderr
    )


def test_prose_around_fenced_json_is_no_data_but_in_plain_text_it_is_a_prompt(tmp_path):
    text = 'My prompts:\n```json\n{"prompt": "a"}\n```\nThat is all.\n'
    assert [entry.where for entry in parse_prompts(text, "p.jsonl")] == ["p.jsonl, line 3"]
    assert len(parse_prompts(text, "p")) == 5
    (tmp_path / "r").write_text(text)
    assert read_json(tmp_path / "r") == {"prompt": "a"}
    with pytest.raises(ValueError, match=r"line 1: .*Remove the text 'My prompts:'"):
        parse_prompts('My prompts:\n{"prompt": "a"}', "p.jsonl")
