"""Compiles the Triton kernels that a model needs, by running its layers on meta tensors."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from minivllm.config.engine_config import EngineConfig
from minivllm.core.step import Span
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.weights import DTYPES, DummyWeights, StoredWeights, Weights, dtype_name
from minivllm.model.decoder import Decoder
from minivllm.model.mixers import Cache
from minivllm.model.shard import ParallelLayout
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.inputs import make_batch
from minivllm.runtime.kv_cache import KVMemory
from minivllm.runtime.resolve import choose_precision
from minivllm.utils.progress import progress
from minivllm.worker.weights import ShardWeights
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.gpu.targets import TARGETS
from minivllm_kernels.operands import Batch

# The sequence lengths of a small decode step, a large one and a prefill. Each has its own kernels.
_STEPS = ([1], [1] * 1024, [64])


class _MetaWeights(DummyWeights):
    def read(self, name: str, *shape: int) -> Tensor:
        if shape == (1,):  # The loader reads a layer's scale as a number.
            return super().read(name, *shape)
        return torch.empty(shape, dtype=self.dtype, device="meta")


class _MetaMxfp4Weights(_MetaWeights):
    """As in gpt-oss's checkpoints, only the experts are quantised."""

    def quantised(self, module: str, outputs: int, inputs: int, region: Any = None) -> Any:
        if ".experts." not in module:
            return None
        block = BLOCK_TYPES["MXFP4"]
        shape = outputs, inputs // block.size * block.nbytes
        return BlockMatrix("MXFP4", torch.empty(shape, dtype=torch.uint8, device="meta"), inputs)


def build(config: EngineConfig, targets: Sequence[str]) -> Record:
    """With no targets, builds for this machine's GPU."""
    if not find_spec("triton"):
        raise InputError("Triton is not installed. Run `pip install triton`.")
    os.environ.pop("TRITON_INTERPRET", None)  # An interpreted kernel cannot be compiled.
    from minivllm_kernels.gpu.compiler import Compiler

    block_size = resolve_block_size(config)
    checkpoint = Checkpoint(config.model, config.revision)
    local_target = _local_target()
    if not targets and local_target not in TARGETS:
        raise InputError(f"This machine has no supported GPU. Give --target: {', '.join(TARGETS)}.")
    layout = ParallelLayout.of(config)
    layout.check(checkpoint.spec)
    shard = replace(layout, pipeline=1).shard(checkpoint.spec, rank=0)
    spec = shard.spec
    scheme = checkpoint.scheme(config)
    stored_dtype = DTYPES.get(checkpoint.declared_dtype, torch.float32)
    if is_mxfp4 := scheme and scheme.layout == "mxfp4":
        stored_dtype = torch.bfloat16  # gpt-oss's config.json does not say so.

    results: list[Record] = []
    for target in targets or [local_target]:
        is_local = target == local_target
        compiler = Compiler(target, warm=is_local)
        _, dtype, cache_dtype = choose_precision(config, compiler, stored_dtype, scheme)
        weights: Weights = _MetaWeights(dtype, seed=0, device=torch.device("cpu"))
        kinds = [repr(layer) for layer in spec.layers]
        if is_mxfp4:
            weights = _MetaMxfp4Weights(dtype, seed=0, device=torch.device("cpu"))
        elif scheme and scheme.block_types:  # Its layers differ in their types.
            weights = ShardWeights(StoredWeights(checkpoint), shard)
            kinds = [str(index) for index in range(spec.num_layers)]
        decoder = _load(Loader(spec, weights, compiler, dtype, scheme), kinds)
        cache_layout = spec.cache_layout(config, block_size, cache_dtype.itemsize)
        caches = KVMemory(compiler, cache_layout, 2, cache_dtype).caches
        with progress(f"Compiling for {target}", unit="batches") as report:
            for done, lengths in enumerate(_STEPS):
                report(done, len(_STEPS))
                spans = [Span(0, 0, (0,) * length, ((0,) * length,)) for length in lengths]
                _step(decoder, make_batch(compiler.device, block_size, spans), caches)
        variants = [variant._asdict() for variant in compiler.variants.values()]
        results.append({"target": target, "cache_warmed": is_local, "variants": variants})
    return new_record(
        "build",
        model_id=config.model,
        revision=checkpoint.commit,
        dtype=dtype_name(dtype),
        quantization=scheme.method if scheme else None,
        kv_cache_dtype=dtype_name(cache_dtype),
        block_size=block_size,
        failed=sum(1 for result in results for variant in result["variants"] if variant["error"]),
        targets=results,
        versions=versions(),
    )


def _load(loader: Loader, kinds: list[str]) -> Decoder:
    """Layers of one kind launch the same kernels, so the first stands in for the others."""
    decoder = loader.without_layers()
    firsts = sorted({kinds.index(kind) for kind in kinds})
    loaded = dict(zip(firsts, loader.layers(firsts, max_len=2), strict=True))
    decoder.layers.extend(loaded[kinds.index(kind)] for kind in kinds)
    return decoder


def _step(decoder: Decoder, batch: Batch, caches: Sequence[Cache]) -> None:
    """`Decoder.forward` and `logits`, with each kind of layer run once."""
    hidden = decoder.embed(batch)
    own_inputs = decoder.per_layer_inputs(hidden, batch)
    for index in {id(layer): index for index, layer in enumerate(decoder.layers)}.values():
        layer = decoder.layers[index]
        attended = layer.mixer.forward(decoder.ops, hidden, caches[index], batch)
        decoder.after_attention(layer, hidden, attended)
        decoder.finish_layer(layer, hidden, own_inputs, index)
    decoder.logits(hidden)


def _local_target() -> str:
    if not torch.cuda.is_available():
        return "none"
    gpu = torch.cuda.get_device_properties(0)
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
