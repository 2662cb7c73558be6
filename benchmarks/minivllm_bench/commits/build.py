"""A checkout of a commit under the cache folder, and a Python environment that runs it."""

import fcntl
import io
import logging
import os
import py_compile
import shutil
import site
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

import minivllm_kernels
from minivllm.errors import InputError
from minivllm.utils.files import cache_folder, locked, write_atomically
from minivllm_bench.commits import redirect
from minivllm_bench.commits.project import Project, run_step, unmet
from minivllm_bench.commits.repository import Repository

logger = logging.getLogger("minivllm.bench")

MAX_KEPT_KERNELS = 32  # Each is under 1 MB.


@contextmanager
def build_of(ref: str | None) -> Iterator[str]:
    """The interpreter of a commit of the repository here, or with None of its working tree."""
    repository = Repository.here()
    name = "The working tree" if ref is None else f"Commit {repository.resolve(ref)[:7]}"
    with _scratch_folder() as folder:
        checkout = folder / "checkout"
        try:
            if ref is None:
                repository.copy_working_tree(checkout, Project(repository.root).packages.values())
            else:
                repository.check_out(ref, checkout)
            project = Project(checkout)
            _compile_python(project)
            python = _make_environment(project, folder / "venv")
            _install(project.requirements, python, name)
            if project.kernel_sources():
                _add_kernels(project, python, name)
        except InputError as error:
            raise InputError(f"{name} does not build. {error}") from None
        yield python


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A folder that is locked while it is in use. One with no lock was left by a killed run."""
    parent = cache_folder("worktrees")
    with locked(parent / "all", wait=True):  # Or a folder could be removed before it is locked.
        for other in parent.glob("build-*"):
            with suppress(OSError), (other / "lock").open("ab") as other_lock:
                fcntl.flock(other_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
        folder = Path(tempfile.mkdtemp(prefix="build-", dir=parent)).resolve()
        lock = (folder / "lock").open("ab")
        with suppress(OSError):  # `locked` has warned of a file system with no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
    with lock:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _compile_python(project: Project) -> None:
    """Finds a syntax error before an engine is started, and spares each start the compiling."""
    for path in (project.root / project.packages["minivllm"]).rglob("*.py"):
        try:
            py_compile.compile(str(path), doraise=True)
        except py_compile.PyCompileError as error:
            raise InputError(f"{path.relative_to(project.root)}: {error.exc_value}.") from None


def _make_environment(project: Project, folder: Path) -> str:
    """The environment has the project's packages, then its own installs, then ours."""
    venv.create(folder, symlinks=True)
    own_site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    shared = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        shared.insert(0, site.getusersitepackages())
    packages = {name: str(project.root / path) for name, path in project.packages.items()}
    shutil.copy(redirect.__file__, own_site / "_minivllm_redirect.py")
    call = f"import _minivllm_redirect; _minivllm_redirect.install({packages!a}, {shared!a})\n"
    (own_site / "minivllm.pth").write_text(call)
    return str(folder / "bin/python")


def _install(requirements: Iterable[Requirement], python: str, name: str) -> None:
    missing = unmet(requirements)
    if not missing:
        return
    listed = ", ".join(
        f"{wanted} (this environment has {found})" for wanted, found in missing.items()
    )
    logger.warning("%s needs %s. Installing that for it alone.", name, listed)
    folder = Path(python).parent
    if not find_spec("pip"):
        run_step([python, "-m", "ensurepip"], folder)
    # pip leaves alone what lies outside the environment that runs it.
    succeeded, reason = run_step([python, "-m", "pip", "install", *missing], folder)
    if not succeeded:
        raise InputError(f"pip cannot install {', '.join(missing)}: {reason}")


def _add_kernels(project: Project, python: str, name: str) -> None:
    kept = kept_kernels(project)
    with locked(kept, wait=True):  # A second run waits for the first one's compiler.
        if not kept.exists():
            libraries = _installed_kernels(project) or _compile_kernels(project, python, name)
            archive = io.BytesIO()
            with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
                for path, content in libraries.items():
                    writer.writestr(path, content)
            write_atomically(kept, archive.getvalue())
        os.utime(kept)
        try:
            with zipfile.ZipFile(kept) as reader:
                reader.extractall(project.root)
        except zipfile.BadZipFile:
            raise InputError(f"{kept} is damaged. Remove it.") from None
    keep_newest(kept.parent.glob("*.zip"), MAX_KEPT_KERNELS)


def kept_kernels(project: Project) -> Path:
    return cache_folder("built-kernels") / f"{project.kernel_digest()}.zip"


def keep_newest(files: Iterable[Path], count: int) -> None:
    with suppress(FileNotFoundError):  # Another run is doing the same.
        for file in sorted(files, key=os.path.getmtime)[:-count]:
            file.unlink()


def _installed_kernels(project: Project) -> dict[str, bytes]:
    """Our own compiled kernels, if they are of the same sources and newer than all of them."""
    try:
        own = Project(Path(minivllm_kernels.__path__[0]).parents[1])
    except InputError:  # We were installed from a wheel.
        return {}
    libraries = own.files(".so")
    if not libraries or own.kernel_digest() != project.kernel_digest():
        return {}
    if min(map(os.path.getmtime, libraries)) < max(map(os.path.getmtime, own.kernel_sources())):
        return {}
    return {str(path.relative_to(own.root)): path.read_bytes() for path in libraries}


def _compile_kernels(project: Project, python: str, name: str) -> dict[str, bytes]:
    """The libraries of the project's own wheel, by their paths in the checkout."""
    _install(project.build_requirements, python, name)
    logger.info("%s has C kernels that are not built yet. Compiling can take minutes.", name)
    wheels = project.root.with_name("wheels")
    wheels.mkdir()
    program = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1]).build_wheel(sys.argv[2])"
    _, reason = run_step([python, "-P", "-c", program, project.backend, str(wheels)], project.root)
    libraries = {}
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as reader:
            for member in reader.namelist():
                package, _, rest = member.partition("/")
                if member.endswith(".so") and package in project.packages:
                    libraries[f"{project.packages[package]}/{rest}"] = reader.read(member)
    # The kernels are optional to setuptools, but without them another back end would be timed.
    if not libraries:
        raise InputError(f"Its C kernels do not compile: {reason}")
    return libraries
