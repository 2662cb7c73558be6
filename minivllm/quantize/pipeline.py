"""From a checkpoint to a quantised one, and a record of the accuracy that it lost."""

import math
from dataclasses import asdict
from pathlib import Path

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.weights import StoredWeights
from minivllm.quantize.calibration import read_calibration_set
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.patches import Patch, quantise_layers
from minivllm.quantize.sensitivity import Evaluator
from minivllm.quantize.writer import portability_warnings, write_checkpoint
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.memory import on_device
from minivllm.runtime.resolve import choose_precision, open_backend
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.progress import progress


@torch.inference_mode()
def quantize(config: EngineConfig, options: QuantizeOptions, folder: Path) -> Record:
    """Writes the quantised checkpoint into `folder`, which exists and is empty."""
    source = Checkpoint(config.model, config.revision)
    if source.stored_scheme:
        raise InputError(f"{source.name} is already quantised. Start from its 16-bit original.")
    if "vision_config" in source.config:
        raise InputError(f"{source.name} has a vision tower. Run it with --quantization instead.")
    spec = source.spec
    scheme = options.scheme(spec)
    skipped = options.skipped(spec)
    tokenizer = Tokenizer(source.folder) if source.has_tokenizer else None
    text = read_calibration_set(options, spec, tokenizer)
    weights = StoredWeights(source)
    ops, dtype, cache_dtype = choose_precision(config, open_backend(config), weights.dtype, scheme)
    if config.dtype == "auto":
        dtype = weights.dtype
    loader = Loader(spec, weights, ops, dtype)

    patches = []
    with on_device(ops.device):
        with progress(f"Quantising layers with {options.method}", unit="layers") as report:
            for patch in quantise_layers(loader, scheme, text.train, skipped):
                patches.append(patch)
                report(len(patches), spec.num_layers)
        with progress("Measuring each layer's sensitivity", unit="layers") as report:
            evaluator = Evaluator(loader, cache_dtype, text.held_out, patches)
            kls = evaluator.sensitivities(report)
        if not all(map(math.isfinite, kls)):
            raise InputError(f"{source.name}'s logits are not finite. Run `minivllm verify` on it.")
        with progress("Choosing the layers to leave unquantised", unit="layers") as report:
            unquantised = evaluator.choose_unquantised(kls, options.max_kl, report)
        divergence = evaluator.divergence(unquantised)
        del evaluator  # Frees two copies of the model, before the writer makes another.

    merged = Patch()
    for index, patch in enumerate(patches):
        if index not in unquantised:
            merged.matrices |= patch.matrices
            merged.tensors |= patch.tensors
    if not merged.matrices:
        raise InputError(
            f"No layer can be quantised within a KL of {options.max_kl:g}. Raise --max-kl, or "
            "use more bits."
        )
    write_checkpoint(folder, source, merged, scheme, dtype)

    def state(index: int) -> str:
        if not patches[index].matrices:
            return "skipped"
        if index in unquantised:
            return "kept wide"
        return "partly skipped" if any(layer == index for layer, _ in skipped) else "quantised"

    return new_record(
        "quantize",
        model_id=config.model,
        options=asdict(options)
        | {"bits": scheme.bits, "group_size": scheme.group, "revision": source.commit},
        setting=f"{ops.name} back end ({ops.describe()})",
        calibration_tokens=0 if options.method == "int8" else sum(map(len, text.train)),
        held_out_tokens=sum(map(len, text.held_out)),
        source_bytes=sum(path.stat().st_size for path in source.weight_files()),
        output_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        **divergence.summary(),
        layers=[{"layer": index, "kl": kl, "state": state(index)} for index, kl in enumerate(kls)],
        warnings=portability_warnings(scheme, spec, merged),
        versions=versions(),
    )
