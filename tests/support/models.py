"""Tiny random models, and what transformers makes of them."""

import json
import shutil
import string
from copy import deepcopy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from minivllm import LLM, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB, BOS, EOS = 259, 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
EVERYTHING = SamplingParams(
    temperature=0, max_tokens=4, ignore_eos=True, logprobs=VOCAB, prompt_logprobs=VOCAB
)
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_SHAPE = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
}
_EVEN = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_GEMMA = _SHAPE | {
    "head_dim": 16,
    "query_pre_attn_scalar": 40,
    "sliding_window": 13,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
    },
}
_GEMMA4 = _SHAPE | {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", *["sliding", "full"] * 2)],
    "sliding_window": 13,
    "head_dim": 12,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCAB,
}
_QWEN3_5 = _SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 36,
}
_DEEPSEEK = _SHAPE | {
    "num_hidden_layers": 3,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "first_k_dense_replace": 1,
    "q_lora_rank": 28,
    "kv_lora_rank": 34,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 8,
    "v_head_dim": 11,
    "moe_intermediate_size": 20,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
}
_STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
TINY = {
    "llama": ("llama", _SHAPE),
    "llama-tied-biased": (
        "llama",
        _SHAPE | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-head-80": ("llama", _SHAPE | {"head_dim": 80}),
    "llama-linear": (
        "llama",
        _SHAPE | {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "llama-llama3": (
        "llama",
        _SHAPE
        | {
            "head_dim": 32,
            "rope_parameters": _STRETCHED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "llama-yarn": (
        "llama",
        _SHAPE | {"head_dim": 32, "rope_parameters": _STRETCHED | {"rope_type": "yarn"}},
    ),
    "llama-yarn-tuned": (
        "llama",
        _SHAPE
        | {
            "head_dim": 32,
            "rope_parameters": _STRETCHED
            | {"rope_type": "yarn", "beta_fast": 4.0, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 0.5},
        },
    ),
    "qwen2": ("qwen2", _SHAPE),
    "qwen3": ("qwen3", _SHAPE | {"head_dim": 24}),
    "gpt2": ("gpt2", {"n_embd": 48, "n_head": 4, "n_layer": 2, "n_positions": 512}),
    "mistral": ("mistral", _SHAPE | {"sliding_window": 11}),
    "opt": (
        "opt",
        {
            "hidden_size": 48,
            "ffn_dim": 100,
            "num_attention_heads": 4,
            "num_hidden_layers": 2,
            "max_position_embeddings": 512,
        },
    ),
    "phi3": ("phi3", _SHAPE | {"sliding_window": 20, "pad_token_id": 258}),
    "gemma3": ("gemma3_text", _GEMMA),
    "mixtral": ("mixtral", _SHAPE | {"num_local_experts": 4, "sliding_window": 30}),
    "qwen3_moe": (
        "qwen3_moe",
        _SHAPE | {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    ),
    "qwen2-window": (
        "qwen2",
        _SHAPE | {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 7},
    ),
    "phi3-longrope": (
        "phi3",
        _SHAPE
        | {"pad_token_id": 258, "original_max_position_embeddings": 64}
        | {
            "rope_parameters": {
                "rope_type": "longrope",
                "short_factor": [1.0, 1.5, 2.0, 3.0],
                "long_factor": [2.0, 5.0, 9.0, 30.0],
            }
        },
    ),
    "gemma3-uneven": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 3, "layer_types": ["full_attention", *["sliding_attention"] * 2]},
    ),
    "moe-one-kv-head": (
        "mixtral",
        _SHAPE | _EVEN | {"num_key_value_heads": 1, "num_local_experts": 5},
    ),
    "smollm3": ("smollm3", _SHAPE | {"no_rope_layer_interval": 2, "pad_token_id": 258}),
    "phi4-mini": ("phi3", _SHAPE | {"partial_rotary_factor": 0.75, "pad_token_id": 258}),
    "granite": (
        "granite",
        _SHAPE
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
        | {"residual_multiplier": 0.4, "logits_scaling": 2.0},
    ),
    "ministral3": (
        "ministral3",
        _SHAPE
        | {
            "head_dim": 12,
            "rope_parameters": _STRETCHED
            | {"rope_type": "yarn", "original_max_position_embeddings": 16}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "olmo3": (
        "olmo3",
        _SHAPE
        | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                "full_attention": _STRETCHED | {"rope_type": "yarn"},
            }
        },
    ),
    "glm4": ("glm4", _SHAPE | {"head_dim": 20, "pad_token_id": 258}),
    "opt-350m": (
        "opt",
        {"hidden_size": 48, "ffn_dim": 100, "num_attention_heads": 4, "num_hidden_layers": 2}
        | {"max_position_embeddings": 512, "word_embed_proj_dim": 20}
        | {"do_layer_norm_before": False},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "global_head_dim": 16, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "gpt_oss": (
        "gpt_oss",
        _SHAPE
        | {"num_attention_heads": 6, "num_key_value_heads": 2}
        | {"head_dim": 12, "sliding_window": 9, "num_local_experts": 5, "num_experts_per_tok": 2},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN3_5
        | {"num_attention_heads": 6, "num_key_value_heads": 2}
        | {"num_experts": 5, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
    ),
    "lfm2": (
        "lfm2",
        _SHAPE
        | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        | {"num_attention_heads": 6, "num_key_value_heads": 1}
        | {"block_multiple_of": 10, "conv_bias": True},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK
        | {
            "rope_parameters": _STRETCHED
            | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
    "deepseek-no-query-rank": (
        "deepseek_v3",
        _DEEPSEEK
        | {"num_attention_heads": 6, "num_key_value_heads": 6}
        | {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}
        | {"norm_topk_prob": False},
    ),
    # Widths that the layouts of quantised checkpoints can hold.
    "llama-64": ("llama", _SHAPE | _EVEN | {"attention_bias": True, "mlp_bias": True}),
    "gpt2-64": ("gpt2", {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 512}),
}


def save_tiny(name, folder):
    family, shape = TINY[name]
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB, bos_token_id=BOS, eos_token_id=EOS, **deepcopy(shape)
    )
    save_random(transformers.AutoModelForCausalLM, config, folder)
    byte_tokenizer().save_pretrained(folder)


def save_random(auto_class, config, folder):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    # transformers starts norms at one and biases at zero, which would hide their being ignored.
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            gain = parameter.ndim == 1 and key.endswith(("weight", "scale"))
            parameter.normal_(1 if gain else 0, 0.15)
            if key.endswith("A_log"):  # States must last for more than a few tokens.
                parameter -= 2
        for key, buffer in model.named_buffers():
            if key.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer += 0.15 * torch.randn_like(buffer)
    model.save_pretrained(folder)


def byte_tokenizer():
    """A token for each byte. It adds a BOS, and so does its chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", "<pad>"])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def sentencepiece_tokenizer(decoder):
    """Words carry a leading space, as in Llama 2. It has one more token than the tiny models."""
    pieces = [f"<0x{byte:02X}>" for byte in range(160, 256)] + [*map(chr, range(33, 127)), "▁"]
    words = [f"▁{letter}" for letter in string.ascii_letters]
    vocab = [*pieces, *words, *(f"▁▁{i}" for i in range(BOS - len(pieces) - len(words)))]
    merges = [tuple(word) for word in words]
    model = models.BPE({piece: i for i, piece in enumerate(vocab)}, merges, byte_fallback=True)
    inner = Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = {
        "llama": decoders.Sequence([*steps, decoders.Strip(" ", 1)]),
        "metaspace": decoders.Metaspace(prepend_scheme="first", split=False),
    }[decoder]
    inner.add_special_tokens(["<s>", "</s>", "<pad>", "<image>"])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def edited_copy(source, folder, file="config.json", **changes):
    """A copy of a model with some keys of a JSON file changed; `...` removes one."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    content = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({k: v for k, v in content.items() if v is not ...}))
    return folder


def load(folder, backend="cpu", **options):
    if backend == "triton":
        pytest.importorskip("triton")
    device = TRITON_DEVICE if backend == "triton" else "cpu"
    return LLM(folder, backend=backend, device=device, **{"num_kv_blocks": 512} | options)


def random_prompt(length, seed=0):
    ids = torch.randint(BOS, (length,), generator=torch.Generator().manual_seed(seed))
    return {"prompt_token_ids": ids.tolist()}


def expected_logprobs(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def full_logprobs(output):
    """[position, vocabulary] from an output that asked for every token's log-probability."""
    entries = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    return torch.tensor([[entry[token].logprob for token in range(VOCAB)] for entry in entries])


def assert_logprobs_match(llm, folder, tolerance=1e-4):
    for output in llm.generate([random_prompt(45), random_prompt(3, seed=1)], EVERYTHING):
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        expected = expected_logprobs(folder, tokens)[:-1]
        torch.testing.assert_close(full_logprobs(output), expected, atol=tolerance, rtol=0)
