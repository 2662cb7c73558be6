"""The commit that a build of minivllm was made from."""

import json
import logging
import os
import subprocess
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

logger = logging.getLogger(__name__)

_OWN_PACKAGE = Path(__file__).parents[1]
# CI checks out a detached HEAD. These variables name its commit, and then its branch.
_CI_BRANCHES = {
    "GITHUB_SHA": ("GITHUB_HEAD_REF", "GITHUB_REF"),
    "CI_COMMIT_SHA": ("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME", "CI_COMMIT_BRANCH"),  # GitLab.
    "CIRCLE_SHA1": ("CIRCLE_BRANCH",),
    "BUILDKITE_COMMIT": ("BUILDKITE_BRANCH",),
    "BUILD_SOURCEVERSION": ("SYSTEM_PULLREQUEST_SOURCEBRANCH", "BUILD_SOURCEBRANCH"),  # Azure.
    "GIT_COMMIT": ("CHANGE_BRANCH", "BRANCH_NAME", "GIT_BRANCH"),  # Jenkins.
}


def git_state(package: Path = _OWN_PACKAGE) -> dict[str, Any] | None:
    """The commit of the code in this `minivllm` folder, or None if that is not known."""
    # The code that we have loaded cannot change. Another checkout may move between two calls.
    return _own_state() if package == _OWN_PACKAGE else _state(package)


@cache
def _own_state() -> dict[str, Any] | None:
    return _state(_OWN_PACKAGE)


def _state(package: Path) -> dict[str, Any] | None:
    root = package.resolve().parent
    try:
        origin = next(root.glob("minivllm-*.dist-info/direct_url.json"), None)
        return _installed_state(origin) if origin else _checkout_state(root)
    except (OSError, ValueError, LookupError, subprocess.SubprocessError) as error:
        logger.debug("The commit of %s is not known: %s", package, getattr(error, "stderr", error))
        return None


def _installed_state(origin: Path) -> dict[str, Any] | None:
    """`origin` is where an installer notes the repository or the folder that it built."""
    source = json.loads(origin.read_bytes())
    if "dir_info" in source:
        root = Path(unquote(urlsplit(source["url"]).path)).resolve()
        files = _git(root, "ls-files", "-z").split("\0")[:-1]
        # A checkout that was edited or moved since then no longer holds the installed code.
        edited = max((root / file).lstat().st_mtime for file in files)
        return _checkout_state(root) if edited <= origin.stat().st_mtime else None
    commit = source["vcs_info"]["commit_id"]
    revision = source["vcs_info"].get("requested_revision", "")
    branch = _ci_branch(commit) if commit.startswith(revision) else _branch_name(revision)
    return {"commit": commit, "branch": branch, "dirty": False}


def _checkout_state(root: Path) -> dict[str, Any]:
    # An environment may lie inside a repository of which it is no part.
    _git(root, "ls-files", "--error-unmatch", "minivllm/__init__.py")
    status = _git(root, "status", "--porcelain=v2", "--branch", "--untracked-files=no").splitlines()
    head = dict(line[2:].split(" ", 1) for line in status if line.startswith("# "))
    commit, branch = head["branch.oid"], head["branch.head"]
    # Unlike `git log`, the raw commit names its parents in a shallow clone too.
    header, _, message = _git(root, "cat-file", "commit", commit).partition("\n\n")
    fields = [line.split(" ") for line in header.split("\n")]
    seconds = next(int(words[-2]) for words in fields if words[0] == "committer")
    is_shallow = _git(root, "rev-parse", "--is-shallow-repository").strip() == "true"
    return {
        "commit": commit,
        "branch": _ci_branch(commit) if branch == "(detached)" else branch,
        "dirty": any(not line.startswith("# ") for line in status),
        "committed": datetime.fromtimestamp(seconds, UTC).isoformat(),
        "subject": message.partition("\n")[0],
        "parents": [words[1] for words in fields if words[0] == "parent"],
        "commit_count": None if is_shallow else int(_git(root, "rev-list", "--count", commit)),
    }


def _git(root: Path, *arguments: str) -> str:
    # A hook sets GIT_DIR and GIT_INDEX_FILE, which would point git at the hook's repository.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith(("GIT_CONFIG_", "GIT_EXEC_"))
    }
    # In a container, another user often owns the checkout. We already run the code that is in it.
    trust = f"safe.directory={root}"
    command = ["git", "--no-optional-locks", "-c", trust, "-C", str(root), *arguments]
    run = subprocess.run(command, env=environment, capture_output=True, check=True, timeout=30)
    return run.stdout.decode(errors="replace")


def _ci_branch(commit: str) -> str | None:
    """A job may check out other commits too, such as the base. Those are not on its branch."""
    for commit_variable, variables in _CI_BRANCHES.items():
        if os.environ.get(commit_variable) == commit:
            return _branch_name(next(filter(None, map(os.environ.get, variables)), ""))
    return None


def _branch_name(ref: str) -> str | None:
    name = ref.removeprefix("refs/heads/").removeprefix("origin/")
    return name if name and not name.startswith("refs/") else None
