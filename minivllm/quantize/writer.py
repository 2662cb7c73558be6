"""Writes a quantised checkpoint. transformers and vLLM read every layout but that of `mixed`."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor

from minivllm._version import __version__
from minivllm.loader import layouts
from minivllm.loader.checkpoint import TOKENIZER_FILES, Checkpoint
from minivllm.loader.fused_experts import locate_expert
from minivllm.loader.scheme import MIXED, MIXED_VERSION, Scheme
from minivllm.loader.weights import StoredWeights, dtype_name
from minivllm.model.spec import ModelSpec
from minivllm.quantize.options import matrices_by_id
from minivllm.quantize.patches import Patch
from minivllm.text.tokenizer import Tokenizer
from minivllm_kernels.ggml import BlockMatrix

MAX_SHARD_BYTES = 4 << 30


def write_checkpoint(
    folder: Path,
    source: Checkpoint,
    patch: Patch,
    scheme: Scheme,
    dtype: torch.dtype,
    is_tied: bool,
) -> None:
    # A head that is stored though tied would no longer equal the quantised embedding.
    is_mixed = scheme == MIXED
    weights = StoredWeights(source)
    keys = written_keys(source.spec, weights, patch.matrices, text_only=is_mixed)
    if is_mixed and is_tied:
        keys.pop(source.spec.names.head + ".weight", None)
    # Each tensor is copied, because of several that share memory only one would be saved.
    state_dict = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in _tensors(weights, keys, patch, scheme, dtype)
    }
    try:
        save_torch_state_dict(state_dict, folder, max_shard_size=MAX_SHARD_BYTES)
    except SafetensorError as error:  # It has the system's error only in its text.
        if match := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise
    for path in folder.glob("*.safetensors"):  # safetensors lets only the owner read its files.
        path.chmod(folder.stat().st_mode & 0o666)
    if source.gguf:
        ends = {"eos_token_id": sorted(source.eos_ids())}
        (folder / "generation_config.json").write_text(json.dumps(ends) + "\n")
        if source.has_tokenizer:
            Tokenizer(source.path).inner.save_pretrained(folder)
    for name in () if source.gguf else ("generation_config.json", *TOKENIZER_FILES):
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    dtypes = {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in source.config}
    config: dict[str, Any] = source.config | dtypes
    if is_mixed:
        nbytes = sum(tensor.nbytes for tensor in state_dict.values())
        types = Counter(m.type for m in patch.matrices.values() if isinstance(m, BlockMatrix))
        config["tie_word_embeddings"] = is_tied
        if "text_config" in config:
            config["text_config"] = config["text_config"] | {"tie_word_embeddings": is_tied}
        config["quantization_config"] = {
            "quant_method": "minivllm",
            "version": MIXED_VERSION,
            "types": [type for type, _ in types.most_common()],
            "bits_per_weight": round(8 * nbytes / source.spec.parameters, 3),
        }
    else:
        unquantised = _unquantised_modules(source.spec, state_dict)
        config["quantization_config"] = _quantization_config(
            scheme, source.spec, patch, unquantised
        )
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def written_keys(
    spec: ModelSpec, weights: StoredWeights, quantised: Collection[str], text_only: bool
) -> dict[str, str]:
    """Each weight's key, by its name. Experts that were in one tensor get a module each."""
    stored = weights.keys()
    keys = {name: key for name, key in stored.items() if _is_text(spec, name) or not text_only}
    for module in quantised:
        expert = locate_expert(module, spec.names.interleaved_experts)
        if expert and expert.tensor in stored:
            keys.pop(expert.tensor, None)
            root = stored[expert.tensor].removesuffix(expert.tensor)
            keys[module + ".weight"] = f"{root}{module}.weight"
    return keys


def _is_text(spec: ModelSpec, name: str) -> bool:
    """Whether a weight is the language model's, and not a vision or audio tower's."""
    names = spec.names
    return name.partition(".")[0] in (
        *(names.layer.partition(".")[0], names.embedding, names.position_embedding),
        *(names.final_norm, names.head, names.project_in, names.project_out),
        *(names.per_layer_embedding, names.per_layer_projection, names.per_layer_norm),
    )


def _tensors(
    weights: StoredWeights, keys: dict[str, str], patch: Patch, scheme: Scheme, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for name, key in keys.items():
        if matrix := patch.matrices.get(name.removesuffix(".weight")):
            for suffix, tensor in layouts.to_tensors(matrix, scheme, dtype).items():
                yield key.removesuffix("weight") + suffix, tensor
        else:
            tensor = patch.tensors[name] if name in patch.tensors else weights.tensor(name)
            yield key, tensor.to(dtype) if tensor.is_floating_point() else tensor


def _quantization_config(
    scheme: Scheme, spec: ModelSpec, patch: Patch, unquantised: list[str]
) -> dict[str, Any]:
    common = {"quant_method": scheme.method, "bits": scheme.bits, "group_size": scheme.group}
    if scheme.method == "awq":
        return common | {
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": unquantised or None,
        }
    if scheme.method == "gptq":
        in_every_layer = _quantised_in_every_layer(spec, patch) if unquantised else None
        return common | {
            "checkpoint_format": scheme.layout,
            "sym": True,
            "desc_act": False,
            "static_groups": True,
            # vLLM and GPTQModel read the first of these, and transformers the second.
            "dynamic": {f"-:^{re.escape(module)}$": {} for module in unquantised} or None,
            "modules_in_block_to_quantize": [in_every_layer] if in_every_layer else None,
            "meta": {"quantizer": [f"minivllm:{__version__}"]},
        }
    weights = {
        "type": "int",
        "num_bits": scheme.bits,
        "symmetric": True,
        "group_size": scheme.group,
        "strategy": "group" if scheme.group else "channel",
    }
    return {
        "quant_method": scheme.method,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [spec.names.head, *unquantised],
    }


def _unquantised_modules(spec: ModelSpec, state_dict: dict[str, Tensor]) -> list[str]:
    """The matrices that other engines would otherwise take for quantised."""
    names = spec.names
    tables = names.embedding, names.position_embedding, names.per_layer_embedding, names.head
    modules = []
    for key, tensor in state_dict.items():
        name = names.without_root(key).removesuffix(".weight")
        if key.endswith(".weight") and tensor.ndim == 2 and name not in tables:
            # transformers puts a tower under `model`, whether or not the files do.
            tower = "model." + key.removeprefix("model.").removesuffix(".weight")
            modules.append(names.root + name if _is_text(spec, name) else tower)
    return modules


def _quantised_in_every_layer(spec: ModelSpec, patch: Patch) -> list[str] | None:
    """The modules that are quantised, or None if one of them is not in some layer."""
    states = [
        (module, spec.names.layer.format(index) + module in patch.matrices)
        for (index, _), matrix in matrices_by_id(spec).items()
        for module in matrix.modules
    ]
    by_module = dict(states)
    if len(set(states)) > len(by_module):
        return None
    return [module for module, is_quantised in by_module.items() if is_quantised]


def portability_warnings(
    scheme: Scheme, spec: ModelSpec, weights: StoredWeights, patch: Patch
) -> list[str]:
    if scheme == MIXED:
        return []
    if not all(weights.holds(module + ".weight") for module in patch.matrices):
        return [
            "transformers may use random weights in place of this checkpoint's experts: they were "
            "in one tensor, and now have a module each."
        ]
    if spec.names.transposed:
        return [
            "transformers cannot load this checkpoint, and may use random weights in its place: "
            "it does not quantise this family's transposed matrices."
        ]
    if scheme.method == "gptq" and _quantised_in_every_layer(spec, patch) is None:
        return [
            "transformers cannot load GPTQ with some layers unquantised. It can with --method awq."
        ]
    return []
