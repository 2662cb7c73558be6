"""Writes a checkpoint in the layout that transformers and vLLM read."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from minivllm._version import __version__
from minivllm.loader import layouts
from minivllm.loader.checkpoint import INDEX, SINGLE, TOKENIZER_FILES, Checkpoint
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import StoredWeights, dtype_name
from minivllm.model.spec import ModelSpec
from minivllm.quantize.changes import Changes

SHARD_BYTES = 4 << 30


def write_checkpoint(
    folder: Path, source: Checkpoint, changes: Changes, scheme: Scheme, dtype: torch.dtype
) -> None:
    _write_shards(folder, _tensors(source, changes, scheme, dtype))
    for name in ("generation_config.json", *TOKENIZER_FILES):
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    types = {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in source.config}
    settings = _settings(scheme, source.spec, changes)
    config = source.config | types | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _tensors(
    source: Checkpoint, changes: Changes, scheme: Scheme, dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    weights = StoredWeights(source)
    for name, key in weights.keys().items():
        if matrix := changes.matrices.get(name.removesuffix(".weight")):
            parts = layouts.write(matrix, scheme, dtype)
            yield {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        else:
            tensor = changes.tensors[name] if name in changes.tensors else weights.tensor(name)
            yield {key: tensor.to(dtype) if tensor.is_floating_point() else tensor}


def _write_shards(folder: Path, modules: Iterator[dict[str, Tensor]]) -> None:
    shard: dict[str, Tensor] = {}
    keys: list[list[str]] = []

    def flush() -> None:
        save_file(shard, folder / str(len(keys)), metadata={"format": "pt"})
        keys.append(list(shard))
        shard.clear()

    total = 0
    for tensors in modules:
        if total >= SHARD_BYTES * (len(keys) + 1):
            flush()
        shard |= {
            key: one.clone(memory_format=torch.contiguous_format) for key, one in tensors.items()
        }
        total += sum(tensor.nbytes for tensor in tensors.values())
    flush()

    places: dict[str, str] = {}
    for index, own in enumerate(keys):
        name = f"model-{index + 1:05}-of-{len(keys):05}.safetensors" if len(keys) > 1 else SINGLE
        # safetensors makes a file that only its owner can read.
        (folder / str(index)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)
        places |= dict.fromkeys(own, name)
    if len(keys) > 1:
        content = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(content, indent=2) + "\n")


def _wide_modules(spec: ModelSpec, changes: Changes) -> list[str]:
    modules = (
        spec.names.layer.format(index) + module
        for index in range(spec.num_layers)
        for matrix in spec.matrices.values()
        for module in matrix.modules
    )
    wide = [module for module in modules if module not in changes.matrices]
    if spec.experts:
        wide += [
            spec.names.layer.format(index) + spec.names.router for index in range(spec.num_layers)
        ]
    return [spec.names.root + module for module in wide]


def _settings(scheme: Scheme, spec: ModelSpec, changes: Changes) -> dict[str, Any]:
    wide = _wide_modules(spec, changes)
    sizes = {"quant_method": scheme.method, "bits": scheme.bits, "group_size": scheme.group}
    if scheme.method == "awq":
        return sizes | {
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": wide or None,
        }
    if scheme.method == "gptq":
        in_every_layer = _quantised_throughout(spec, changes) if wide else None
        return sizes | {
            "checkpoint_format": scheme.layout,
            "sym": True,
            "desc_act": False,
            "static_groups": True,
            # vLLM and GPTQModel read the first of these, and transformers the second.
            "dynamic": {f"-:^{re.escape(module)}$": {} for module in wide} or None,
            "modules_in_block_to_quantize": [in_every_layer] if in_every_layer else None,
            "meta": {"quantizer": [f"minivllm:{__version__}"]},
        }
    weights = {
        "type": "int",
        "num_bits": scheme.bits,
        "symmetric": True,
        "group_size": scheme.group,
    }
    weights["strategy"] = "group" if scheme.group else "channel"
    return {
        "quant_method": scheme.method,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [spec.names.head, *wide],
    }


def _quantised_throughout(spec: ModelSpec, changes: Changes) -> list[str] | None:
    """The modules that are quantised, if they are the same in every layer."""
    modules = [module for matrix in spec.matrices.values() for module in matrix.modules]
    first, *others = (
        [
            module
            for module in modules
            if spec.names.layer.format(index) + module in changes.matrices
        ]
        for index in range(spec.num_layers)
    )
    return first if all(other == first for other in others) else None


def portability_warnings(scheme: Scheme, spec: ModelSpec, changes: Changes) -> list[str]:
    if spec.names.transposed:
        return ["transformers may load random weights from this: the family's are transposed."]
    if scheme.method == "gptq" and _quantised_throughout(spec, changes) is None:
        return [
            "transformers cannot load GPTQ with only some layers wide. It can with --method awq."
        ]
    return []
