"""Finds a GGUF file on the hub by its type, and downloads it."""

import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from minivllm.errors import InputError
from minivllm.loader.gguf.locate import HubFile, choose_file, files_in, matching_files, shard_names
from minivllm.loader.hub import Snapshot, explain, http_status


def download(wanted: HubFile, revision: str | None) -> tuple[Path, str]:
    """The first shard, and its commit. A model that is on disk is used without the network."""
    repo, tag = wanted
    name = tag if tag.endswith(".gguf") else _cached(wanted, revision) or _find(wanted, revision)
    names = shard_names(name)
    snapshot = Snapshot(repo, revision, names[0])
    snapshot.fetch(names)
    return snapshot.folder / names[0], snapshot.commit


def _cached(wanted: HubFile, revision: str | None) -> str | None:
    root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=wanted.repo, repo_type="model"))
    ref = root / "refs" / (revision or "main")
    commit = ref.read_text() if ref.is_file() else revision or "main"
    found = matching_files(files_in(root / "snapshots" / commit), wanted.tag)
    return found[0] if len(found) == 1 else None


def _find(wanted: HubFile, revision: str | None) -> str:
    repo, tag = wanted
    try:
        names = hf.HfApi().list_repo_files(repo, revision=revision)
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        is_explained = isinstance(error, errors.RevisionNotFoundError | errors.GatedRepoError)
        if is_explained or http_status(error) not in (403, 404):
            raise explain(error, repo, revision) from error
        return _usual_name(wanted, revision)
    return choose_file(repo, names, tag)


def _usual_name(wanted: HubFile, revision: str | None) -> str:
    """A mirror may list no folders, but most files are named after their repository."""
    repo, tag = wanted
    model = re.sub(r"[-_.]gguf$", "", repo.rpartition("/")[2], flags=re.IGNORECASE)
    usual = f"{model}-{tag.upper()}.gguf"
    for name in (usual, f"{model}.{tag.upper()}.gguf", usual.lower()):
        with suppress(errors.HfHubHTTPError):
            hf.get_hf_file_metadata(hf.hf_hub_url(repo, name, revision=revision))
            return name
    raise InputError(
        f"{constants.ENDPOINT} lists no files of {repo}, and has no {usual} there. "
        f"Check the name, or give the file's, as in {repo}/FILE.gguf."
    )
