"""The git repository in the current directory. It is only ever read."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from minivllm.errors import InputError

# A git hook sets these, and they would point our commands at the user's index.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_DEEPEN = "Run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."


def git(folder: Path, *arguments: str, check: bool = True) -> str:
    """What git prints. Without `check`, a command that fails gives an empty string."""
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *arguments]
    environment = {name: os.environ[name] for name in os.environ if name not in _HOOK_VARIABLES}
    try:
        run = subprocess.run(command, capture_output=True, env=environment)
    except OSError as error:
        raise InputError(f"git does not run: {error.strerror}. Install it.") from None
    if run.returncode and check:
        reason = os.fsdecode(run.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise InputError(f"git {arguments[0]} failed in {folder}: {reason.rstrip('.')}.")
    return "" if run.returncode else os.fsdecode(run.stdout).removesuffix("\n")


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def here(cls) -> Self:
        try:
            root = Path(git(Path.cwd(), "rev-parse", "--show-toplevel"))
        except InputError as error:
            raise InputError(f"{error} Run this in a git checkout of minivllm.") from None
        if not (root / "minivllm/__init__.py").is_file():
            raise InputError(f"{root} is not minivllm or a fork of it. Run this in one that is.")
        return cls(root)

    def resolve(self, ref: str) -> str:
        """The full hash of a commit."""
        # Two steps, since `:/text` would take a suffix for part of its text.
        name = self._ask("rev-parse", "--verify", "--end-of-options", ref)
        commit = name and self._ask("rev-parse", "--verify", f"{name}^{{commit}}")
        if commit and not commit.startswith("^"):
            return commit
        if self._shallow_commits():
            raise InputError(f"This shallow clone has no commit {ref!r}. {_DEEPEN}")
        raise InputError(f"{self.root} has no commit {ref!r}. Check the name, or `git fetch` it.")

    def subject(self, commit: str) -> str:
        return git(self.root, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")

    def merge_bases(self, first: str, second: str) -> list[str]:
        return self._ask("merge-base", "--all", first, second).split()

    def between(self, good: str, bad: str) -> dict[str, list[str]]:
        """The parents of each commit that `bad` has and `good` lacks. Parents come first."""
        lines = git(
            self.root, "rev-list", "--topo-order", "--reverse", "--parents", bad, f"^{good}"
        )
        parents = {commit: rest for commit, *rest in map(str.split, lines.splitlines())}
        if parents.keys() & self._shallow_commits():
            raise InputError(f"This shallow clone lacks commits between the two. {_DEEPEN}")
        return parents

    def check_out(self, ref: str, folder: Path) -> None:
        commit = self._start_copy(ref, folder)
        if self._ask("config", "--get-regexp", r"remote\..*\.promisor"):
            git(self.root, "archive", "--output", os.devnull, commit)  # It fetches absent files.
        git(folder, "reset", "--hard")

    def copy_working_tree(self, folder: Path, packages: Iterable[str]) -> None:
        """Copies the tracked files as they stand, and any new ones in the folders `packages`."""
        self._start_copy("HEAD", folder)
        git(folder, "read-tree", "HEAD")
        names = git(self.root, "ls-files", "-z")
        names += git(self.root, "ls-files", "-z", "--others", "--exclude-standard", "--", *packages)
        for name in set(names.split("\0")):
            if (self.root / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.root / name, folder / name, follow_symlinks=False)

    def _start_copy(self, ref: str, folder: Path) -> str:
        """Makes a repository that borrows our objects, with its HEAD at `ref` and no files.

        `git worktree add` would enter it in the user's repository, where a kill would leave it.
        """
        commit = self.resolve(ref)
        hash_name = git(self.root, "rev-parse", "--show-object-format")
        git(folder.parent, "init", "--template=", f"--object-format={hash_name}", folder.name)
        (folder / ".git/objects/info/alternates").write_bytes(bytes(self._git_path("objects")))
        (folder / ".git/shallow").write_text(f"{commit}\n")
        # A record names its side by the branch.
        full_name = self._ask("rev-parse", "--symbolic-full-name", ref)
        if full_name.startswith(("refs/heads/", "refs/remotes/")):
            git(folder, "symbolic-ref", "HEAD", f"refs/heads/{full_name.split('/', 2)[2]}")
            git(folder, "update-ref", "HEAD", commit)
        else:
            git(folder, "update-ref", "--no-deref", "HEAD", commit)
        return commit

    def _shallow_commits(self) -> list[str]:
        file = self._git_path("shallow")
        return file.read_text().split() if file.exists() else []

    def _git_path(self, name: str) -> Path:
        return self.root / git(self.root, "rev-parse", "--git-path", name)

    def _ask(self, *arguments: str) -> str:
        return git(self.root, *arguments, check=False)
