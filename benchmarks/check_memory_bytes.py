"""Checks the accounts of resident memory against real engines, with dummy weights.

For each engine: how far `doctor`'s prediction is from the kernel's own peak, and how much of the
growth during a run a snapshot leaves unexplained. Name other `CASES` to run those.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from minivllm import LLM, EngineConfig, SamplingParams

MIB = 1 << 20
_LLAMA = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 2048}
_LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 4}
SHAPES: dict[str, dict[str, Any]] = {
    "wide": _LLAMA | {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 32000},
    "wordy": _LLAMA
    | {"hidden_size": 768, "intermediate_size": 1024, "vocab_size": 150_000}
    | {"tie_word_embeddings": True},
    "thin": _LLAMA
    | {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 8000, "head_dim": 256},
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES: dict[str, dict[str, Any]] = {
    "smol": {"model": SMOL, "kv_cache_memory": "16MiB"},
    "smol-int4": {"model": SMOL, "kv_cache_memory": "16MiB", "quantization": "int4"},
    "gpt2": {"model": "openai-community/gpt2", "kv_cache_memory": "48MiB"},
    "wide": {"model": "wide", "kv_cache_memory": "16MiB"},
    "wide-int8": {"model": "wide", "kv_cache_memory": "32MiB", "quantization": "int8"},
    "wordy": {"model": "wordy", "kv_cache_memory": "16MiB"},
    "wordy-int4": {"model": "wordy", "kv_cache_memory": "16MiB", "quantization": "int4"},
    "thin": {"model": "thin", "kv_cache_memory": "256MiB"},
}


def status(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])


def fill_pool(llm: LLM) -> None:
    """Prompts of two blocks each, which together need the whole pool."""
    prompts = [[index, *[7] * 31] for index in range(llm.config.num_kv_blocks // 2)]
    llm.generate(
        [{"prompt_token_ids": ids} for ids in prompts],
        SamplingParams(max_tokens=4, ignore_eos=True),
    )


def run_engine(options: dict[str, Any]) -> dict[str, Any]:
    llm = LLM(**options)
    figures = {"started_bytes": status("VmRSS"), "loading_bytes": status("VmHWM")}
    from minivllm.snapshots.resident import measure

    before = measure()
    fill_pool(llm)
    figures["peak_bytes"] = status("VmHWM")
    after = measure()
    assert before and after
    growth = {name: size - before["parts"][name] for name, size in after["parts"].items()}
    return figures | {"growth": growth}


def predict(options: dict[str, Any]) -> dict[str, Any]:
    from minivllm_bench.diagnostics.doctor.engine_checks import EngineChecks

    checks = EngineChecks(lambda done, total: None)
    checks.process(EngineConfig.load(**options).changes())
    checks.backend(options)
    return checks.fit()[0]["predicted_memory"]


def in_new_process(function: str, options: dict[str, Any]) -> dict[str, Any]:
    command = [sys.executable, __file__, "--child", function, json.dumps(options)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def check(name: str, folder: Path) -> None:
    options = CASES[name] | {"load_format": "dummy", "device": "cpu", "threads": 1}
    if shape := SHAPES.get(options["model"]):
        (folder / "config.json").write_text(json.dumps(shape))
        options["model"] = str(folder)
    predicted, real = in_new_process("predict", options), in_new_process("run_engine", options)
    errors = [
        f"{key} {real[f'{key}_bytes'] // MIB} MiB, predicted "
        f"{predicted[f'{key}_bytes'] / real[f'{key}_bytes'] - 1:+.1%}"
        for key in ("peak", "loading", "started")
    ]
    growth = sum(real["growth"].values())
    unexplained = f"{real['growth']['rest'] / growth:.1%} of {growth // MIB} MiB unexplained"
    print(f"{name}: {'; '.join(errors)}; {unexplained}", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](json.loads(sys.argv[3]))))
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ("smol", "smol-int4", "wide-int8", "thin"):
            check(name, Path(folder))


if __name__ == "__main__":
    main()
