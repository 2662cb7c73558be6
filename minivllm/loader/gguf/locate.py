"""From the value of --model to a GGUF file. This does not import the gguf package."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from minivllm.errors import InputError

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_NOT_A_MODEL = re.compile(r"(^|[/._-])(mmproj|imatrix)[^/]*$|(^|/)mtp-[^/]*$", re.IGNORECASE)
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)[/:](.+\.gguf)")
_TAGGED = re.compile(r"(.+):(\w[\w.-]*)")


class HubFile(NamedTuple):
    repo: str
    tag: str  # A type such as Q4_K_M, or a file's name.


def locate(name: str) -> Path | HubFile | None:
    """Returns None for a model that is not a GGUF file. Any shard stands for the first."""
    path = Path(name).expanduser()
    if path.is_dir():
        return None
    if path.exists():
        first = path.with_name(shard_names(path.name)[0])
        if not first.exists():
            raise InputError(f"The shard {first} is missing. Fetch all of them.")
        return first
    tagged = _TAGGED.fullmatch(name)
    if tagged and (folder := Path(tagged[1]).expanduser()).is_dir():
        return folder / choose_file(tagged[1], files_in(folder), tagged[2])
    if name.lower().endswith(".gguf"):
        on_hub = _HUB_FILE.fullmatch(name)
        if not on_hub or Path(name.partition("/")[0]).is_dir():
            raise InputError(f"{name} does not exist. Check the path.")
        return HubFile(*on_hub.groups())
    return HubFile(*tagged.groups()) if tagged else None


def files_in(folder: Path) -> list[str]:
    """Large models have a subfolder for each type."""
    paths = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def shard_names(name: str) -> list[str]:
    """All the files of the model that `name` belongs to, as llama-gguf-split names them."""
    match = _SHARD.search(name)
    if not match or not int(match[1]):
        return [name]
    stem = name[: match.start()]
    return [f"{stem}-{i:05}-of-{match[1]}.gguf" for i in range(1, int(match[1]) + 1)]


def matching_files(names: Iterable[str], tag: str) -> list[str]:
    """F16 does not match BF16, nor Q4_K Q4_K_M. Q4_0 matches UD-Q4_0 only if nothing else does."""
    if tag.endswith(".gguf"):
        return [shard_names(tag)[0]] if tag in names else []
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}[-.]", re.IGNORECASE)
    found = [name for name in _models(names) if pattern.search(name.rpartition("/")[2])]
    found = found or [name for name in _models(names) if name.lower().startswith(f"{tag.lower()}/")]
    plain = [name for name in found if f"ud-{tag}".lower() not in name.lower()]
    return [name for name in plain if "/" not in name] or plain or found


def choose_file(source: str, names: list[str], tag: str) -> str:
    found = matching_files(names, tag)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{source} has several {tag} files. Name one: {source}/{_some(found)}.")
    if not _models(names):
        raise InputError(f"{source} has no GGUF files. Drop :{tag}, or name a model that has.")
    raise InputError(f"{source} has no {tag} file. It has {_some(_models(names))}.")


def _models(names: Iterable[str]) -> list[str]:
    """Each model's first shard. A vision projector or an importance matrix is no model."""
    files = (name for name in names if name.endswith(".gguf") and not _NOT_A_MODEL.search(name))
    return sorted({shard_names(name)[0] for name in files})


def _some(names: list[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (", …" if len(names) > most else "")
