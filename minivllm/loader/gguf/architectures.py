"""Undoes llama.cpp's converter. An architecture is a function for its config, and its names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from minivllm.errors import InputError
from minivllm.loader.gguf.file import GgufFile
from minivllm.model.settings import ORIGINAL_LEN

Config = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_YARN_KEYS = {
    "original_context_length": ORIGINAL_LEN,
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}


class Settings:
    """A file's metadata, by the keys that follow its architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._prefix = file.get("general.architecture") + "."

    def __getitem__(self, key: str) -> Any:
        return self.file.get(self._prefix + key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.get(self._prefix + key, default)

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.file.tensors:
            raise InputError(f"{self.file.path} lacks the tensor {tensor}. Name a whole model.")
        return self.file.tensors[tensor].shape

    def floats(self, tensor: str) -> list[float]:
        self.shape(tensor)
        return list(self.file.tensors[tensor].mapped().view("<f4").tolist())


def _decoder(settings: Settings, model_type: str) -> Config:
    tensors = settings.file.tensors
    hidden, num_heads = settings["embedding_length"], settings["attention.head_count"]
    head_size = settings.get("attention.key_length") or hidden // num_heads
    return {
        "model_type": model_type,
        "vocab_size": settings.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "intermediate_size": settings.get("feed_forward_length"),
        "num_hidden_layers": settings["block_count"],
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "max_position_embeddings": settings["context_length"],
        "rms_norm_eps": settings["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(settings, head_size),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        "pad_token_id": None,
    }


def _rope(settings: Settings, head_size: int) -> Config:
    tensors = settings.file.tensors
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10000.0)}
    if (size := settings.get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = size / head_size
    context = settings["context_length"]
    # Llama 3's scaling is stored as a divisor of each frequency, which is what LongRoPE takes.
    fixed, short, long = ROPE_TENSORS
    if fixed in tensors or long in tensors:
        original = settings.get("rope.scaling.original_context_length", context)
        return rope | {
            "rope_type": "longrope",
            "short_factor": settings.floats(fixed if fixed in tensors else short),
            "long_factor": settings.floats(fixed if fixed in tensors else long),
            "factor": context / original,
            "attention_factor": settings.get("rope.scaling.attn_factor", 1.0),
            ORIGINAL_LEN: original,
        }
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear")
    kind = settings.get("rope.scaling.type", "linear")
    if not factor or kind == "none":
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    for key, name in _YARN_KEYS.items() if kind == "yarn" else ():
        if (value := settings.get(f"rope.scaling.{key}")) is not None:
            rope[name] = value
    return rope | ({"mscale": 1.0} if "mscale_all_dim" in rope else {})


def _llama(settings: Settings) -> Config:
    """Mistral and Mixtral are stored as this too, without their window."""
    if not settings.get("expert_count"):
        has_bias = "blk.0.ffn_down.bias" in settings.file.tensors
        return _decoder(settings, "llama") | {"mlp_bias": has_bias}
    return _decoder(settings, "mixtral") | {
        "num_local_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
    }


def _mistral3(settings: Settings) -> Config:
    if not (beta := settings.get("attention.temperature_scale")):
        return _llama(settings)
    config: Config = _decoder(settings, "ministral3") | {"sliding_window": None}
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def _qwen3_moe(settings: Settings) -> Config:
    return _decoder(settings, "qwen3_moe") | {
        "num_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": settings.shape("blk.0.ffn_down_exps.weight")[-1],
        "norm_topk_prob": True,  # It is not stored, and llama.cpp assumes it.
    }


def _phi3(settings: Settings) -> Config:
    original = settings.get("rope.scaling.original_context_length", settings["context_length"])
    window = settings.get("attention.sliding_window") or None
    return _decoder(settings, "phi3") | {ORIGINAL_LEN: original, "sliding_window": window}


def _gemma3(settings: Settings) -> Config:
    config = _decoder(settings, "gemma3_text")
    num_layers = config["num_hidden_layers"]
    window = settings.get("attention.sliding_window") or None
    slides = settings.get("attention.sliding_window_pattern", 6) if window else 1
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in range(num_layers)]
    local_rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 1e4)}
    # The scale is not stored. llama.cpp too knows the 27B model, which differs, by its layers.
    share = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if local else "full_attention" for local in slides],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local_rope,
        },
        "query_pre_attn_scalar": share if num_layers == 62 else config["head_dim"],
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


def _gpt2(settings: Settings) -> Config:
    return {
        "model_type": "gpt2",
        "vocab_size": settings.shape("token_embd.weight")[0],
        "n_embd": settings["embedding_length"],
        "n_inner": settings["feed_forward_length"],
        "n_layer": settings["block_count"],
        "n_head": settings["attention.head_count"],
        "n_positions": settings["context_length"],
        "layer_norm_epsilon": settings["attention.layer_norm_epsilon"],
        "tie_word_embeddings": "output.weight" not in settings.file.tensors,
    }


# From ggml's modules to transformers'. {layer} and {expert} stand for their numbers.
_LAYER = "model.layers.{layer}."
_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": _LAYER + "input_layernorm",
    "attn_q": _LAYER + "self_attn.q_proj",
    "attn_k": _LAYER + "self_attn.k_proj",
    "attn_v": _LAYER + "self_attn.v_proj",
    "attn_output": _LAYER + "self_attn.o_proj",
    "ffn_norm": _LAYER + "post_attention_layernorm",
    "ffn_gate": _LAYER + "mlp.gate_proj",
    "ffn_up": _LAYER + "mlp.up_proj",
    "ffn_down": _LAYER + "mlp.down_proj",
}
_MIXTRAL_NAMES = _LLAMA_NAMES | {
    "ffn_gate_inp": _LAYER + "block_sparse_moe.gate",
    "ffn_gate_exps": _LAYER + "block_sparse_moe.experts.{expert}.w1",
    "ffn_down_exps": _LAYER + "block_sparse_moe.experts.{expert}.w2",
    "ffn_up_exps": _LAYER + "block_sparse_moe.experts.{expert}.w3",
}
_QWEN3_NAMES = _LLAMA_NAMES | {
    "attn_q_norm": _LAYER + "self_attn.q_norm",
    "attn_k_norm": _LAYER + "self_attn.k_norm",
}
_QWEN3_MOE_NAMES = _QWEN3_NAMES | {
    "ffn_gate_inp": _LAYER + "mlp.gate",
    "ffn_gate_exps": _LAYER + "mlp.experts.{expert}.gate_proj",
    "ffn_up_exps": _LAYER + "mlp.experts.{expert}.up_proj",
    "ffn_down_exps": _LAYER + "mlp.experts.{expert}.down_proj",
}
_GEMMA3_NAMES = _QWEN3_NAMES | {
    "post_attention_norm": _LAYER + "post_attention_layernorm",
    "ffn_norm": _LAYER + "pre_feedforward_layernorm",
    "post_ffw_norm": _LAYER + "post_feedforward_layernorm",
}
_PHI3_NAMES = _LLAMA_NAMES | {
    "attn_qkv": _LAYER + "self_attn.qkv_proj",
    "ffn_up": _LAYER + "mlp.gate_up_proj",
}
_GPT2_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "transformer.h.{layer}.ln_1",
    "attn_qkv": "transformer.h.{layer}.attn.c_attn",
    "attn_output": "transformer.h.{layer}.attn.c_proj",
    "ffn_norm": "transformer.h.{layer}.ln_2",
    "ffn_up": "transformer.h.{layer}.mlp.c_fc",
    "ffn_down": "transformer.h.{layer}.mlp.c_proj",
}


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Settings], Config]
    names: Mapping[str, str] = field(default_factory=lambda: _LLAMA_NAMES)
    interleaved: bool = False  # The rows of Q and K that RoPE pairs were made neighbours.
    dtype: str = "float16"  # Of the model, if no matrix is stored as floats.


ARCHITECTURES = {
    "llama": Architecture(_llama, _MIXTRAL_NAMES, interleaved=True),
    "mistral3": Architecture(_mistral3, _MIXTRAL_NAMES, interleaved=True),
    "qwen2": Architecture(lambda settings: _decoder(settings, "qwen2")),
    "qwen3": Architecture(lambda settings: _decoder(settings, "qwen3"), _QWEN3_NAMES),
    "qwen3moe": Architecture(_qwen3_moe, _QWEN3_MOE_NAMES),
    "gemma3": Architecture(_gemma3, _GEMMA3_NAMES, dtype="bfloat16"),  # It overflows float16.
    "phi3": Architecture(_phi3, _PHI3_NAMES),
    "gpt2": Architecture(_gpt2, _GPT2_NAMES),
}
