"""The commit that a build of minivllm was made from."""

import subprocess
from functools import cache
from pathlib import Path
from typing import Any

_OWN_PACKAGE = Path(__file__).parents[1]


@cache
def git_state(package: Path = _OWN_PACKAGE) -> dict[str, Any] | None:
    """The state of the checkout that holds this `minivllm` folder, or None if it is in none."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(package), *arguments]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
        return run.stdout.strip()

    try:
        # An environment may lie inside a repository of which it is no part.
        git("ls-files", "--error-unmatch", "__init__.py")
        commit, committed, subject = git("log", "-1", "--format=%H %cI %s").split(" ", 2)
        return {
            "commit": commit,
            "branch": git("branch", "--show-current") or None,
            "dirty": bool(git("status", "--porcelain", "--untracked-files=no")),
            "committed": committed,
            "subject": subject,
        }
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
