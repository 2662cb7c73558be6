"""From ggml's modules to transformers'. {layer} and {expert} stand for their numbers.

A name with its own suffix, such as `ssm_dt.bias`, is that of one tensor.
"""

_LAYER = "model.layers.{layer}."
LLAMA = {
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
MIXTRAL = LLAMA | {
    "ffn_gate_inp": _LAYER + "block_sparse_moe.gate",
    "ffn_gate_exps": _LAYER + "block_sparse_moe.experts.{expert}.w1",
    "ffn_down_exps": _LAYER + "block_sparse_moe.experts.{expert}.w2",
    "ffn_up_exps": _LAYER + "block_sparse_moe.experts.{expert}.w3",
}
QWEN3 = LLAMA | {
    "attn_q_norm": _LAYER + "self_attn.q_norm",
    "attn_k_norm": _LAYER + "self_attn.k_norm",
}
_EXPERTS = {
    "ffn_gate_inp": _LAYER + "mlp.gate",
    "ffn_gate_exps": _LAYER + "mlp.experts.{expert}.gate_proj",
    "ffn_up_exps": _LAYER + "mlp.experts.{expert}.up_proj",
    "ffn_down_exps": _LAYER + "mlp.experts.{expert}.down_proj",
}
QWEN3_MOE = QWEN3 | _EXPERTS
GEMMA3 = QWEN3 | {
    "post_attention_norm": _LAYER + "post_attention_layernorm",
    "ffn_norm": _LAYER + "pre_feedforward_layernorm",
    "post_ffw_norm": _LAYER + "post_feedforward_layernorm",
}
PHI3 = LLAMA | {
    "attn_qkv": _LAYER + "self_attn.qkv_proj",
    "ffn_up": _LAYER + "mlp.gate_up_proj",
}
GPT2 = {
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
QWEN35 = QWEN3 | {
    "post_attention_norm": LLAMA["ffn_norm"],
    "attn_qkv": _LAYER + "linear_attn.in_proj_qkv",
    "attn_gate": _LAYER + "linear_attn.in_proj_z",
    "ssm_beta": _LAYER + "linear_attn.in_proj_b",
    "ssm_alpha": _LAYER + "linear_attn.in_proj_a",
    "ssm_conv1d": _LAYER + "linear_attn.conv1d",
    "ssm_a": _LAYER + "linear_attn.A_log",
    "ssm_dt.bias": _LAYER + "linear_attn.dt_bias",
    "ssm_norm": _LAYER + "linear_attn.norm",
    "ssm_out": _LAYER + "linear_attn.out_proj",
}
QWEN35_MOE = QWEN35 | {
    **_EXPERTS,
    "ffn_gate_inp_shexp": _LAYER + "mlp.shared_expert_gate",
    "ffn_gate_shexp": _LAYER + "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": _LAYER + "mlp.shared_expert.up_proj",
    "ffn_down_shexp": _LAYER + "mlp.shared_expert.down_proj",
}
GEMMA4 = GEMMA3 | {
    "layer_output_scale.weight": _LAYER + "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": _LAYER + "per_layer_input_gate",
    "proj": _LAYER + "per_layer_projection",
    "post_norm": _LAYER + "post_per_layer_input_norm",
    "ffn_gate_inp": _LAYER + "router.proj",
    "ffn_gate_inp.scale": _LAYER + "router.scale",
    "ffn_down_exps.scale": _LAYER + "router.per_expert_scale",
    "ffn_gate_exps": _LAYER + "experts.{expert}.gate_proj",
    "ffn_up_exps": _LAYER + "experts.{expert}.up_proj",
    "ffn_down_exps": _LAYER + "experts.{expert}.down_proj",
    "pre_ffw_norm_2": _LAYER + "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": _LAYER + "post_feedforward_layernorm_1",
    "post_ffw_norm_2": _LAYER + "post_feedforward_layernorm_2",
}
GPT_OSS = LLAMA | {
    **_EXPERTS,
    "post_attention_norm": LLAMA["ffn_norm"],
    "ffn_gate_inp": _LAYER + "mlp.router",
    "attn_sinks.weight": _LAYER + "self_attn.sinks",
}
LFM2 = LLAMA | {
    "output_norm": "model.embedding_norm",
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": _LAYER + "operator_norm",
    "attn_q_norm": _LAYER + "self_attn.q_layernorm",
    "attn_k_norm": _LAYER + "self_attn.k_layernorm",
    "attn_output": _LAYER + "self_attn.out_proj",
    "shortconv.in_proj": _LAYER + "conv.in_proj",
    "shortconv.conv": _LAYER + "conv.conv",
    "shortconv.out_proj": _LAYER + "conv.out_proj",
    "ffn_norm": _LAYER + "ffn_norm",
    "ffn_gate": _LAYER + "feed_forward.w1",
    "ffn_down": _LAYER + "feed_forward.w2",
    "ffn_up": _LAYER + "feed_forward.w3",
}
GLM4 = LLAMA | {
    "post_attention_norm": _LAYER + "post_self_attn_layernorm",
    "ffn_up": PHI3["ffn_up"],
    "post_ffw_norm": _LAYER + "post_mlp_layernorm",
}
DEEPSEEK2 = LLAMA | {
    **_EXPERTS,
    "attn_q_a": _LAYER + "self_attn.q_a_proj",
    "attn_q_a_norm": _LAYER + "self_attn.q_a_layernorm",
    "attn_q_b": _LAYER + "self_attn.q_b_proj",
    "attn_kv_a_mqa": _LAYER + "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": _LAYER + "self_attn.kv_a_layernorm",
    "attn_kv_b": _LAYER + "self_attn.kv_b_proj",
    "attn_k_b": _LAYER + "self_attn.kv_b_proj",  # With attn_v_b, in place of attn_kv_b.
    "exp_probs_b.bias": _LAYER + "mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": _LAYER + "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": _LAYER + "mlp.shared_experts.up_proj",
    "ffn_down_shexp": _LAYER + "mlp.shared_experts.down_proj",
}
