"""What ./dev asks pip and uv to install. Both are scripts here, which only log their calls."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

_PIP = """
case $1 in
  config) printf %s "$SETTINGS" ;;
  index) echo "Available versions: $VERSIONS" ;;
  *) echo "pip $*" >>"$LOG"; [ -z "$NO_PIP" ] ;;
esac
"""
_UV = 'echo "uv $* $UV_INDEX_URL $UV_FIND_LINKS $UV_CONSTRAINT" >>"$LOG"; [ -z "$NO_UV" ]'
_COMMAND = '[ -z "$PYTHONDONTWRITEBYTECODE" ]'
_PROGRAMS = {"pip": _PIP, "uv": _UV, "nvidia-smi": '[ -n "$GPU" ]'}
_PROGRAMS |= {"minivllm": _COMMAND, "pytest": _COMMAND}


@pytest.fixture
def dev(tmp_path):
    """dev(command) is the installer calls that the command caused."""
    root = tmp_path / "a clone"
    (root / ".venv/bin").mkdir(parents=True)
    for name in ("dev", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, root)
    for name, script in _PROGRAMS.items():
        (root / ".venv/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / ".venv/bin" / name).chmod(0o755)
    (source := root / "kernels/minivllm_kernels/cpu/csrc/module.c").parent.mkdir(parents=True)
    source.touch()

    def run(command, status=0, **settings):
        (log := tmp_path / "log").write_text("")
        settings = {"PATH": os.environ["PATH"], "LOG": log, "VERSIONS": "2.13.0+cpu"} | settings
        words = [root / "dev", *command.split()]
        assert subprocess.run(words, env=settings, cwd=tmp_path).returncode == status
        return log.read_text()

    run.root, run.source = root, source
    return run


def test_each_command_adds_what_it_needs_and_only_new_source_rebuilds(dev):
    first = dev("minivllm run Hello")
    assert "--editable . " in first and "--excludes" in first
    assert dev("minivllm run Hello") == ""
    for command, extra in {
        "minivllm serve": "serve",
        "minivllm run --distributed-executor-backend=ray": "ray",
        "pytest": "dev",
    }.items():
        calls = dev(command)
        assert f"--extra {extra}" in calls and "--editable" not in calls
        assert ("--excludes" in calls) == (extra == "serve")
    assert dev("minivllm build") == ""
    dev.source.write_text("int changed;")
    assert "--editable .[dev]" in dev("minivllm run Hello")


def test_a_prompts_words_are_not_taken_for_options(dev):
    assert "--extra" not in dev("minivllm run How does a ray tracer use triton kernels?")
    assert "--extra ray" in dev("minivllm bench sweep --backend cpu,triton")


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="needs a machine with no AMD GPU")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"VERSIONS": "3.0.0+cpu, 2.16.0, 2.13.0+cpu, 2.13.0, 2.11.0+cpu"}, ["torch==2.13.0+cpu"]),
        ({"VERSIONS": "2.11.0+cpu"}, ["torch==2.11.0+cpu"]),
        ({"VERSIONS": "2.16.0, 2.9.1+cpu"}, []),
        ({"VERSIONS": ""}, []),
        ({"GPU": "1"}, []),
        ({"TORCH": "2.12.0"}, ["torch==2.12.0"]),
    ],
)
def test_the_choice_of_torch(dev, settings, expected):
    words = dev("minivllm run", **settings).split()
    assert [word for word in words if word.startswith("torch")] == expected


def test_torch_stays_until_another_is_asked_for(dev):
    (dev.root / ".venv/lib/python3/site-packages/torch-2.12.0+cpu.dist-info").mkdir(parents=True)
    assert "torch==2.12.0+cpu" in dev("pytest")
    assert dev("pytest", TORCH="2.12.0") == ""
    assert "torch==2.13.0 " in dev("pytest", TORCH="2.13.0")


def test_uv_is_given_pips_settings(dev):
    settings = [
        ":env:.index-url='file:///chosen'",
        "global.constraint='/caps.txt'",
        r"global.find-links='\n/one\n/two'",
        "global.index-url='file:///overridden'",
    ]
    calls = dev("pytest", SETTINGS="\n".join(settings))
    assert calls.endswith(" file:///chosen /one,/two /caps.txt\n")


@pytest.mark.parametrize("settings", [{"NO_UV": "1"}, {"SETTINGS": "global.no-index='true'"}])
def test_pip_does_what_uv_cannot(dev, settings):
    assert dev("pytest", **settings).endswith(" --editable .[dev]\n")


def test_bytecode_is_cached_even_where_that_is_turned_off(dev):
    assert "--compile-bytecode" not in dev("minivllm run", PYTHONDONTWRITEBYTECODE="1")
    assert "--compile-bytecode" in dev("pytest", PYTHONDONTWRITEBYTECODE="1")


def test_a_failed_install_is_tried_again(dev):
    dev("pytest", status=1, NO_UV="1", NO_PIP="1")
    assert "--editable" in dev("pytest")
