"""A model's files, in a folder or on the hub. What is on disk is used without the network."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.scheme import Scheme, choose_scheme, read_scheme
from minivllm.model.families import read_spec
from minivllm.records.record import read_json
from minivllm.utils.files import file_digest

logger = logging.getLogger(__name__)

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
# One file, or an index of several; in order of preference.
_LAYOUTS = [(SINGLE, INDEX), ("pytorch_model.bin", "pytorch_model.bin.index.json")]
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("chat_template.json", "preprocessor_config.json", "processor_config.json"),
]
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    *(index for _, index in _LAYOUTS),
    *TOKENIZER_FILES,
]
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    """Opening one fetches only the small files, so that a model we cannot run costs no download."""

    def __init__(self, name: str) -> None:
        self.name, self._layouts = name, _LAYOUTS
        self._on_hub, self._has_fetched = _is_hub_name(name), False
        self.folder = self._cached_folder() if self._on_hub else Path(name).expanduser()
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{name} has no config.json. Name a model saved by transformers.")
        self.config = self._read_json("config.json")
        try:
            self.spec = read_spec(self.config)
            # Early GPTQ checkpoints keep their settings in a file apart.
            apart = self._read_json("quantize_config.json")
            settings = self.config.get("quantization_config") or (
                apart and {"quant_method": "gptq"} | apart
            )
            self.stored_scheme = read_scheme(settings)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{name}/config.json: {error}") from error

    @classmethod
    def configured(cls, config: EngineConfig) -> Checkpoint:
        """With the options that change its spec."""
        checkpoint = cls(config.model)
        if config.load_format == "safetensors":
            checkpoint._layouts = _LAYOUTS[:1]
        if most := config.sliding_window:
            spec = checkpoint.spec
            windows = {i: min(most, spec.windows.get(i, most)) for i in range(spec.num_layers)}
            checkpoint.spec = replace(spec, windows=windows)
        return checkpoint

    def scheme(self, config: EngineConfig) -> Scheme | None:
        return choose_scheme(self.spec, self.stored_scheme, config.quantization, config.group_size)

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _VOCABULARIES)

    @property
    def declared_dtype(self) -> str:
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "float32")

    def eos_ids(self) -> set[int]:
        """From config.json and generation_config.json, either of which may hold a list."""
        ids: list[Any] = []
        for source in (self.config, self._read_json("generation_config.json")):
            value = source.get("eos_token_id")
            ids += value if isinstance(value, list) else [value]
        return {token for token in ids if isinstance(token, int)}

    def weight_files(self) -> list[Path]:
        """Downloaded first if need be."""
        listings = (self._listed_weights(*layout) for layout in self._layouts)
        if files := next((one for one in listings if all(path.is_file() for path in one)), None):
            return files
        if self._on_hub:
            # The hub may have moved on since the cached small files, and its index with it.
            self.folder = self._download(SMALL_FILES)
            for layout in self._layouts:
                self.folder = self._download([path.name for path in self._listed_weights(*layout)])
                if all(path.is_file() for path in self._listed_weights(*layout)):
                    return self._listed_weights(*layout)
        layout = next(
            (one for one in self._layouts if (self.folder / one[1]).is_file()), _LAYOUTS[0]
        )
        missing = next(path for path in self._listed_weights(*layout) if not path.is_file())
        raise InputError(
            f"{self.name} has no {missing.name}. Get its weights, "
            "or run on random ones with --load-format dummy."
        )

    def weights_digest(self) -> str:
        return hashlib.sha256(" ".join(map(file_digest, self.weight_files())).encode()).hexdigest()

    def _listed_weights(self, single: str, index: str) -> list[Path]:
        shards = (
            None if (self.folder / single).is_file() else self._read_json(index).get("weight_map")
        )
        return [self.folder / name for name in sorted(set(shards.values()) if shards else [single])]

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path) if path.exists() else {}

    def _cached_folder(self) -> Path:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(self.name, "config.json")
        if not isinstance(config, str):
            return self._download(SMALL_FILES)
        self.folder = Path(config).parent
        if self.has_tokenizer and (self.folder / "tokenizer_config.json").is_file():
            return self.folder
        try:  # Another tool may have fetched a part of it.
            return self._download(SMALL_FILES)
        except ValueError as error:
            logger.debug("Using the cached files as they are: %s", error)
            return self.folder

    def _download(self, files: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        if not self._has_fetched:
            logger.info("Fetching %s from the Hugging Face hub.", self.name)
        self._has_fetched = True
        try:
            return Path(snapshot_download(self.name, allow_patterns=files))
        except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise InputError(
                    f"{self.name} is neither a folder nor a hub model open to you (HTTP {status}). "
                    "Check the name; for a gated model, run `hf auth login`."
                ) from error
            reason = str(cause or "").partition("\n")[0].partition(". ")[0] or "offline"
            raise InputError(
                f"{self.name} is not on disk and could not be downloaded ({reason}). "
                "Check the network, or give --model a folder."
            ) from error


def _is_hub_name(name: str) -> bool:
    path = Path(name).expanduser()
    if path.is_dir():
        return False
    if path.exists():
        raise InputError(f"{name} is a file. Name the folder that holds config.json.")
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f"{name} is not a folder, nor a hub name such as owner/model.") from None
    return True
