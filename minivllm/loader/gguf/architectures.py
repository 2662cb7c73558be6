"""Undoes llama.cpp's converter. An architecture is a function for its config, and its names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from minivllm.loader.gguf import configs, names
from minivllm.loader.gguf.settings import Config, Settings, decoder


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Settings], Config]
    names: Mapping[str, str]
    interleaved: bool = False  # The rows of Q and K that RoPE pairs were made neighbours.
    dtype: str = "float16"  # Of the model, if no matrix is stored as floats.


ARCHITECTURES = {
    "llama": Architecture(configs.llama, names.MIXTRAL, interleaved=True),
    "mistral3": Architecture(configs.mistral3, names.MIXTRAL, interleaved=True),
    "qwen2": Architecture(lambda settings: decoder(settings, "qwen2"), names.LLAMA),
    "qwen3": Architecture(lambda settings: decoder(settings, "qwen3"), names.QWEN3),
    "qwen3moe": Architecture(configs.qwen3_moe, names.QWEN3_MOE),
    "gemma3": Architecture(configs.gemma3, names.GEMMA3, dtype="bfloat16"),  # It overflows float16.
    "phi3": Architecture(configs.phi3, names.PHI3),
    "gpt2": Architecture(configs.gpt2, names.GPT2),
    "qwen35": Architecture(configs.qwen35, names.QWEN35),
    "qwen35moe": Architecture(configs.qwen35_moe, names.QWEN35_MOE),
    "gemma4": Architecture(configs.gemma4, names.GEMMA4, dtype="bfloat16"),
    "gpt-oss": Architecture(configs.gpt_oss, names.GPT_OSS, dtype="bfloat16"),
    "lfm2": Architecture(configs.lfm2, names.LFM2),
    "smollm3": Architecture(configs.smollm3, names.LLAMA, interleaved=True),
    "granite": Architecture(configs.granite, names.LLAMA, interleaved=True),
    "glm4": Architecture(configs.glm4, names.GLM4, dtype="bfloat16"),
    "olmo2": Architecture(configs.olmo2, names.GEMMA3),
    "deepseek2": Architecture(configs.deepseek2, names.DEEPSEEK2, dtype="bfloat16"),
}
