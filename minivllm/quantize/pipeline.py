"""From a checkpoint to a quantised one, and a record of what it cost."""

import math
import operator
from dataclasses import asdict
from functools import reduce
from pathlib import Path

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.weights import StoredWeights
from minivllm.quantize.calibration import read_samples
from minivllm.quantize.changes import quantise_layers
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.sensitivity import Judge, keep_wide
from minivllm.quantize.writer import portability_warnings, write_checkpoint
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.memory import on_device
from minivllm.runtime.resolve import choose_precision, open_backend
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.progress import progress


@torch.inference_mode()
def quantize(config: EngineConfig, options: QuantizeOptions, folder: Path) -> Record:
    """`folder` exists, and is empty."""
    source = Checkpoint(config.model)
    if source.stored_scheme:
        raise InputError(f"{source.name} is already quantised. Start from its 16-bit original.")
    if "vision_config" in source.config:
        raise InputError(f"{source.name} has a vision tower. Run it with --quantization instead.")
    spec, scheme, skipped = source.spec, options.scheme(source.spec), options.skipped(source.spec)
    samples = read_samples(
        options, spec, Tokenizer(source.folder) if source.has_tokenizer else None
    )
    weights = StoredWeights(source)
    ops, dtype, cache_dtype = choose_precision(config, open_backend(config), weights.dtype, scheme)
    if config.dtype == "auto":
        dtype = weights.dtype
    loader, changes = Loader(spec, weights, ops, dtype), []

    with on_device(ops.device):
        with progress(f"Quantising layers with {options.method}") as report:
            for layer in quantise_layers(loader, scheme, samples.fitted, skipped):
                changes.append(layer)
                report(len(changes), spec.num_layers)
        with progress("Measuring each layer's sensitivity") as report:
            judge = Judge(loader, cache_dtype, samples.held_out, changes)
            costs = judge.of_each_layer(report)
        if not all(map(math.isfinite, costs)):
            raise InputError(
                f"The logits of {source.name} are not finite. Run `minivllm verify` on it."
            )
        with progress("Choosing the layers to keep wide") as report:
            wide = keep_wide(judge, costs, options.max_kl, report) if options.max_kl else []
        kept = [one for index, one in enumerate(changes) if index not in wide and one.matrices]
        if not kept:
            raise InputError(
                f"No layer can be quantised within a KL of {options.max_kl:g}. Raise --max-kl, or "
                "use more bits."
            )
        divergence = judge.of_mixture(wide).summary()
    final = reduce(operator.or_, kept)
    write_checkpoint(folder, source, final, scheme, dtype)

    def state(index: int) -> str:
        skips = sum(layer == index for layer, _ in skipped)
        if skips == len(spec.matrices):
            return "skipped"
        return "kept wide" if index in wide else "partly skipped" if skips else "quantised"

    return new_record(
        "quantize",
        model_id=config.model,
        options=asdict(options) | {"bits": scheme.bits, "group_size": scheme.group},
        setting=f"{ops.name} back end ({ops.describe()})",
        calibration_tokens=0 if options.method == "int8" else sum(map(len, samples.fitted)),
        held_out_tokens=sum(map(len, samples.held_out)),
        source_bytes=sum(path.stat().st_size for path in source.weight_files()),
        output_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        **divergence,
        layers=[
            {"layer": index, "kl": cost, "state": state(index)} for index, cost in enumerate(costs)
        ],
        warnings=portability_warnings(scheme, spec, final),
        versions=versions(),
    )
