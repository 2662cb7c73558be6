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
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        parameter.data = torch.tensor(is_gain + values / (512 if name == "wide" else 128)).float()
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
