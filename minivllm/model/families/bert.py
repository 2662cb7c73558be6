"""BERT and RoBERTa: encoders, whose layers are GPT-2's with each norm after its sum."""

from dataclasses import replace

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.families.gpt2 import gpt2
from minivllm.model.settings import Config, read_int, refuse_unless
from minivllm.model.spec import ModelSpec, PoolingSpec

_GPT2_TO_BERT_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def bert(config: Config) -> ModelSpec:
    refuse_unless(config, "position_embedding_type", "absolute")
    for key in ("is_decoder", "add_cross_attention"):
        refuse_unless(config, key, False)
    settings = {
        **{key: read_int(config, bert_key) for key, bert_key in _GPT2_TO_BERT_KEYS.items()},
        "vocab_size": config.get("vocab_size"),
        "activation_function": config.get("hidden_act", "gelu"),
        "layer_norm_epsilon": config.get("layer_norm_eps", 1e-12),
    }
    return replace(
        gpt2(settings),
        names=names.BERT,
        post_norm=True,
        causal=False,
        token_types=read_int(config, "type_vocab_size", 2),
        pooling=_pooling(config),
    )


def roberta(config: Config) -> ModelSpec:
    """BERT under other names. Its positions start after the id of the padding token."""
    spec = bert(config)
    offset = config.get("pad_token_id", 1) + 1
    positions = spec.max_positions - offset
    return replace(spec, names=names.ROBERTA, position_offset=offset, max_positions=positions)


def _pooling(config: Config) -> PoolingSpec:
    """As in sentence-transformers, for a model that has none of its files."""
    [architecture, *_] = config.get("architectures") or ["Model"]
    if architecture.endswith(("Model", "MaskedLM", "PreTraining")):
        return PoolingSpec("mean")
    if not architecture.endswith("SequenceClassification"):
        raise InputError(f"{architecture} is not supported. Choose an embedding or rerank model.")
    num_labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if num_labels != 1:
        raise InputError(f"The classifier has {num_labels} labels. Choose one that gives a score.")
    return PoolingSpec("cls", cross_encoder=True, sigmoid=True)
