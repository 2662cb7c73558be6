"""Installs the project as users do, outside the checkout, and runs what was installed."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.hosted import UNOPTIMISED

ROOT = Path(__file__).parents[1]

pytestmark = [pytest.mark.native, pytest.mark.network]


def call(*command, cwd=None, **environment):
    run = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run


@pytest.fixture
def source(tmp_path):
    """The working tree as a repository of its own, with no build products."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path / "source"
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        call("git", *arguments, cwd=copy)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git, with no compiler"])
def test_an_install_runs_both_commands(tiny, source, tmp_path, monkeypatch, way):
    # This is about packaging, and the optimiser would take minutes.
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\nexec cc "$@" {" ".join(UNOPTIMISED)}\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    requirement = f"git+file://{source}"
    if way == "wheel":  # Through an sdist, which must carry the C headers.
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
        [requirement] = (tmp_path / "dist").glob("*-cp311-abi3-*.whl")
    home = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", home)
    install = [
        "--python",
        home / "bin/python",
        "install",
        "--no-deps",
        "--no-cache-dir",
        requirement,
    ]
    call(sys.executable, "-m", "pip", *install, **({} if way == "wheel" else {"CC": "false"}))
    [packages] = home.glob("lib/*/site-packages")
    assert all(path.name.startswith("minivllm") for path in packages.iterdir())

    [installed] = metadata.distributions(path=[str(packages)])
    [triton] = [one for one in map(Requirement, installed.requires) if one.name == "triton"]
    assert triton.marker.evaluate({"sys_platform": "linux", "extra": ""})  # `build` needs it.

    # The dependencies are borrowed. A path added so does not bring our editable install along.
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    shutil.rmtree(source)
    common = ["--model", tiny(), "--device", "cpu"]
    backend = "cpu back end" if way == "wheel" else "reference back end"
    for arguments in (["run", "Hi"], ["bench", "--input-len", "8", "--output-len", "2"]):
        run = call(
            home / "bin/minivllm", *arguments, *common, "--output-json", "r.json", cwd=tmp_path
        )
        assert backend in (tmp_path / "r.json").read_text()
        assert ("slow reference back end" in run.stderr) == (way != "wheel")
    call(home / "bin/minivllm", "report", "r.json", "-o", "r.html", cwd=tmp_path)


def test_files_compile_at_once_and_a_release_has_no_wheel_without_them(source, tmp_path):
    # This compiler waits for a second one to start, and then fails.
    (started := tmp_path / "started").mkdir()
    (compiler := tmp_path / "cc").write_text(
        f"#!/bin/sh\ncd '{started}'\ntouch $$\n"
        "for _ in $(seq 50); do [ $(ls | wc -l) -gt 1 ] && break; sleep 0.1; done\n"
        "ls >>../seen\nexit 1\n"
    )
    compiler.chmod(0o755)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    environment = os.environ | {"CC": str(compiler), "CIBUILDWHEEL": "1"}
    assert subprocess.run(command, env=environment, capture_output=True).returncode == 1
    assert len(set((tmp_path / "seen").read_text().split())) > 1
    assert not list(source.glob("dist/*"))
