"""Another commit's environment runs that commit's code, and leaves the user's repository alone."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from minivllm import InputError
from minivllm_bench.commits import build
from minivllm_bench.commits.build import build_of
from support.commands import minivllm, require_programs
from support.repositories import PYPROJECT, Repo

INIT = "minivllm/__init__.py"
C_FILE = "kernels/minivllm_kernels/answer.c"
EXTENSION = f"""
[tool.setuptools]
packages = ["minivllm_kernels"]
ext-modules = [{{name = "minivllm_kernels.answer", sources = ["{C_FILE}"], optional = true}}]
"""


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache é"))
    repo = Repo.of_empty_packages(tmp_path / "a repo é")
    monkeypatch.chdir(repo.root)
    return repo


def checkouts():
    return list(Path(os.environ["XDG_CACHE_HOME"]).glob("minivllm/worktrees/*"))


def printed(python, program, **environment):
    command = [python, "-B", "-c", program]
    return subprocess.check_output(command, text=True, env=os.environ | environment).strip()


def test_the_commits_code_is_imported_and_the_repository_is_untouched(repo, monkeypatch):
    old = repo.commit("Old", {INIT: "AGE = 'old'"})
    repo.commit("New", {INIT: "AGE = 'new'"})
    repo.git("bisect", "start")
    repo.write({INIT: "from minivllm.added import AGE", "minivllm/added.py": "AGE = 'edited'"})
    before = repo.contents()
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.root / ".git/index"))  # As in a git hook.
    program = (
        "import importlib.util, minivllm, psutil;"
        "print(minivllm.AGE, importlib.util.find_spec('minivllm.llm'))"
    )
    with build_of(old) as a, build_of(None) as b:
        assert printed(a, program, PYTHONPATH=str(repo.root)) == "old None"
        assert printed(b, program) == "edited None"
    assert repo.contents() == before
    assert not checkouts()


def test_an_interrupted_run_leaves_nothing(repo):
    with pytest.raises(KeyboardInterrupt), build_of("main"):
        raise KeyboardInterrupt
    assert not checkouts()


@pytest.mark.slow
def test_the_next_run_removes_what_a_killed_one_left(repo):
    program = (
        "import os; from minivllm_bench.commits.build import build_of\n"
        "with build_of('main'): os._exit(0)"
    )
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
    assert checkouts()
    with build_of("main"):
        pass
    assert not checkouts()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({INIT: "def"}, r"minivllm/__init__.py: invalid syntax"),
        ({"pyproject.toml": "["}, "pyproject.toml cannot be read"),
        ({"pyproject.toml": ""}, "pyproject.toml lacks 'tool'"),
    ],
)
def test_a_commit_that_does_not_build_says_why(repo, files, message):
    commit = repo.commit("Break", files)
    with (
        pytest.raises(InputError, match=f"{commit[:7]} does not build.*{message}"),
        build_of(commit),
    ):
        pass
    assert not checkouts()


def test_a_wrong_place_or_name_is_refused_in_one_line(repo, tmp_path, monkeypatch):
    def error(folder, *arguments):
        monkeypatch.chdir(folder)
        [line] = minivllm("bench", *arguments, status=2).stderr.splitlines()
        return line

    first = repo.git("rev-parse", "HEAD")
    repo.commit("Second")
    repo.commit("Third")
    shallow = tmp_path / "shallow"
    repo.git("clone", "--quiet", "--depth=1", repo.root.as_uri(), shallow)
    assert "in a git checkout" in error(tmp_path, "ab", "--base", "main")
    assert "is not minivllm" in error(Repo(tmp_path / "other").root, "ab", "--base", "main")
    assert "has no commit '--all'" in error(repo.root, "ab", "--base=--all")
    assert "Drop it" in error(repo.root, "ab", "--base", "main", "--a", "python=python3")
    assert "good one first" in error(repo.root, "bisect", "main", first)
    assert "--unshallow" in error(shallow, "ab", "--base", first)
    repo.git("-C", shallow, "fetch", "--quiet", "--depth=1", "origin", first)
    assert "lacks commits between" in error(shallow, "bisect", first, "main")


@pytest.mark.slow
def test_an_unmet_requirement_is_named_and_installed_for_the_commit_alone(
    repo, tmp_path, monkeypatch
):
    with zipfile.ZipFile(tmp_path / "psutil-0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("psutil.py", "__version__ = '0.1'")
        info = "psutil-0.1.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: psutil\nVersion: 0.1")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    warnings = []
    monkeypatch.setattr(build.logger, "warning", lambda text, *args: warnings.append(text % args))
    repo.commit("Pin", {"pyproject.toml": PYPROJECT.replace("psutil>=5", "psutil<1")})
    program = "import psutil; print(psutil.__version__)"
    with build_of("main") as python:
        assert printed(python, program) == "0.1"
    ours = printed(sys.executable, program)
    assert ours != "0.1" and f"psutil<1 (this environment has {ours})" in warnings[0]


@pytest.mark.native
def test_kernels_are_compiled_only_when_their_sources_change(repo, monkeypatch):
    def answer(ref):
        program = (
            "import ctypes, importlib.util as util;"
            "print(ctypes.CDLL(util.find_spec('minivllm_kernels.answer').origin).answer())"
        )
        with build_of(ref) as python:
            return int(printed(python, program))

    require_programs("gcc")
    compiles = []
    monkeypatch.setattr(build.logger, "info", lambda *_: compiles.append(1))
    monkeypatch.setattr(build, "MAX_KEPT_KERNELS", 1)
    source = "int answer(void) { return %s; }"
    repo.commit("One", {"pyproject.toml": PYPROJECT + EXTENSION, C_FILE: source % 1})
    repo.commit("Only Python", {INIT: "# Changed."})
    assert (answer("main~"), answer("main"), len(compiles)) == (1, 1, 1)
    repo.write({C_FILE: source % 2})
    assert (answer(None), len(compiles)) == (2, 2)
    assert len(list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.zip"))) == 1
    repo.commit("Break", {C_FILE: source % "missing"})
    with pytest.raises(InputError, match=r"do not compile: .*answer\.c.*missing"):
        answer("main")
