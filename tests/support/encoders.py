"""Tiny random encoders, with the files of sentence-transformers in its old layout."""

import json
import string

import transformers

from support.models import save_random

PIECES = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
WORDPIECES = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *PIECES]
MAX_LEN = 40
TEXTS = ["a", "The quick brown fox", "jumps over the lazy dog again", ""]
LONG = "far too many letters for so small a model " * 40


def save_encoder(folder, family="bert", scores=False, positions=MAX_LEN):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(WORDPIECES),
        hidden_size=48,
        intermediate_size=70,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=positions + 8,
        type_vocab_size=2 if family == "bert" else 1,
        pad_token_id=1,
        num_labels=1,
    )
    auto = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    save_random(auto, config, folder)
    vocab = {piece: index for index, piece in enumerate(WORDPIECES)}
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    tokenizer = transformers.BertTokenizer(
        vocab, model_max_length=positions, model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    return folder


def add_modules(folder, mode="mean_tokens", after=("Normalize",), max_len=MAX_LEN):
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(["Transformer", "Pooling", *after])
    ]
    files = {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": max_len},
        "1_Pooling/config.json": {"word_embedding_dimension": 48, f"pooling_mode_{mode}": True},
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
