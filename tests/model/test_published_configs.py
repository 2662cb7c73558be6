"""Each family from the fields of a published config.json, which has keys that defaults lack.

The files in published/ were written out from those models' configs, less their vision and audio
parts, and were not fetched. Phi-4-mini's long factors stand in for the real ones.
"""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minivllm.model.families import read_spec
from support.models import VOCAB, assert_logprobs_match, edited_copy, load, save_random

CONFIGS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("published").iterdir())
}
# Heads keep their published sizes. All else that only costs time is cut.
NARROWER = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCAB),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "block_ff_dim", "moe_intermediate_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 16),
    **dict.fromkeys(["word_embed_proj_dim", "shared_expert_intermediate_size"], 32),
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "q_lora_rank": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
    "pad_token_id": 0,
    "num_kv_shared_layers": 2,
    "num_hidden_layers": 4,
}


def narrowed(config):
    """The language model's config, smaller."""
    text = deepcopy(config.get("text_config", config))
    text.pop("quantization_config", None)
    head_size = text["hidden_size"] // text["num_attention_heads"]
    has_own_heads = "head_dim" in text or "kv_lora_rank" in text
    text |= {key: value for key, value in NARROWER.items() if text.get(key)}
    text["hidden_size"] = 64 if has_own_heads else 2 * head_size
    if "kv_lora_rank" in text:
        text["num_key_value_heads"] = text["num_attention_heads"]
    if types := text.get("layer_types"):
        text["layer_types"] = [types[0], types[-1]] * 2
    return text


def transformers_config(text):
    return transformers.AutoConfig.for_model(**deepcopy(text))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(tmp_path, name):
    config, text = CONFIGS[name], narrowed(CONFIGS[name])
    plain, published = tmp_path / "plain", tmp_path / "published"
    in_float32 = transformers_config(text | {"dtype": "float32", "torch_dtype": "float32"})
    save_random(transformers.AutoModelForCausalLM, in_float32, plain)
    edited_copy(plain, published)
    if "text_config" in config:
        text = config | {"text_config": text}
        is_mistral = config["model_type"] == "mistral3"
        root = "language_model.model." if is_mistral else "model.language_model."
        weights = load_file(plain / "model.safetensors")
        weights = {re.sub(r"^model\.(language_model\.)?", root, k): v for k, v in weights.items()}
        save_file(weights, published / "model.safetensors")
    (published / "config.json").write_text(json.dumps(text))
    llm = load(published, max_model_len=64, max_num_batched_tokens=32, num_kv_blocks=128)
    assert_logprobs_match(llm, plain, tolerance=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_whole_model_has_the_parameters_that_transformers_gives_it(name):
    text = CONFIGS[name].get("text_config", CONFIGS[name])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers_config(text))
    assert read_spec(CONFIGS[name]).parameters == pytest.approx(model.num_parameters(), rel=0.003)
