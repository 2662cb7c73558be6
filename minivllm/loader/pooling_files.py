"""Reads how a model pools from the files of sentence-transformers, in its old and new layouts."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from minivllm.errors import InputError
from minivllm.model.settings import read_int, refuse_unless
from minivllm.model.spec import ModelSpec, PoolingMode, PoolingSpec
from minivllm.records.record import read_json
from minivllm.utils.files import read_text

MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
_MAX_MODULES_BYTES = 1 << 20
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def file_names(folder: Path) -> list[str]:
    """The files to fetch, judging by those that `folder` has."""
    if not (folder / MODULES).is_file():
        return [MODULES]
    return [_TRANSFORMER, _MODEL, *(file for kind, file in _modules(folder) if kind == "Pooling")]


def with_pooling(spec: ModelSpec, config: Mapping[str, Any], folder: Path) -> ModelSpec:
    """With no files, a decoder pools as in vLLM."""
    pooling = spec.pooling or PoolingSpec("lasttoken", normalise=True)
    if spec.causal:
        refuse_unless(config, "is_causal", True)
    transformer, model = _read(folder / _TRANSFORMER), _read(folder / _MODEL)
    if modules := _modules(folder):
        pooling = _from_modules(pooling, folder, modules)
    if pooling.cross_encoder:
        pooling = replace(pooling, sigmoid=_has_sigmoid(config, model))
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    if prompt:
        raise InputError(f"{_MODEL} has a default_prompt_name. Remove it, and add it to each text.")
    for key in ("processing_kwargs", "model_args", "tokenizer_args", "config_args"):
        refuse_unless(transformer, key, {})

    # The newer layout keeps the limit with the tokenizer, which may also say that it has none.
    declared = _read(folder / "tokenizer_config.json").get("model_max_length")
    longest = spec.default_len or spec.max_positions
    longest = int(min(declared or longest, longest))
    return replace(
        spec,
        default_len=min(read_int(transformer, "max_seq_length", longest), spec.max_positions),
        pooling=replace(
            pooling,
            lower_case=bool(transformer.get("do_lower_case")),
            dimensions=read_int(model, "truncate_dim") if model.get("truncate_dim") else None,
        ),
    )


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class, and the file with its settings."""
    if not (folder / MODULES).is_file():
        return []
    modules = []
    text = read_text(folder / MODULES, _MAX_MODULES_BYTES)
    try:
        for module in json.loads(text):
            kind, path = module["type"], PurePosixPath(module["path"], "config.json")
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(path)
            is_built_in = kind.startswith("sentence_transformers.")
            modules.append((kind.rpartition(".")[2] if is_built_in else kind, str(path)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{MODULES} is not a list of types and paths. Fetch it again.") from None
    return modules


def _from_modules(own: PoolingSpec, folder: Path, modules: list[tuple[str, str]]) -> PoolingSpec:
    kinds = [kind for kind, _ in modules]
    known = ["Transformer"] if own.cross_encoder else ["Transformer", "Pooling", "Normalize"]
    if kinds not in (known, known[:2]):
        name = next((kind for kind in kinds if kind not in known), ", ".join(kinds))
        raise InputError(f"{MODULES} has {name}, which is not supported. Choose another model.")
    if own.cross_encoder:
        return own
    settings = read_json(folder / modules[1][1])
    old = [mode for key, mode in _OLD_MODES.items() if settings.get(key)]
    mode: Any = settings.get("pooling_mode") or old or "mean"
    mode = mode[0] if isinstance(mode, list) and len(mode) == 1 else mode
    if mode not in get_args(PoolingMode):
        raise InputError(f"Pooling by {mode} is not supported. Choose another model.")
    return PoolingSpec(mode, normalise="Normalize" in kinds)


def _has_sigmoid(config: Mapping[str, Any], model: Mapping[str, Any]) -> bool:
    """The activation of a score has been kept in three places."""
    name = (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or ".Sigmoid"
    )
    if not name.endswith((".Sigmoid", ".Identity")):
        raise InputError(f"The score's activation {name} is not supported. Choose another model.")
    return bool(name.endswith(".Sigmoid"))


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
