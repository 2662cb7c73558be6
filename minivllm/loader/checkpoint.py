"""A model's files, in a folder or on the hub. What is on disk is used without the network."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minivllm.config.engine_config import ITEM_BYTES, EngineConfig
from minivllm.errors import InputError
from minivllm.loader import pooling_files
from minivllm.loader.gguf.locate import HubFile, files_in, locate
from minivllm.loader.scheme import Scheme, choose_scheme, read_scheme
from minivllm.model.families import read_spec
from minivllm.model.spec import ModelSpec, PoolingSpec
from minivllm.records.record import read_json
from minivllm.utils.files import file_digest

if TYPE_CHECKING:
    from minivllm.loader.gguf.model import GgufModel
    from minivllm.loader.hub import Snapshot

logger = logging.getLogger(__name__)

SAFETENSORS = "model.safetensors"
INDEX_SUFFIX = ".index.json"  # A sharded checkpoint has an index in place of the one file.
VOCAB_FILES = ["tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json"]
_WORDPIECE = "vocab.txt"
_TOKENIZER_SETTINGS = [
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
]
_PROCESSOR_FILES = ["chat_template.json", "preprocessor_config.json", "processor_config.json"]
TOKENIZER_FILES = [*VOCAB_FILES, "merges.txt", *_TOKENIZER_SETTINGS, *_PROCESSOR_FILES]


class Checkpoint:
    """Opening a checkpoint fetches only its small files, so an unsupported model fails quickly.

    A GGUF file has no small files, and is fetched whole.
    """

    gguf: GgufModel | None = None
    commit: str | None = None
    config: dict[str, Any]
    spec: ModelSpec

    def __init__(
        self, name: str, revision: str | None = None, runner: str = "auto", may_pool: bool = False
    ) -> None:
        """Unless the caller says that it `may_pool`, a model that cannot generate is refused."""
        self.name = name
        self._snapshot: Snapshot | None = None
        if found := locate(name):
            self._open_gguf(found, revision)
        else:
            self._open_folder(name, revision)
        if revision and not self.commit:
            logger.warning("%s is on disk, so revision %s is ignored.", name, revision)
        if self._pools(runner):
            if not may_pool:
                can_generate = runner == "auto" and not self.spec.pooling
                raise InputError(
                    f"{name} gives embeddings or scores, and here a model must generate text. "
                    "Use it with `serve`, `bench serve --endpoint embeddings`, or from Python."
                    + (" To make it generate, add --runner generate." if can_generate else "")
                )
            self._read_pooling()

    def _pools(self, runner: str) -> bool:
        if runner == "generate" and self.spec.pooling:
            raise InputError(f"{self.name} is an encoder, and cannot generate. Drop --runner.")
        if self.spec.pooling or runner != "auto":
            return bool(self.spec.pooling) or runner == "pooling"
        if self.gguf:
            return self.gguf.pooling_mode is not None
        if self._snapshot and not self._snapshot.was_cached:  # A cached one needs no network.
            self._snapshot.complete(lambda _: [pooling_files.MODULES])
        return (self.folder / pooling_files.MODULES).is_file()

    def _read_pooling(self) -> None:
        if self.gguf:  # It does not say whether to normalise, and llama.cpp does by default.
            pooling = PoolingSpec(self.gguf.pooling_mode or "lasttoken", normalise=True)
            self.spec = replace(self.spec, pooling=pooling)
            return
        try:
            if self._snapshot:
                for _ in range(2):  # The list of modules names the other files.
                    self._snapshot.complete(pooling_files.file_names)
                self.folder, self.commit = self._snapshot.folder, self._snapshot.commit
            self.spec = pooling_files.with_pooling(self.spec, self.config, self.folder)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{self.name}: {error}") from error

    def _open_gguf(self, found: Path | HubFile, revision: str | None) -> None:
        from minivllm.loader.gguf.model import GgufModel

        if isinstance(found, HubFile):
            from minivllm.loader.gguf.hub import download

            check_hub_name(found.repo)
            found, self.commit = download(found, revision)
        self.gguf = GgufModel(found)
        self.folder = found.parent
        self.config = self.gguf.config
        self.spec = self.gguf.spec
        self.stored_scheme = self.gguf.scheme()

    def _open_folder(self, name: str, revision: str | None) -> None:
        if not Path(name).expanduser().is_dir():
            from minivllm.loader.hub import Snapshot

            check_hub_name(name)
            self._snapshot = Snapshot(name, revision)
            self._snapshot.complete(_small_files)
        self.folder = self._snapshot.folder if self._snapshot else Path(name).expanduser()
        self.commit = self._snapshot.commit if self._snapshot else None
        if not (self.folder / "config.json").is_file():
            if files := files_in(self.folder):
                raise InputError(
                    f"{name} holds GGUF files. Name one, such as {Path(name, files[0])}."
                )
            raise InputError(f"{name} has no config.json. Name a model saved by transformers.")
        self.config = self._read_json("config.json")
        try:
            self.spec = read_spec(self.config)
            quant_config = self.config.get("quantization_config")
            legacy_gptq = self._read_json("quantize_config.json")  # Early GPTQ checkpoints have it.
            if legacy_gptq and not quant_config:
                quant_config = {"quant_method": "gptq"} | legacy_gptq
            self.stored_scheme = read_scheme(quant_config)
            self._weight_names = _weight_names(self.config, legacy_gptq | (quant_config or {}))
        # A malformed config can raise any of these, and an extension's family raises ValueError.
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{name}/config.json: {error}") from error

    @classmethod
    def configured(cls, config: EngineConfig, may_pool: bool = False) -> Checkpoint:
        """Opens the config's model and revision, and applies --load-format and --sliding-window."""
        checkpoint = cls(config.model, config.revision, config.asked_runner, may_pool)
        if config.load_format == "safetensors":
            if checkpoint.gguf:
                raise InputError(f"{config.model} is a GGUF file. Drop --load-format safetensors.")
            names = checkpoint._weight_names
            checkpoint._weight_names = [name for name in names if name.endswith(".safetensors")]
        if config.load_format == "gguf" and not checkpoint.gguf:
            raise InputError(f"{config.model} is not a GGUF file. Name one, or drop --load-format.")
        if limit := config.sliding_window:
            spec = checkpoint.spec
            windows = {i: min(limit, spec.windows.get(i, limit)) for i in range(spec.num_layers)}
            checkpoint.spec = replace(spec, windows=windows)
        return checkpoint

    def scheme(self, config: EngineConfig) -> Scheme | None:
        return choose_scheme(self.spec, self.stored_scheme, config.quantization, config.group_size)

    def warn_of_widening(self, config: EngineConfig) -> None:
        if self.gguf:
            in_torch = config.backend == "reference" or config.compile
            default = "float32" if in_torch and config.device == "cpu" else self.declared_dtype
            self.gguf.warn_of_widening(ITEM_BYTES.get(config.dtype) or ITEM_BYTES[default])

    @property
    def path(self) -> Path:
        """What holds the config and the tokenizer: the folder, or a GGUF model's first file."""
        return self.gguf.file.path if self.gguf else self.folder

    @property
    def has_tokenizer(self) -> bool:
        if self.gguf:
            return self.gguf.file.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")
        return any((self.folder / name).is_file() for name in (*VOCAB_FILES, _WORDPIECE))

    @property
    def declared_dtype(self) -> str:
        config = self._text_config | self.config
        return str(config.get("dtype") or config.get("torch_dtype") or "float32")

    @property
    def _text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or {}

    def eos_ids(self) -> set[int]:
        """Reads config.json and generation_config.json, either of which may hold a list."""
        if self.gguf:
            return self.gguf.end_ids()
        ids: list[Any] = []
        config = self.config if self.spec.image_token else self._text_config | self.config
        for source in (config, self._read_json("generation_config.json")):
            value = source.get("eos_token_id")
            ids += value if isinstance(value, list) else [value]
        return {token for token in ids if isinstance(token, int)}

    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded first if need be."""
        if self.gguf:
            return self.gguf.file.paths
        names = self._weight_names
        # Weights that are on disk come before a better format that is not.
        for name in sorted(names, key=lambda name: bool(self._missing_shards(name))):
            self._download(name)
            if not self._missing_shards(name):
                return [self.folder / shard for shard in self._shards(name)]
        indexed = (name for name in names if self._shards(name) != [name])
        missing = self._missing_shards(next(indexed, names[0]))
        advice = "Get its weights, or run on random ones with --load-format dummy."
        others = [path.name for path in self.folder.glob("*.safetensors")]
        if len(others) == 1 and missing == names[:1]:
            advice = f"If {others[0]} holds all its weights, rename it to that."
        raise InputError(f"{self.name} has no {missing[0]}. {advice}")

    def weights_digest(self) -> str:
        return hashlib.sha256(" ".join(map(file_digest, self.weight_files())).encode()).hexdigest()

    def _download(self, name: str) -> None:
        if not self._snapshot:
            return
        if self._shards(name) == [name]:
            self._snapshot.fetch([name])
        if not (self.folder / name).is_file():
            self._snapshot.fetch([name + INDEX_SUFFIX])
        if self._shards(name) != [name]:
            self._snapshot.fetch(self._shards(name))

    def _shards(self, name: str) -> list[str]:
        """The file called `name`, or in its absence the files that its index lists."""
        if not (self.folder / name).is_file():
            weight_map = self._read_json(name + INDEX_SUFFIX).get("weight_map")
            if weight_map:
                return sorted(set(weight_map.values()))
        return [name]

    def _missing_shards(self, name: str) -> list[str]:
        return [shard for shard in self._shards(name) if not (self.folder / shard).is_file()]

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path) if path.exists() else {}


def _weight_names(config: dict[str, Any], quant_config: dict[str, Any]) -> list[str]:
    """The names that the weights' file may have, in order of preference."""
    names = [SAFETENSORS, "pytorch_model.bin"]
    if quant_config.get("quant_method") == "gptq":  # AutoGPTQ names the file for its settings.
        default = f"gptq_model-{quant_config.get('bits')}bit-{quant_config.get('group_size', -1)}g"
        declared = quant_config.get("model_file_base_name")
        own = [f"{declared or default}{suffix}" for suffix in (".safetensors", ".bin", ".pt")]
        names = [own[0], *names, *own[1:]] if declared else [*names, *own]
    if declared := config.get("transformers_weights"):
        names.insert(0, declared.removesuffix(INDEX_SUFFIX))
    return names


def _small_files(folder: Path) -> list[str]:
    """The files that a model needs besides its weights, judging by those that `folder` has."""
    config = read_json(folder / "config.json")
    names = ["generation_config.json", "quantize_config.json", *_TOKENIZER_SETTINGS]
    if not (folder / "tokenizer.json").is_file():
        names += [*VOCAB_FILES, "merges.txt"]
        names += [_WORDPIECE] if config.get("model_type") == "bert" else []
    if "vision_config" in config:
        names += _PROCESSOR_FILES
    return names


def check_hub_name(name: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f"{name} is not a folder, nor a hub name such as owner/model.") from None
