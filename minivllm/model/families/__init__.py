"""Reads config.json into a ModelSpec. A family is one function, and one table in names.py."""

from collections.abc import Callable
from dataclasses import replace

from minivllm.errors import InputError
from minivllm.model.families import bert, deepseek, gemma, gpt2, gpt_oss, lfm2, llama, qwen
from minivllm.model.settings import Config
from minivllm.model.spec import ModelSpec
from minivllm.utils import entry_points

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": llama.llama,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gpt2": gpt2.gpt2,
    "mistral": llama.mistral,
    "opt": gpt2.opt,
    "phi3": llama.phi3,
    "gemma3_text": gemma.gemma3_text,
    "gemma3": gemma.gemma3,
    "mixtral": llama.mixtral,
    "qwen3_moe": qwen.qwen3_moe,
    "idefics3": llama.idefics3,
    "smollm3": llama.smollm3,
    "granite": llama.granite,
    "ministral3": llama.ministral3,
    "mistral3": llama.mistral3,
    "olmo3": llama.olmo3,
    "glm4": llama.glm4,
    "gemma4_text": gemma.gemma4_text,
    "gemma4": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4_unified_text,
    "gemma4_unified": gemma.gemma4_unified,
    "gpt_oss": gpt_oss.gpt_oss,
    "qwen3_5_text": qwen.qwen3_5_text,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe_text": qwen.qwen3_5_moe_text,
    "qwen3_5_moe": qwen.qwen3_5_moe,
    "lfm2": lfm2.lfm2,
    "deepseek_v3": deepseek.deepseek_v3,
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
}


def read_spec(config: Config) -> ModelSpec:
    family = config.get("model_type")
    if not isinstance(family, str) or not (
        family in FAMILIES or family in entry_points.names("families")
    ):
        known = [*FAMILIES, *entry_points.names("families")]
        raise InputError(
            f"The architecture {family!r} is not supported. "
            f"Choose a model whose model_type is one of: {', '.join(known)}. "
            "An extension can add a family: see docs/extending.md."
        )
    read = FAMILIES.get(family) or entry_points.load("families", family)
    spec = replace(read(config), family=family)
    for architecture in () if spec.pooling else config.get("architectures") or ():
        if not str(architecture).endswith(("CausalLM", "Model", "ConditionalGeneration")):
            raise InputError(f"{architecture} does not generate text. Choose a causal model.")
    return spec
