"""One commit of a hub model in huggingface_hub's cache.

Files are fetched by name, since a mirror may list no folders.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from minivllm.errors import InputError

logger = logging.getLogger(__name__)

CONFIG = "config.json"
PARALLEL_DOWNLOADS = 8
_NO_SUCH_FILE = "no-such-file.json"


class Snapshot:
    def __init__(self, name: str, revision: str | None, first: str = CONFIG) -> None:
        """The file `first` is fetched at once, and tells which commit the revision names."""
        self._first = first
        self._name = name
        self._revision = revision
        cached = hf.try_to_load_from_cache(name, first, revision=revision)
        self.was_cached = isinstance(cached, str)
        self.folder = self._folder_of(str(cached)) if self.was_cached else self._resolve()

    @property
    def commit(self) -> str:
        return self.folder.name

    @property
    def _absent(self) -> Path:
        """Kept apart from huggingface_hub's notes, where a false 404 would hide a file for good."""
        return self.folder.parents[1] / ".minivllm_no_exist" / self.commit

    def complete(self, needed: Callable[[Path], list[str]]) -> None:
        """Fetches the small files that a folder needs. A cached model still runs if that fails."""
        names = needed(self.folder)
        if not self._unknown(names):
            return
        try:
            if self.was_cached and not self._served_as():
                self.folder = self._resolve()
                names = needed(self.folder)
            self.fetch(names)
        except InputError as error:
            if not self.was_cached:
                raise
            _warn_once(
                f"{self._name} runs without {', '.join(self._unknown(names))}, which the hub may "
                f"have ({_reason(error.__cause__)}). Run it once with the hub in reach."
            )
            return
        # huggingface_hub notes a file's absence only if the 404 has headers that mirrors leave out.
        with suppress(OSError):
            for name in self._unknown(names):
                (self._absent / name).parent.mkdir(parents=True, exist_ok=True)
                (self._absent / name).touch()

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads those of the files that the commit has and the cache lacks."""
        if not (unknown := self._unknown(names)):
            return
        if not (revision := self._served_as()):
            raise InputError(
                f"{constants.ENDPOINT} does not serve commit {self.commit} of {self._name}. "
                f"Refresh the cache with `hf download {self._name} {self._first}`."
            )
        with ThreadPool(PARALLEL_DOWNLOADS) as pool:  # Ctrl-C does not wait for this kind of pool.
            pool.map(partial(self._download, revision), unknown, chunksize=1)

    def _unknown(self, names: Sequence[str]) -> list[str]:
        """The files that are neither in the cache nor known not to exist."""
        unknown = [
            name
            for name in names
            if hf.try_to_load_from_cache(self._name, name, revision=self.commit) is None
            and not (self._absent / name).exists()
        ]
        with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves a listing.
            listed = hf.get_cached_repo_tree(self._name, revision=self.commit)
            return [file.path for file in listed if file.path in unknown]
        return unknown

    def _resolve(self) -> Path:
        """The folder of the commit that the revision names now."""
        try:
            self._ask(self._revision)
            return self._folder_of(
                hf.hf_hub_download(self._name, self._first, revision=self._revision)
            )
        except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
            raise explain(error, self._name, self._revision, self._first) from error

    def _folder_of(self, first: str) -> Path:
        return Path(first).parents[self._first.count("/")]

    def _served_as(self) -> str | None:
        """The name that the hub serves this commit by. Under any other, 404s say nothing of files.

        A mirror may keep only a branch's last commit, or know it only by the branch's name.
        """
        for revision in dict.fromkeys([self.commit, self._revision or "main", "main"]):
            try:
                if self._ask(revision) == self.commit:
                    return revision
            except Exception as error:
                if http_status(error) != 404:
                    raise explain(error, self._name, self._revision, self._first) from error
        return None

    def _ask(self, revision: str | None) -> str | None:
        """The revision's commit. Fails at once where a download would retry for long."""
        url = hf.hf_hub_url(self._name, self._first, revision=revision)
        metadata = hf.get_hf_file_metadata(url)
        _announce(self._name)
        return metadata.commit_hash

    def _download(self, revision: str, name: str) -> None:
        try:
            path = Path(hf.hf_hub_download(self._name, name, revision=revision))
        except Exception as error:
            if self._means_absent(error, revision, name):
                return
            raise InputError(
                f"{name} of {self._name} could not be downloaded ({_reason(error)}). "
                f"Check the network and {constants.HF_HUB_CACHE}, and run again."
            ) from error
        if self.folder not in path.parents:
            raise InputError(f"{revision} of {self._name} changed during the download. Run again.")

    def _means_absent(self, error: Exception, revision: str, name: str) -> bool:
        status = http_status(error)
        if status not in (401, 403):
            return status == 404 and isinstance(error, errors.EntryNotFoundError)
        # A mirror that hides its listing forbids every missing file. On others, this is a refusal.
        return all(self._refusal(revision, file) == status for file in (name, _NO_SUCH_FILE))

    def _refusal(self, revision: str, name: str) -> int | None:
        """The status of a failed question about a file, unless the model's gate is its cause."""
        try:
            hf.get_hf_file_metadata(hf.hf_hub_url(self._name, name, revision=revision))
        except Exception as error:
            return None if isinstance(error, errors.GatedRepoError) else http_status(error)
        return None


def explain(error: Exception, name: str, revision: str | None, file: str = CONFIG) -> InputError:
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision {revision}. Check --revision.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        advice = f"Name a model saved by transformers, or a GGUF file as in {name}:Q4_K_M."
        return InputError(
            f"{name} has no {file}. {advice if file == CONFIG else 'Check the name.'}"
        )
    if revision:
        name += f" at revision {revision}"
    if http_status(error) in (401, 403, 404):
        return InputError(
            f"{name} is neither a folder nor a model open to you at {constants.ENDPOINT} "
            f"({_reason(error)}). Check the name; for a gated model, run `hf auth login`."
        )
    return InputError(
        f"{name} is not on disk and could not be downloaded ({_reason(error)}). "
        f"Check the network and {constants.HF_HUB_CACHE}, or give --model a folder."
    )


def _cause(error: BaseException | None) -> BaseException | None:
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error


def http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _reason(error: BaseException | None) -> str:
    if status := http_status(error):
        return f"HTTP {status}"
    if isinstance(_cause(error), errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return str(_cause(error) or "no answer").partition("\n")[0].partition(". ")[0]


# A command may open its model several times.
@cache
def _announce(name: str) -> None:
    logger.info("Fetching %s from the Hugging Face hub.", name)


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
