"""A record names the commit that git itself names."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from minivllm import load_records
from minivllm.records.git import git_state

RECORDS = Path(__file__).parents[1] / "release/1/records"


def git(root, *arguments):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    command = ["git", *identity, "-C", str(root), *map(str, arguments)]
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2026-01-02T05:04:05+02:00")
    root = tmp_path / "a checkout"
    (root / "minivllm").mkdir(parents=True)
    (root / "minivllm/__init__.py").touch()
    git(root, "init", "--initial-branch=main")
    git(root, "add", ".")
    git(root, "commit", "-m", "First")
    git(root, "commit", "--allow-empty", "-m", "Second\n\nparent of nothing")
    return root


def installed(folder, origin):
    (folder / "minivllm-1.dist-info").mkdir(parents=True)
    (folder / "minivllm-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    return folder / "minivllm"


def test_a_checkout_as_it_changes(root):
    (root / "result.json").touch()
    assert git_state(root / "minivllm") == {
        "commit": git(root, "rev-parse", "HEAD"),
        "branch": "main",
        "dirty": False,
        "committed": "2026-01-02T03:04:05+00:00",
        "subject": "Second",
        "parents": [git(root, "rev-parse", "HEAD~")],
        "commit_count": 2,
    }
    git(root, "commit", "--allow-empty", "--allow-empty-message", "-m", "")
    (root / "minivllm/__init__.py").write_text("edited")
    state = git_state(root / "minivllm")
    assert (state["subject"], state["dirty"], state["commit_count"]) == ("", True, 3)


def test_a_shallow_clone_knows_its_parent(root, tmp_path):
    git(tmp_path, "clone", "--depth=1", root.as_uri(), "clone")
    state = git_state(tmp_path / "clone/minivllm")
    assert (state["parents"], state["commit_count"]) == ([git(root, "rev-parse", "HEAD~")], None)


def test_ci_names_the_branch_of_its_own_commit_only(root, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", git(root, "rev-parse", "HEAD"))
    git(root, "checkout", "--detach")
    for head, ref, branch in [
        ("", "refs/tags/v1", None),
        ("", "refs/heads/fix/it", "fix/it"),
        ("topic", "refs/pull/1/merge", "topic"),
    ]:
        monkeypatch.setenv("GITHUB_HEAD_REF", head)
        monkeypatch.setenv("GITHUB_REF", ref)
        assert git_state(root / "minivllm")["branch"] == branch
    git(root, "checkout", "HEAD~")
    assert git_state(root / "minivllm")["branch"] is None


def test_a_hook_and_another_owner_change_nothing(root, tmp_path, monkeypatch):
    expected = git_state(root / "minivllm")
    if os.geteuid() == 0:
        os.chown(root, 12345, 12345)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "index"))
    assert git_state(root / "minivllm") == expected


def test_no_commit_is_guessed(root, monkeypatch):
    (root / ".venv/minivllm").mkdir(parents=True)
    (root / ".venv/minivllm/__init__.py").touch()
    assert git_state(root / ".venv/minivllm") is None
    monkeypatch.setenv("PATH", "")
    assert git_state(root / "minivllm") is None


def test_an_installed_build(root, tmp_path):
    for revision, branch in [("main", "main"), ("abc1", None)]:
        origin = {"vcs_info": {"vcs": "git", "commit_id": "abc123", "requested_revision": revision}}
        state = git_state(installed(tmp_path / revision, origin))
        assert state == {"commit": "abc123", "branch": branch, "dirty": False}
    package = installed(tmp_path / "site", {"url": root.as_uri(), "dir_info": {}})
    assert git_state(package) == git_state(root / "minivllm")
    os.utime(root / "minivllm/__init__.py", (2**32, 2**32))
    assert git_state(package) is None


def test_each_side_has_its_commit_in_a_data_frame(tmp_path):
    record = json.loads((RECORDS / "bench.ab.json").read_text())
    record["git"] = {"commit": "b", "branch": None, "dirty": True}
    record["runs"][0]["git"] = {"commit": "a", "branch": "main", "dirty": False}
    (tmp_path / "ab.json").write_text(json.dumps(record))
    frame = load_records([tmp_path / "ab.json", RECORDS / "bench.latency.json"])
    rows = frame[["git.commit", "git.branch", "git.dirty"]].drop_duplicates()
    assert rows.iloc[:2].values.tolist() == [["a", "main", False], ["b", "", True]]
    assert rows.iloc[2]["git.commit"] == ""
    assert rows["git.dirty"].isna().tolist() == [False, False, True]
