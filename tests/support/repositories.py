"""Small git repositories for tests to build."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "minivllm": "minivllm",
    "minivllm_bench": "benchmarks/minivllm_bench",
    "minivllm_cli": "cli/minivllm_cli",
    "minivllm_kernels": "kernels/minivllm_kernels",
    "minivllm_reports": "reports/minivllm_reports",
}
PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "minivllm"
version = "1"
dependencies = ["psutil>=5", "absent; sys_platform == 'none'"]
[tool.setuptools.package-dir]
""" + "".join(f'{name} = "{folder}"\n' for name, folder in PACKAGES.items())


class Repo:
    def __init__(self, root):
        self.root = root
        root.mkdir(exist_ok=True)
        self.git("init", "--initial-branch=main", "--template=")

    @classmethod
    def of_empty_packages(cls, root):
        repo = cls(root)
        files = {f"{folder}/__init__.py": "" for folder in PACKAGES.values()}
        repo.commit("Start", files | {"pyproject.toml": PYPROJECT})
        return repo

    @classmethod
    def of_our_source(cls, root):
        for folder in PACKAGES.values():
            ignored = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / folder, root / folder, ignore=ignored)
        for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / name, root)
        repo = cls(root)
        repo.commit("Start")
        return repo

    def git(self, *arguments):
        settings = ["user.name=Test", "user.email=test@example.com", "commit.gpgsign=false"]
        command = ["git", *(word for one in settings for word in ("-c", one)), *arguments]
        return subprocess.check_output(command, cwd=self.root, text=True).strip()

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def commit(self, subject, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def contents(self):
        """Every file, those of .git included."""
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}
