"""Tiny models that llama.cpp converted, and the originals, which are rebuilt from a seed."""

import zlib
from copy import deepcopy
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

FIXTURES = Path(__file__).parents[1] / "gguf_files" / "fixtures"
VOCAB = 400

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
}
_STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = _STRETCHED | {"rope_type": "yarn", "beta_fast": 4.0}
_MINISTRAL = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_QWEN3_MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {
    "num_hidden_layers": 7,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "sliding_window": 13,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
    },
}
_TIED = {"tie_word_embeddings": True}  # Which keeps a file small.
_QWEN35 = _TIED | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "intermediate_size": 32,
    "sliding_window": 13,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
_GEMMA4_MOE = _GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
_GPT_OSS = {
    "head_dim": 8,
    "intermediate_size": 32,
    "sliding_window": 9,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
}
_GRANITE = _TIED | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_OLMO3 = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": _GEMMA["rope_parameters"] | {"full_attention": _YARN},
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_parameters": _YARN | {"mscale": 0.75, "mscale_all_dim": 0.75},
}


def _longrope(pairs, **more):
    factors = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 5.0, 9.0, 30.0]}
    rope = {"rope_type": "longrope"} | {key: value[:pairs] for key, value in factors.items()}
    return {"original_max_position_embeddings": 64, "rope_parameters": rope | more}


ORIGINALS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"head_dim": 16, "rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "intermediate_size": 32}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": _MINISTRAL}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3moe": ("qwen3_moe", _QWEN3_MOE | {"head_dim": 16, "norm_topk_prob": True}),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": ("phi3", _longrope(4) | {"sliding_window": 20}),
    "phi4mini": ("phi3", _longrope(3, partial_rotary_factor=0.75)),
    "gpt2": ("gpt2", {"n_ctx": 256, "intermediate_size": 128}),
    # A block of a K-quant spans all eight value heads.
    "qwen35": (
        "qwen3_5_text",
        _QWEN35 | {"linear_num_value_heads": 8, "linear_value_head_dim": 32},
    ),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _QWEN35 | _QWEN3_MOE | {"shared_expert_intermediate_size": 64},
    ),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4moe": ("gemma4_text", _GEMMA4_MOE),
    "gptoss": ("gpt_oss", _GPT_OSS),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", _GRANITE),
    "glm4": ("glm4", {"head_dim": 16}),
    "olmo3": ("olmo3", _OLMO3),
    "deepseek": ("deepseek_v3", _DEEPSEEK),
    # Rows of the K-quants divide by 256.
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}),
}


def original(name):
    """Every weight is exact in each of the three types of floats."""
    family, changes = ORIGINALS[name]
    settings = deepcopy(_SHAPE | changes) | {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCAB, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for key, parameter in model.named_parameters():
        values = np.random.RandomState(zlib.crc32(key.encode())).randint(-32, 33, parameter.shape)
        is_gain = parameter.ndim == 1 and key.endswith(("weight", "scale"))
        parameter.data = torch.tensor(is_gain + values / (512 if name == "wide" else 128)).float()
        if key.endswith("A_log"):  # States must last for more than a few tokens.
            parameter.data -= 2
    for key, buffer in model.named_buffers():
        if key.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += (torch.arange(len(buffer)) % 4 - 2) / 16
    return model.eval()


def rewrite(source, target, changes=None, convert=None, **options):
    """A copy made with the gguf package. `...` removes a key, and `convert` changes a tensor."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items()} | (changes or {})
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not ... and not key.startswith(("GGUF.", "split.")):
            type = reader.fields[key].types[0] if key in reader.fields else None
            writer.add_key_value(key, value, type or gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data, type = convert(tensor) if convert else (tensor.data, tensor.tensor_type)
        if data is not None:
            writer.add_tensor(tensor.name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def dequantised(source, target):
    return rewrite(
        source, target, convert=lambda one: (gguf.dequantize(one.data, one.tensor_type), None)
    )
