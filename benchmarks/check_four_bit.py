"""Compares GGUF files of the default model with `quantize --method mixed` at no more bytes.

    python benchmarks/check_four_bit.py smol-Q4_K_M.gguf smol-Q4_0.gguf

make_gguf.py makes those files. The budget is a file's tensors, without its tokenizer.
"""

import sys
import tempfile
from pathlib import Path

from gguf import GGUFReader

from minivllm import EngineConfig
from minivllm.quantize.options import QuantizeOptions
from minivllm.quantize.pipeline import quantize
from minivllm_bench.diagnostics.verify.comparison import verify
from minivllm_bench.diagnostics.verify.options import VerifyOptions


def measure(label: str, model: str) -> None:
    options = VerifyOptions(reference=EngineConfig.model, max_tokens=2048)
    record = verify(EngineConfig(model=model), options)
    print(
        f"{label}: {record['file_bytes']:,} bytes, {record['bits_per_weight']:.2f} bits a weight, "
        f"KL {record['kl']:.4f}, top-1 {record['top1_agreement']:.1%}, "
        f"perplexity {record['perplexity_change']:+.1%}, {record['outcome']}",
        flush=True,
    )


def main(*files: str) -> None:
    for file in files:
        measure(Path(file).name, file)
        size = sum(int(tensor.n_bytes) for tensor in GGUFReader(file).tensors)
        with tempfile.TemporaryDirectory() as folder:
            quantize(EngineConfig(), QuantizeOptions(method="mixed", max_size=size), Path(folder))
            measure(f"mixed --max-size {size}", folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
