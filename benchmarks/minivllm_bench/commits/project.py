"""What a checkout's pyproject.toml says about building it."""

import hashlib
import json
import os
import subprocess
import sysconfig
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from minivllm.errors import InputError
from minivllm.utils.logs import debugging

_C_SUFFIXES = (".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".inc", ".S")
_COMPILER_VARIABLES = ("CC", "CFLAGS", "CPPFLAGS", "LDFLAGS")


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root
        try:
            content = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
            self._setuptools = content["tool"]["setuptools"]
            self.packages: dict[str, str] = self._setuptools["package-dir"]  # Folders, by name.
            self.backend: str = content["build-system"]["build-backend"]
            self.build_requirements = list(map(Requirement, content["build-system"]["requires"]))
            self.requirements = list(map(Requirement, content["project"]["dependencies"]))
        except KeyError as error:
            raise InputError(f"Its pyproject.toml lacks {error}.") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise InputError(f"Its pyproject.toml cannot be read: {reason}.") from None
        for name in ("minivllm", "minivllm_bench", "minivllm_kernels"):
            if name not in self.packages or not (root / self.packages[name]).is_dir():
                raise InputError(f"It has no package {name}.")

    def files(self, *suffixes: str) -> list[Path]:
        paths = (path for name in self.packages.values() for path in (self.root / name).rglob("*"))
        return sorted(path for path in paths if path.suffix in suffixes)

    def kernel_sources(self) -> list[Path]:
        sources = self.files(*_C_SUFFIXES)
        return [*sources, *self.root.glob("setup.py")] if sources else []

    def kernel_digest(self) -> str:
        """Equal for two checkouts whose compiled kernels can stand in for each other."""
        settings = [self._setuptools.get("ext-modules"), sysconfig.get_config_var("EXT_SUFFIX")]
        settings += map(os.environ.get, _COMPILER_VARIABLES)
        digest = hashlib.sha256(json.dumps(settings).encode())
        for path in self.kernel_sources():
            digest.update(bytes(path.relative_to(self.root)) + b"\0" + path.read_bytes())
        return digest.hexdigest()[:16]


def unmet(requirements: Iterable[Requirement]) -> dict[str, str]:
    """For each requirement that this environment does not meet, the version that it has."""
    found = {}
    for requirement in requirements:
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            found[str(requirement)] = "none"
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            found[str(requirement)] = version
    return found


def run_step(command: list[str], folder: Path) -> tuple[bool, str]:
    """Whether a step of a build succeeded, and the line of its output that best says why not."""
    run = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if debugging():
        os.write(2, run.stdout.encode())
    lines = run.stdout.strip().splitlines() or ["It printed nothing"]
    errors = (line for line in lines if "error:" in line.lower())
    return run.returncode == 0, next(errors, lines[-1]).strip().rstrip(".") + "."
