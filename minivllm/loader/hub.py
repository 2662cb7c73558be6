"""One commit of a hub model in huggingface_hub's cache.

Files are fetched by name, since a mirror may list no folders.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from minivllm.errors import InputError

logger = logging.getLogger(__name__)

CONFIG = "config.json"
PARALLEL_DOWNLOADS = 8


class Snapshot:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision
        cached = hf.try_to_load_from_cache(name, CONFIG, revision=revision)
        self._was_cached = isinstance(cached, str)
        self.folder = Path(str(cached)).parent if self._was_cached else self._resolve()

    @property
    def commit(self) -> str:
        return self.folder.name

    def complete(self, needed: Callable[[Path], list[str]]) -> None:
        """Fetches the small files that a folder needs. A cached model still runs if that fails."""
        names = needed(self.folder)
        if not self._unknown(names):
            return
        try:
            if self._was_cached and not self._is_served():
                self.folder = self._resolve()
                names = needed(self.folder)
            self.fetch(names)
        except InputError as error:
            if not self._was_cached:
                raise
            _warn_once(
                f"{self._name} runs without {', '.join(self._unknown(names))}, which the hub may "
                f"have ({_reason(error.__cause__)}). Run it once with the hub in reach."
            )
            return
        # huggingface_hub notes a file's absence only if the 404 has headers that mirrors leave out.
        absent = self.folder.parents[1] / ".no_exist" / self.commit
        with suppress(OSError):
            for name in self._unknown(names):
                absent.mkdir(parents=True, exist_ok=True)
                (absent / name).touch()

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads those of the files that the commit has and the cache lacks."""
        if not (unknown := self._unknown(names)):
            return
        if not self._is_served():
            raise InputError(
                f"{constants.ENDPOINT} does not serve commit {self.commit} of {self._name}. "
                f"Refresh the cache with `hf download {self._name} {CONFIG}`."
            )
        with ThreadPool(PARALLEL_DOWNLOADS) as pool:  # Ctrl-C does not wait for this kind of pool.
            pool.map(self._download, unknown, chunksize=1)

    def _unknown(self, names: Sequence[str]) -> list[str]:
        """The files that are neither in the cache nor known not to exist."""
        unknown = [
            name
            for name in names
            if hf.try_to_load_from_cache(self._name, name, revision=self.commit) is None
        ]
        with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves a listing.
            listed = hf.get_cached_repo_tree(self._name, revision=self.commit)
            return [file.path for file in listed if file.path in unknown]
        return unknown

    def _resolve(self) -> Path:
        """The folder of the commit that the revision names now."""
        try:
            self._ask(self._revision)
            return Path(hf.hf_hub_download(self._name, CONFIG, revision=self._revision)).parent
        except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
            raise self._explain(error) from error

    def _is_served(self) -> bool:
        """A mirror may keep only a branch's last commit. Its 404s then say nothing of files."""
        try:
            self._ask(self.commit)
        except Exception as error:
            if _status(error) == 404:
                return False
            raise self._explain(error) from error
        return True

    def _ask(self, revision: str | None) -> None:
        """Fails at once if the hub is out of reach, where a download would retry for long."""
        hf.get_hf_file_metadata(hf.hf_hub_url(self._name, CONFIG, revision=revision))
        _announce(self._name)

    def _download(self, name: str) -> None:
        try:
            hf.hf_hub_download(self._name, name, revision=self.commit)
        except Exception as error:
            # A mirror that hides its listing may answer 403 when asked about a missing file.
            if not (isinstance(error, errors.EntryNotFoundError) and _status(error) in (403, 404)):
                raise InputError(
                    f"{name} of {self._name} could not be downloaded ({_reason(error)}). "
                    f"Check the network and {constants.HF_HUB_CACHE}, and run again."
                ) from error

    def _explain(self, error: Exception) -> InputError:
        name = self._name
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(f"{name} has no revision {self._revision}. Check --revision.")
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return InputError(f"{name} has no {CONFIG}. Name a model saved by transformers.")
        if self._revision:
            name += f" at revision {self._revision}"
        if _status(error) in (401, 403, 404):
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


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _reason(error: BaseException | None) -> str:
    if status := _status(error):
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
