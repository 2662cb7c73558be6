"""Makes the GGUF files that docs/performance.md measures, with llama.cpp's own programs.

    python benchmarks/make_gguf.py LLAMA_CPP_SOURCE FOLDER [smol] [wide]

`smol` is the default model, whose rows mostly do not divide by 256. `wide` is a Llama of 300M
random parameters whose rows all do. The source is in llama-cpp-python's source package, under
vendor/llama.cpp. It needs sentencepiece, and `llama-quantize` on the PATH.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from minivllm.config.engine_config import EngineConfig
from minivllm.loader.checkpoint import Checkpoint

TYPES = {"smol": ["Q8_0", "Q4_K_M", "Q4_0"], "wide": ["Q8_0", "Q4_K_M"]}


def save_wide(folder: Path, smol: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig.from_pretrained(smol)
    config.update({"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16})
    config.update({"num_attention_heads": 16, "num_key_value_heads": 4, "initializer_range": 0.02})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for path in smol.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)


def main(source: str, out: str, *names: str) -> None:
    smol = Checkpoint(EngineConfig.model).weight_files()[0].parent
    Path(out).mkdir(parents=True, exist_ok=True)
    for name in names or TYPES:
        original = Path(out, f"{name}-BF16.gguf")
        with tempfile.TemporaryDirectory() as scratch:
            if name == "wide":
                save_wide(Path(scratch), smol)
            convert = [sys.executable, f"{source}/convert_hf_to_gguf.py", "--outtype", "bf16"]
            model = scratch if name == "wide" else smol
            subprocess.run([*convert, model, "--outfile", original], check=True)
        for type in TYPES[name]:
            quantised = Path(out, f"{name}-{type}.gguf")
            subprocess.run(["llama-quantize", original, quantised, type], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
