"""Compiles the Triton kernels that a model needs, by running one layer of it on meta tensors."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor

from minivllm.config.engine_config import EngineConfig
from minivllm.core.step import Span
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.weights import DTYPES, DummyWeights, StoredWeights, Weights, dtype_name
from minivllm.model.shard import ParallelLayout
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.inputs import make_batch
from minivllm.runtime.resolve import choose_precision
from minivllm.utils.progress import progress, silent
from minivllm.worker.weights import ShardWeights
from minivllm_kernels.gpu.targets import TARGETS

# The sequence lengths of a small decode step, a large one and a prefill. Each has its own kernels.
_STEPS = ([1], [1] * 1024, [64])


class _MetaWeights(DummyWeights):
    def read(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device="meta")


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
    spec = replace(layout.shard(checkpoint.spec, rank=0).spec, num_layers=1, predicts=True)
    stored_dtype = DTYPES.get(checkpoint.declared_dtype, torch.float32)
    scheme = checkpoint.scheme(config)

    results: list[Record] = []
    for target in targets or [local_target]:
        is_local = target == local_target
        compiler = Compiler(target, warm=is_local)
        _, dtype, cache_dtype = choose_precision(config, compiler, stored_dtype, scheme)
        weights: Weights = _MetaWeights(dtype, seed=0, device=torch.device("cpu"))
        if scheme and scheme.block_types:  # Its layers differ in their types.
            shard = replace(layout, pipeline=1).shard(checkpoint.spec, rank=0)
            spec, weights = shard.spec, ShardWeights(StoredWeights(checkpoint), shard)
        decoder = Loader(spec, weights, compiler, dtype, scheme).load(2, silent)
        caches = compiler.allocate_cache(spec.num_layers, 1, block_size, spec.heads, cache_dtype)
        with progress(f"Compiling for {target}", unit="batches") as report:
            for done, lengths in enumerate(_STEPS):
                report(done, len(_STEPS))
                spans = [Span(0, 0, (0,) * length, ((0,) * length,)) for length in lengths]
                batch = make_batch(compiler.device, block_size, spans)
                decoder.logits(decoder.forward([batch], caches))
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


def _local_target() -> str:
    if not torch.cuda.is_available():
        return "none"
    gpu = torch.cuda.get_device_properties(0)
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
