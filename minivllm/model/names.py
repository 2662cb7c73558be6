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

GEMMA4 = replace(
    GEMMA3,
    output_scale="layer_scalar",
    per_layer_embedding="embed_tokens_per_layer",
    per_layer_projection="per_layer_model_projection",
    per_layer_norm="per_layer_projection_norm",
    per_layer_in="per_layer_input_gate",
    per_layer_out="per_layer_projection",
    per_layer_out_norm="post_per_layer_input_norm",
)

GEMMA4_MOE = replace(
    GEMMA4,
    router="router.proj",
    router_norm="router.scale",
    expert_scales="router.per_expert_scale",
    experts_norm="pre_feedforward_layernorm_2",
    mlp_in=("experts.{}.gate_proj", "experts.{}.up_proj"),
    mlp_out="experts.{}.down_proj",
    experts_out_norm="post_feedforward_layernorm_2",
    shared_in=LLAMA.mlp_in,
    shared_out=LLAMA.mlp_out,
    shared_out_norm="post_feedforward_layernorm_1",
)

OLMO3 = replace(GEMMA3, attention_norm="", mlp_norm="")

GLM4 = replace(
    LLAMA,
    attention_out_norm="post_self_attn_layernorm",
    mlp_in=PHI3.mlp_in,
    mlp_out_norm="post_mlp_layernorm",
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

GPT_OSS = replace(QWEN3_MOE, router="mlp.router", sinks="self_attn.sinks", interleaved_experts=True)

DEEPSEEK_V3 = replace(
    QWEN3_MOE,
    query_down="self_attn.q_a_proj",
    query_norm="self_attn.q_a_layernorm",
    query_up="self_attn.q_b_proj",
    kv_down="self_attn.kv_a_proj_with_mqa",
    key_norm="self_attn.kv_a_layernorm",
    kv_up="self_attn.kv_b_proj",
    choice_bias="mlp.gate.e_score_correction_bias",
    dense_in=LLAMA.mlp_in,
    dense_out=LLAMA.mlp_out,
    shared_in=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
    shared_out="mlp.shared_experts.down_proj",
)

QWEN3_5 = replace(
    LLAMA,
    other_roots=("model.language_model.",),
    recurrent_in=("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    conv="linear_attn.conv1d",
    delta_gates=("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    decay_log_rates="linear_attn.A_log",
    decay_biases="linear_attn.dt_bias",
    delta_norm="linear_attn.norm",
    recurrent_out="linear_attn.out_proj",
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    router=QWEN3_MOE.router,
    mlp_in=QWEN3_MOE.mlp_in,
    mlp_out=QWEN3_MOE.mlp_out,
    shared_in=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    shared_out="mlp.shared_expert.down_proj",
    shared_gate="mlp.shared_expert_gate",
)

LFM2 = replace(
    LLAMA,
    final_norm="embedding_norm",
    attention_norm="operator_norm",
    query_norm="self_attn.q_layernorm",
    key_norm="self_attn.k_layernorm",
    attention_out="self_attn.out_proj",
    recurrent_in=("conv.in_proj",),
    conv="conv.conv",
    recurrent_out="conv.out_proj",
    mlp_norm="ffn_norm",
    mlp_in=("feed_forward.w1", "feed_forward.w3"),
    mlp_out="feed_forward.w2",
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
    project_in="project_in",
    project_out="project_out",
)


def with_vision(text: WeightNames) -> WeightNames:
    """The language model's names in a checkpoint that also has vision or audio."""
    other_roots = "language_model.model.", "language_model."
    return replace(text, root="model.language_model.", other_roots=other_roots)


BERT = WeightNames(
    root="bert.",
    embedding="embeddings.word_embeddings",
    position_embedding="embeddings.position_embeddings",
    type_embedding="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    final_norm="",
    layer="encoder.layer.{}.",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_in=("intermediate.dense",),
    mlp_out="output.dense",
    mlp_norm="output.LayerNorm",
    pooler="pooler.dense",
    head="classifier",
)

ROBERTA = replace(BERT, root="roberta.", pooler="classifier.dense", head="classifier.out_proj")
