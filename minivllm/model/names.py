"""What each family's checkpoints call their weights."""

from dataclasses import replace

from minivllm.model.spec import WeightNames

LLAMA = WeightNames(
    root="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)

PHI3 = replace(LLAMA, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))

GEMMA3 = replace(
    LLAMA,
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)

GEMMA3_WITH_VISION = replace(
    GEMMA3, root="model.language_model.", other_roots=("language_model.model.", "language_model.")
)

IDEFICS3 = replace(LLAMA, root="model.text_model.")

MIXTRAL = replace(
    LLAMA,
    router="block_sparse_moe.gate",
    mlp_in=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    mlp_out="block_sparse_moe.experts.{}.w2",
)

QWEN3_MOE = replace(
    LLAMA,
    router="mlp.gate",
    mlp_in=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    mlp_out="mlp.experts.{}.down_proj",
)

GPT2 = WeightNames(
    root="transformer.",
    embedding="wte",
    position_embedding="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
)

OPT = WeightNames(
    root="model.decoder.",
    other_roots=("decoder.",),
    embedding="embed_tokens",
    position_embedding="embed_positions",
    final_norm="final_layer_norm",
    layer="layers.{}.",
    attention_norm="self_attn_layer_norm",
    qkv=LLAMA.qkv,
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp_in=("fc1",),
    mlp_out="fc2",
)
