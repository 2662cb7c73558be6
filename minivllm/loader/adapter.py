"""Reads a PEFT adapter, and finds each of its modules in the model's fused matrices."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.adapter_config import CONFIG, MERGE, AdapterConfig
from minivllm.loader.checkpoint import check_hub_name
from minivllm.loader.weight_files import open_weight_file
from minivllm.model.layer_spec import Matrix
from minivllm.model.names import LLAMA, with_vision
from minivllm.model.spec import ModelSpec, WeightNames

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
DELTA_GATES = "delta_gates"  # The one role that is not among `LayerSpec.matrices`.
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


# The fields of a `LoraModule`. A worker's pipe takes arrays, and not tensors.
ModuleArrays = tuple[NDArray[np.float32], NDArray[np.float32], int]


class Adapter(NamedTuple):
    digest: bytes  # Of all that it computes with. Cached KV is kept under this, not under a name.
    modules: dict[tuple[int, str], list[ModuleArrays]]  # By layer, and by the matrix's role.


class _Place(NamedTuple):
    layer: int
    role: str
    first_output: int
    outputs: int
    inputs: int


def read_adapter(path: str, spec: ModelSpec, max_rank: int | None) -> Adapter:
    if spec.pooling:
        raise InputError(f"Only a model that generates text takes adapters. {MERGE}")
    folder = _folder(path)
    config = AdapterConfig.read(folder / CONFIG)
    places, names = dict(_places(spec)), _under_any_root(spec.names)
    digest = hashlib.sha256()
    modules = defaultdict(list)
    for module, pair in sorted(_read_pairs(folder).items()):
        place = places.pop(names.without_root(module), None)
        if place is None:
            raise InputError(
                f"It adapts {module}, and only the projections in this model's layers can be, "
                f"experts' and routers' aside. If it was made for this model: {MERGE}"
            )
        if not config.targets(module, place.layer):
            raise InputError(f"It has tensors for {module}, which {CONFIG} leaves out. Mend that.")
        rank = config.rank(module)
        if max_rank and rank > max_rank:
            raise InputError(f"Its rank is {rank}, and max_lora_rank is {max_rank}. Raise that.")
        a = _checked(pair, module, "A", (rank, place.inputs))
        b = _checked(pair, module, "B", (place.outputs, rank)) * config.scale(module)
        if not all(one.half().isfinite().all() for one in (a, b)):
            raise InputError(f"{module} has weights that are not finite in float16. Train it anew.")
        modules[place.layer, place.role].append((a.numpy(), b.numpy(), place.first_output))
        for part in (repr((place, rank)).encode(), a.numpy().data, b.numpy().data):
            digest.update(part)
    return Adapter(digest.digest(), dict(modules))


def _folder(path: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.exists():
        from minivllm.loader.hub import Snapshot

        check_hub_name(path)
        snapshot = Snapshot(path, None, first=CONFIG)
        for name in WEIGHT_FILES:
            if not any((snapshot.folder / one).is_file() for one in WEIGHT_FILES):
                snapshot.fetch([name])
        return snapshot.folder
    if not (folder / CONFIG).is_file():
        raise InputError(f"{path} has no {CONFIG}. Name a folder that PEFT saved.")
    return folder


def _read_pairs(folder: Path) -> dict[str, dict[str, Tensor]]:
    """Each module's A and B."""
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no {WEIGHT_FILES[0]}. Name a folder that PEFT saved.")
    file = open_weight_file(path)
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in file.entries():
        if not (match := _KEY.fullmatch(key)):
            raise InputError(f"It has {key}, which is no projection's lora_A or lora_B. {MERGE}")
        pairs[match[1]][match[2]] = file.tensor(key)
    if not pairs:
        raise InputError(f"{path} has no tensors. Save it again with PEFT.")
    return pairs


def _checked(pair: dict[str, Tensor], module: str, half: str, shape: tuple[int, int]) -> Tensor:
    name = f"{module}.lora_{half}"
    if half not in pair or not pair[half].is_floating_point():
        raise InputError(f"It lacks {name} in floating point. Save it again with PEFT.")
    if pair[half].shape != shape:
        raise InputError(
            f"{name} has shape {tuple(pair[half].shape)}; the model and {CONFIG} imply {shape}. "
            "Check that it was made for this model."
        )
    return pair[half].to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _under_any_root(names: WeightNames) -> WeightNames:
    """A language model is trained alone or beside its vision tower, whichever its files hold."""
    wrapped = with_vision(names)
    roots = *names.other_roots, LLAMA.root, wrapped.root, *wrapped.other_roots
    return replace(names, other_roots=roots)


def _places(spec: ModelSpec) -> Iterator[tuple[str, _Place]]:
    """Every module that may be adapted, by its name in a checkpoint."""
    for index, layer in enumerate(spec.layers):
        matrices = dict(layer.matrices)
        if layer.experts:
            del matrices["mlp_in"], matrices["mlp_out"]
        if "recurrent_in" in matrices and spec.recurrent and spec.recurrent.delta:
            gates = dict.fromkeys(spec.names.delta_gates, spec.recurrent.delta.value_heads)
            matrices[DELTA_GATES] = Matrix(gates, spec.hidden_size, has_bias=False)
        for role, matrix in matrices.items():
            first_output = 0
            for name, outputs in matrix.modules.items():
                place = _Place(index, role, first_output, outputs, matrix.inputs)
                yield spec.names.layer.format(index) + name, place
                first_output += outputs
