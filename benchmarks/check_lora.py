"""Compares the throughput of four adapters of rank 16, in a batch of 16, with the base model's.

python benchmarks/check_lora.py [MODEL]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from minivllm import LLM, EngineConfig, LoRARequest, SamplingParams
from minivllm.loader.checkpoint import Checkpoint

RANK, ADAPTERS, BATCH = 16, 4, 16
INPUT_LEN, OUTPUT_LEN = 32, 64
ROUNDS = 7
TARGET = 0.85


def save_random_adapter(model: str, folder: Path) -> None:
    """It adapts every projection of every layer."""
    spec = Checkpoint(model).spec
    tensors = {}
    for index, layer in enumerate(spec.layers):
        for matrix in layer.matrices.values():
            for name, outputs in matrix.modules.items():
                module = f"base_model.model.{spec.names.root}{spec.names.layer.format(index)}{name}"
                tensors[f"{module}.lora_A.weight"] = 0.02 * torch.randn(RANK, matrix.inputs)
                tensors[f"{module}.lora_B.weight"] = 0.02 * torch.randn(outputs, RANK)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def throughput(llm: LLM, requests: list[LoRARequest] | None) -> float:
    """Output tokens a second. The prompts are new, so none is cached."""
    prompts = [
        {"prompt_token_ids": ids} for ids in torch.randint(1000, (BATCH, INPUT_LEN)).tolist()
    ]
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_LEN, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    return BATCH * OUTPUT_LEN / (time.perf_counter() - start)


def main(model: str = EngineConfig.model) -> int:
    with LLM(model) as llm, tempfile.TemporaryDirectory() as scratch:
        adapters = [LoRARequest(f"a{i}", i + 1, Path(scratch, str(i))) for i in range(ADAPTERS)]
        for adapter in adapters:
            save_random_adapter(model, Path(adapter.lora_path))
        requests = adapters * (BATCH // ADAPTERS)
        rounds = [(throughput(llm, None), throughput(llm, requests)) for _ in range(1 + ROUNDS)][1:]
        base, adapted = map(statistics.median, zip(*rounds, strict=True))
        ratios = [with_adapters / without for without, with_adapters in rounds]
        ratio = statistics.median(ratios)
        print(
            f"With adapters, throughput is {ratio:.0%} of the base's ({min(ratios):.0%} to "
            f"{max(ratios):.0%} in {ROUNDS} rounds): {adapted:.0f} against {base:.0f} output "
            f"tokens/s, on the {llm.backend}."
        )
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
