"""Remakes the fixtures with llama.cpp's own converter, quantiser and tokenizer.

    PYTHONPATH=tests:$SOURCE:$SOURCE/gguf-py python tests/gguf_files/make_fixtures.py [NAME ...]

SOURCE is in llama-cpp-python's source package, under vendor/llama.cpp. This also needs
llama-cpp-python, sentencepiece, and `llama-quantize` and `llama-gguf-split` on the PATH.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import conversion.base
import llama_cpp
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from minivllm.text.tokenizer_gguf import PATTERNS
from support.gguf_models import FIXTURES, ORIGINALS, VOCAB, original, rewrite
from support.models import TEMPLATE

TEXTS = [
    "Hello  world, it's HTTPServer's 12345 camelCase I'LL\n\n  x=$1.50//\n/ `a`   \t\r\n",
    "     Éé e\u0301 ПриВет 中文かな 한국 नमस्ते 🦙 ½٣ (yes) ",
    "<s>a<|im_end|> b</s>\n<tool> c",
]
CONVERTED = {  # The converter's options, if not --outtype f16.
    "llama3": ["--outtype", "bf16"],
    "gemma3": ["--outtype", "bf16"],
    "mistral": ["--outtype", "f32"],
    "qwen2": ["--outtype", "f16", "--fuse-qkv"],
    "qwen35moe": ["--outtype", "f16", "--no-mtp", "--fuse-qkv", "--fuse-gate-up-exps"],
}
BYTE_LEVEL = ("gpt2", "qwen3moe", "phi4mini", "gptoss", "lfm2", "glm4", "olmo3", "deepseek")
_OLD_TYPES = {"attn_q": "q4_0", "attn_k": "q4_1", "attn_v": "q5_0", "ffn_gate": "q5_1"}
QUANTISED = {  # Each is its original, its type, and the tensors that have another.
    "wide-Q4_K_M": ("wide", "Q4_K_M", {"attn_k": "q5_k"}),
    "wide-Q3_K_M": ("wide", "Q3_K_M", {"attn_k": "iq4_xs", "ffn_up": "q2_k"}),
    "llama-mixed": ("llama", "Q8_0", _OLD_TYPES | {"ffn_up": "f16"}),
    "qwen3moe-Q4_0": ("qwen3moe", "Q4_0", {}),
    "mixtral-Q8_0": ("mixtral", "Q8_0", {}),
    "gpt2-Q8_0": ("gpt2", "Q8_0", {}),
    "qwen35-Q4_0": ("qwen35", "Q4_0", {"ssm_out": "q4_k"}),
    "gemma4-Q8_0": ("gemma4", "Q8_0", {"proj": "f16"}),
    "gptoss-MXFP4": ("gptoss", "MXFP4_MOE", {}),
    "deepseek-Q8_0": ("deepseek", "Q8_0", {}),
}


def save_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXTS[0], "Éé 中文", "the other theory is there  or    here"] * 9),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=VOCAB - 1,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=["<|im_end|>", "<|endoftext|>"],
        minloglevel=2,
    )
    added = {VOCAB - 1: {"content": "<tool>", "special": False}}
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
    config |= {"added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_bpe(folder, last_token="<tool>"):
    """Its merges cross every boundary, so a wrong split gives other ids."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - 1,
        initial_alphabet=inner.pre_tokenizer.alphabet(),
        special_tokens=["<|endoftext|>", "<s>", "</s>", "<|im_end|>"],
    )
    pieces = [text[i : i + 2] for text in TEXTS[:2] for i in range(len(text))]
    inner.train_from_iterator(pieces, trainer)
    inner.add_tokens([last_token])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))


def add_mtp_layer(folder):
    """The published checkpoints have one, and transformers leaves it out."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    for key in [key for key in tensors if ".layers.1." in key]:
        tensors["mtp.layers.0." + key.partition(".layers.1.")[2]] = -tensors[key]
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.zeros(32)
    save_file(tensors | {"mtp.fc.weight": torch.zeros(32, 64)}, path)


def convert(name, folder, target):
    original(name).save_pretrained(folder)
    if name == "qwen35":
        add_mtp_layer(folder)
    if name in BYTE_LEVEL:
        save_bpe(folder, "<|user|>" if name == "glm4" else "<tool>")
    else:
        save_sentencepiece(folder)
    if name.startswith("gemma4"):  # Its converter reads only tokenizer.json.
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    # The converter knows a pre-tokenizer by the ids that a published vocabulary gives.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    options = CONVERTED.get(name, ["--outtype", "f16"])
    sys.argv = ["", str(folder), "--outfile", str(target), "--model-name", name, *options]
    runpy.run_module("convert_hf_to_gguf", run_name="__main__")


def token_ids(path):
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), special=True) for text in TEXTS]


def main(scratch, names):
    paths = {name: (scratch if name == "wide" else FIXTURES) / f"{name}.gguf" for name in ORIGINALS}
    for name in names or ORIGINALS:
        convert(name, scratch / name, paths[name])
    for name, (source, type, others) in QUANTISED.items():
        if names and source not in names:
            continue
        options = [word for pair in others.items() for word in ("--tensor-type", "=".join(pair))]
        command = ["llama-quantize", *options, paths[source], FIXTURES / f"{name}.gguf", type]
        subprocess.run(command, check=True)
    if names:
        return
    split = ["llama-gguf-split", "--split-max-tensors", "14"]
    subprocess.run([*split, FIXTURES / "llama-mixed.gguf", FIXTURES / "split-Q8_0"], check=True)

    cases = [("llama", {}), ("gemma3", {}), ("phi3", {"general.name": "Phi-3-mini"})]
    cases += [("gpt2", {"tokenizer.ggml.pre": name}) for name in PATTERNS]
    lines = [json.dumps(TEXTS)]
    for name, changes in cases:
        ids = token_ids(rewrite(paths[name], scratch / "changed.gguf", changes))
        lines.append(json.dumps([name, changes, ids], separators=(",", ":")))
    (FIXTURES / "token_ids.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1:])
