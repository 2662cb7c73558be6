"""Each architecture's metadata, as the config.json that llama.cpp's converter started from."""

from gguf import ExpertGatingFuncType

from minivllm.errors import InputError
from minivllm.loader.gguf.settings import (
    OTHER_MODEL,
    Config,
    Settings,
    decoder,
    read_rope,
    ropes_by_type,
    sliding_types,
)
from minivllm.model.settings import ORIGINAL_LEN


def llama(settings: Settings) -> Config:
    """Mistral and Mixtral are stored as this too, without their window."""
    if not settings.get("expert_count"):
        has_bias = "blk.0.ffn_down.bias" in settings.file.tensors
        return decoder(settings, "llama") | {"mlp_bias": has_bias}
    return decoder(settings, "mixtral") | {
        "num_local_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
    }


def mistral3(settings: Settings) -> Config:
    if not (beta := settings.get("attention.temperature_scale")):
        return llama(settings)
    config: Config = decoder(settings, "ministral3") | {"sliding_window": None}
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def qwen3_moe(settings: Settings) -> Config:
    return decoder(settings, "qwen3_moe") | {
        "num_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": settings.shape("blk.0.ffn_down_exps.weight")[-1],
        "norm_topk_prob": True,  # It is not stored, and llama.cpp assumes it.
    }


def phi3(settings: Settings) -> Config:
    original = settings.get("rope.scaling.original_context_length", settings["context_length"])
    window = settings.get("attention.sliding_window") or None
    return decoder(settings, "phi3") | {ORIGINAL_LEN: original, "sliding_window": window}


def gemma3(settings: Settings) -> Config:
    config = decoder(settings, "gemma3_text")
    # The scale is not stored. llama.cpp too knows the 27B model, which differs, by its layers.
    share = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "sliding_window": settings.get("attention.sliding_window") or None,
        "layer_types": sliding_types(settings, 6),
        "rope_parameters": ropes_by_type(settings, config["rope_parameters"], 1e4),
        "query_pre_attn_scalar": share if settings.num_layers == 62 else config["head_dim"],
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


def gpt2(settings: Settings) -> Config:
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


def _partly_rotated(settings: Settings, model_type: str) -> Config:
    """For a family whose RoPE, unless it is told otherwise, turns only part of a head."""
    config = decoder(settings, model_type)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config


def qwen35(settings: Settings) -> Config:
    value_heads = settings["ssm.time_step_rank"]
    recurrent = settings.get("attention.recurrent_layers", [])[: settings.num_layers]
    layer_types = ["linear_attention" if one else "full_attention" for one in recurrent]
    return _partly_rotated(settings, "qwen3_5_text") | {
        "layer_types": layer_types or None,
        "full_attention_interval": settings.get("full_attention_interval", 4),
        "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
        "linear_num_key_heads": settings["ssm.group_count"],
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings["ssm.state_size"],
        "linear_value_head_dim": settings["ssm.inner_size"] // value_heads,
    }


def qwen35_moe(settings: Settings) -> Config:
    return qwen35(settings) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": settings["expert_feed_forward_length"],
        "shared_expert_intermediate_size": settings["expert_shared_feed_forward_length"],
    }


def gemma4(settings: Settings) -> Config:
    config = decoder(settings, "gemma4_text")
    layer_types = sliding_types(settings, 6)
    first_global = layer_types.index("full_attention")

    def by_layer(key: str) -> list[int]:
        value = settings[key]
        return value if isinstance(value, list) else [value] * len(layer_types)

    kv_heads, mlp_sizes = by_layer("attention.head_count_kv"), by_layer("feed_forward_length")
    divisors = settings.floats("rope_freqs.weight")  # A huge one stops its pair from turning.
    global_rope = {
        "rope_type": "proportional",
        "rope_theta": settings["rope.freq_base"],
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    values = {f"blk.{first_global}.{module}.weight" for module in ("attn_v", "attn_qkv")}
    return config | {
        "layer_types": layer_types,
        "sliding_window": settings["attention.sliding_window"],
        "rope_parameters": ropes_by_type(settings, global_rope, 1e4),
        "head_dim": settings["attention.key_length_swa"],
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[layer_types.index("sliding_attention")],
        "num_global_key_value_heads": kv_heads[first_global],
        "attention_k_eq_v": values.isdisjoint(settings.file.tensors),
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": settings["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        "enable_moe_block": settings.has("ffn_gate_inp.weight"),
        "num_experts": settings.get("expert_count"),
        "top_k_experts": settings.get("expert_used_count"),
        "moe_intermediate_size": settings.get("expert_feed_forward_length"),
    }


def gpt_oss(settings: Settings) -> Config:
    config = decoder(settings, "gpt_oss")
    config["rope_parameters"].setdefault("truncate", False)  # Older files do not say so.
    return config | {
        "layer_types": sliding_types(settings, 2),
        "sliding_window": settings["attention.sliding_window"],
        "intermediate_size": settings["expert_feed_forward_length"],
        "num_local_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
    }


def lfm2(settings: Settings) -> Config:
    settings.refuse("attention.sliding_window", "LFM2 with a sliding window")
    config = decoder(settings, "lfm2")
    kv_heads = config["num_key_value_heads"]  # By layer, with none for a convolution.
    return config | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": settings["shortconv.l_cache"],
        "conv_bias": settings.has("shortconv.conv.bias"),
    }


def smollm3(settings: Settings) -> Config:
    has_rope = list(map(int, settings.get("attention.rope_pattern", [])))
    return decoder(settings, "smollm3") | {"no_rope_layers": has_rope or None}


def granite(settings: Settings) -> Config:
    if not settings.get("rope.scaling.finetuned", True):  # llama.cpp's switch for Granite's RoPE.
        raise InputError(f"Granite without RoPE is not supported. {OTHER_MODEL}")
    config = decoder(settings, "granite")
    return config | {
        "mlp_bias": settings.has("ffn_down.bias"),
        "attention_multiplier": settings.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale") or 1,
        "residual_multiplier": settings.get("residual_scale") or 1,
        "logits_scaling": settings["logit_scale"],
    }


def glm4(settings: Settings) -> Config:
    settings.refuse("rope.dimension_sections", "GLM-4V's multimodal RoPE")
    has_bias = settings.has("attn_q.bias") or settings.has("attn_qkv.bias")
    return _partly_rotated(settings, "glm4") | {"attention_bias": has_bias}


def olmo2(settings: Settings) -> Config:
    """OLMo 2 is OLMo 3 without a window."""
    config = decoder(settings, "olmo3")
    rope = config["rope_parameters"]
    return config | {
        "layer_types": sliding_types(settings, 4),
        "sliding_window": settings.get("attention.sliding_window") or None,
        "rope_parameters": ropes_by_type(settings, rope, rope["rope_theta"]),
    }


def deepseek2(settings: Settings) -> Config:
    settings.refuse("attention.temperature_scale", "Latent attention with a temperature")
    sigmoid = ExpertGatingFuncType.SIGMOID
    if settings.get("expert_gating_func", sigmoid) != sigmoid or not settings.has(
        "exp_probs_b.bias"
    ):
        raise InputError(f"Of deepseek2, only DeepSeek-V3's routing is supported. {OTHER_MODEL}")
    rope_size = settings["rope.dimension_count"]
    rope = read_rope(settings, rope_size)
    if "mscale_all_dim" in rope:  # Only here does the converter store a tenth of it.
        rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
    # Older files have each head's sizes where newer ones have the latent's.
    key_size, value_size = (
        settings.get(f"attention.{kind}_length_mla") or settings[f"attention.{kind}_length"]
        for kind in ("key", "value")
    )
    config = decoder(settings, "deepseek_v3")
    return config | {
        "rope_parameters": rope,
        "head_dim": rope_size,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": settings.get("attention.q_lora_rank") or None,
        "kv_lora_rank": settings["attention.kv_lora_rank"],
        "qk_nope_head_dim": key_size - rope_size,
        "qk_rope_head_dim": rope_size,
        "v_head_dim": value_size,
        "first_k_dense_replace": settings.get("leading_dense_block_count", 0),
        "moe_intermediate_size": settings["expert_feed_forward_length"],
        "n_routed_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "n_shared_experts": settings["expert_shared_count"],
        "n_group": settings.get("expert_group_count") or 1,
        "topk_group": settings.get("expert_group_used_count") or 1,
        "norm_topk_prob": settings.get("expert_weights_norm", False),
        "routed_scaling_factor": settings.get("expert_weights_scale") or 1,
    }
