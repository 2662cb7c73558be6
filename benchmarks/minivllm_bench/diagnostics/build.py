"""Compiles every Triton variant that a model needs, by running one layer of it on no memory."""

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
from minivllm.loader.weights import DTYPES, DummyWeights, dtype_name
from minivllm.model.shard import ParallelLayout
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.inputs import make_batch
from minivllm.runtime.resolve import choose_precision
from minivllm.utils.progress import progress, silent
from minivllm_kernels.gpu.targets import TARGETS

# Tokens of each sequence: split and fused, neither, and a prompt.
_STEPS = ([1], [1] * 1024, [64])


class _Shapes(DummyWeights):
    def read(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device="meta")


def build(config: EngineConfig, targets: Sequence[str]) -> Record:
    """With no targets, builds for this machine's GPU."""
    if not find_spec("triton"):
        raise InputError("Triton is not installed. Run `pip install triton`.")
    os.environ.pop("TRITON_INTERPRET", None)  # An interpreted kernel cannot be compiled.
    size, checkpoint, present = resolve_block_size(config), Checkpoint(config.model), _present()
    if not targets and present not in TARGETS:
        raise InputError(
            f"No GPU here is one that we build for. Give --target: {', '.join(TARGETS)}."
        )
    from minivllm_kernels.gpu.compiler import Compiler

    (layout := ParallelLayout.of(config)).check(checkpoint.spec)
    shard = layout.shard(checkpoint.spec, 0).spec
    spec = replace(shard, num_layers=1, predicts=True)
    stored, scheme = DTYPES.get(checkpoint.declared_dtype, torch.float32), checkpoint.scheme(config)
    built: list[Record] = []
    for target in targets or [str(present)]:
        compiler = Compiler(target, warm=target == present)
        _, dtype, cache_dtype = choose_precision(config, compiler, stored, scheme)
        shapes = _Shapes(dtype, 0, torch.device("cpu"))
        decoder = Loader(spec, shapes, compiler, dtype, scheme).load(2, silent)
        caches = compiler.allocate_cache(1, 1, size, spec.heads, cache_dtype)
        with progress(f"Compiling for {target}") as report:
            for done, lengths in enumerate(_STEPS):
                report(done, len(_STEPS))
                spans = [Span(0, 0, (0,) * length, ((0,) * length,)) for length in lengths]
                decoder.logits(decoder.forward([make_batch(compiler.device, size, spans)], caches))
        variants = [variant._asdict() for variant in compiler.variants.values()]
        built.append({"target": target, "cache_warmed": target == present, "variants": variants})
    return new_record(
        "build",
        model_id=config.model,
        dtype=dtype_name(dtype),
        quantization=scheme and scheme.method,
        kv_cache_dtype=dtype_name(cache_dtype),
        block_size=size,
        failed=sum(bool(variant["error"]) for one in built for variant in one["variants"]),
        targets=built,
        versions=versions(),
    )


def _present() -> str | None:
    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    return (
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    )
