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

SAFETENSORS = "model.safetensors"
WEIGHT_FILES = [SAFETENSORS, "pytorch_model.bin"]  # In order of preference.
INDEX_SUFFIX = ".index.json"  # A sharded checkpoint has an index in place of the one file.
VOCAB_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
TOKENIZER_FILES = [
    *VOCAB_FILES,
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json"),
]
SMALL_FILES = [
    *("config.json", "generation_config.json", "quantize_config.json"),
    *(name + INDEX_SUFFIX for name in WEIGHT_FILES),
    *TOKENIZER_FILES,
]


class Checkpoint:
    """Opening a checkpoint fetches only its small files, so an unsupported model fails quickly."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._weight_names = WEIGHT_FILES
        self._on_hub = _is_hub_name(name)
        self._logged_download = False
        self.folder = self._hub_folder() if self._on_hub else Path(name).expanduser()
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{name} has no config.json. Name a model saved by transformers.")
        self.config = self._read_json("config.json")
        try:
            self.spec = read_spec(self.config)
            quant_config = self.config.get("quantization_config")
            legacy_gptq = self._read_json("quantize_config.json")  # Early GPTQ checkpoints have it.
            if legacy_gptq and not quant_config:
                quant_config = {"quant_method": "gptq"} | legacy_gptq
            self.stored_scheme = read_scheme(quant_config)
        # A malformed config can raise any of these, and an extension's family raises ValueError.
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{name}/config.json: {error}") from error

    @classmethod
    def configured(cls, config: EngineConfig) -> Checkpoint:
        """Opens the config's model, and applies --load-format and --sliding-window."""
        checkpoint = cls(config.model)
        if config.load_format == "safetensors":
            checkpoint._weight_names = [SAFETENSORS]
        if limit := config.sliding_window:
            spec = checkpoint.spec
            windows = {i: min(limit, spec.windows.get(i, limit)) for i in range(spec.num_layers)}
            checkpoint.spec = replace(spec, windows=windows)
        return checkpoint

    def scheme(self, config: EngineConfig) -> Scheme | None:
        return choose_scheme(self.spec, self.stored_scheme, config.quantization, config.group_size)

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in VOCAB_FILES)

    @property
    def declared_dtype(self) -> str:
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "float32")

    def eos_ids(self) -> set[int]:
        """Reads config.json and generation_config.json, either of which may hold a list."""
        ids: list[Any] = []
        for source in (self.config, self._read_json("generation_config.json")):
            value = source.get("eos_token_id")
            ids += value if isinstance(value, list) else [value]
        return {token for token in ids if isinstance(token, int)}

    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded first if need be."""
        for name in self._weight_names:
            if all(map(Path.is_file, self._shards(name))):
                return self._shards(name)
        if self._on_hub:
            # The hub may have a newer revision than the cached small files, with another index.
            self.folder = self._download(SMALL_FILES)
            for name in self._weight_names:
                self.folder = self._download([path.name for path in self._shards(name)])
                if all(map(Path.is_file, self._shards(name))):
                    return self._shards(name)
        indexed = (n for n in self._weight_names if (self.folder / (n + INDEX_SUFFIX)).is_file())
        expected = self._shards(next(indexed, SAFETENSORS))
        missing = next(path for path in expected if not path.is_file())
        raise InputError(
            f"{self.name} has no {missing.name}. Get its weights, "
            "or run on random ones with --load-format dummy."
        )

    def weights_digest(self) -> str:
        return hashlib.sha256(" ".join(map(file_digest, self.weight_files())).encode()).hexdigest()

    def _shards(self, name: str) -> list[Path]:
        """The file called `name`, or in its absence the files that its index lists."""
        if not (self.folder / name).is_file():
            weight_map = self._read_json(name + INDEX_SUFFIX).get("weight_map")
            if weight_map:
                return [self.folder / shard for shard in sorted(set(weight_map.values()))]
        return [self.folder / name]

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path) if path.exists() else {}

    def _hub_folder(self) -> Path:
        from huggingface_hub import try_to_load_from_cache

        cached_config = try_to_load_from_cache(self.name, "config.json")
        if not isinstance(cached_config, str):
            return self._download(SMALL_FILES)
        self.folder = Path(cached_config).parent
        if self.has_tokenizer and (self.folder / "tokenizer_config.json").is_file():
            return self.folder
        try:  # Another tool may have cached only some of the small files.
            return self._download(SMALL_FILES)
        except InputError as error:
            logger.debug("Using the cached files as they are: %s", error)
            return self.folder

    def _download(self, files: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        if not self._logged_download:
            logger.info("Fetching %s from the Hugging Face hub.", self.name)
            self._logged_download = True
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
