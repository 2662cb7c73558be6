"""From a checkpoint to a quantised one, and a record of the accuracy that it lost."""

from dataclasses import asdict
from pathlib import Path

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import StoredWeights
from minivllm.quantize.calibration import CalibrationSet, read_calibration_set
from minivllm.quantize.divergence import Divergence
from minivllm.quantize.mixed import check_budget, quantise_mixed
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.patches import Patch, merge, quantise_layers
from minivllm.quantize.sampled_text import sample_calibration_set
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
    spec = source.spec
    if spec.image_token is not None:
        raise InputError(f"{source.name} takes images. Run it with --quantization instead.")
    scheme = options.scheme(spec)
    tokenizer = Tokenizer(source.path) if source.has_tokenizer else None
    weights = StoredWeights(source)
    ops, dtype, cache_dtype = choose_precision(config, open_backend(config), weights.dtype, scheme)
    if config.dtype == "auto":
        dtype = weights.dtype
    loader = Loader(spec, weights, ops, dtype)

    is_mixed = options.method == "mixed"
    budget = check_budget(loader, options) if is_mixed else None
    if is_mixed and not options.calibration:
        text = sample_calibration_set(config, spec, tokenizer, options.num_tokens)
    else:
        text = read_calibration_set(options, spec, tokenizer)
    with on_device(ops.device):
        if budget:
            patch, divergence, details = quantise_mixed(loader, cache_dtype, text, budget)
        else:
            patch, divergence, details = _quantise_alike(loader, cache_dtype, text, options, scheme)
    if not patch.matrices:
        raise InputError(
            f"No layer can be quantised within a KL of {options.max_kl:g}. Raise --max-kl, or "
            "use more bits."
        )
    write_checkpoint(folder, source, patch, scheme, dtype, loader.is_tied())

    output_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return new_record(
        "quantize",
        model_id=config.model,
        options=asdict(options)
        | {"bits": scheme.bits, "group_size": scheme.group, "revision": source.commit}
        | {"calibration_tokens": options.num_tokens},
        setting=f"{ops.name} back end ({ops.describe()})",
        calibration_tokens=0 if options.method == "int8" else sum(map(len, text.train)),
        held_out_tokens=sum(map(len, text.held_out)),
        source_bytes=sum(path.stat().st_size for path in source.weight_files()),
        output_bytes=output_bytes,
        bits_per_weight=8 * output_bytes / spec.parameters,
        **divergence.summary(),
        **details,
        warnings=portability_warnings(scheme, spec, weights, patch),
        versions=versions(),
    )


def _quantise_alike(
    loader: Loader,
    cache_dtype: torch.dtype,
    text: CalibrationSet,
    options: QuantizeOptions,
    scheme: Scheme,
) -> tuple[Patch, Divergence, Record]:
    """Gives every layer one scheme, but for the most sensitive, if --max-kl needs them."""
    num_layers = loader.spec.num_layers
    skipped = options.skipped(loader.spec)
    patches, kls = [], []
    with progress(f"Quantising layers with {options.method}", unit="layers") as report:
        for patch in quantise_layers(loader, scheme, text.train, skipped):
            patches.append(patch)
            report(len(patches), num_layers)
    with progress("Measuring each layer's sensitivity", unit="layers") as report:
        evaluator = Evaluator(loader, cache_dtype, text.held_out)
        for kl in evaluator.sensitivities(enumerate(patches)):
            kls.append(kl)
            report(len(kls), num_layers)
    worst_first = sorted(range(num_layers), key=lambda index: -kls[index])

    def without_worst(count: int) -> Patch:
        return merge(patches[index] for index in worst_first[count:])

    num_wide = 0
    if options.max_kl:
        num_wide = evaluator.first_within(options.max_kl, num_layers + 1, without_worst)

    def state(index: int) -> str:
        if not patches[index].matrices:
            return "skipped"
        if index in worst_first[:num_wide]:
            return "kept wide"
        return "partly skipped" if any(layer == index for layer, _ in skipped) else "quantised"

    layers = [{"layer": index, "kl": kl, "state": state(index)} for index, kl in enumerate(kls)]
    patch = without_worst(num_wide)
    return patch, evaluator.patched(patch), {"layers": layers}
