"""Each format of a tokenizer's files, against the library that defines it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers

from minivllm.errors import InputError
from minivllm.text.tokenizer import Tokenizer
from support.models import edited_copy, load

TEXT = "It's  2024,\n  café 日本 🎉"


@pytest.mark.parametrize(
    "declared",
    [
        {"tokenizer_class": "LlamaTokenizerFast"},  # As in DeepSeek-R1-Distill-Llama.
        {"tokenizer_class": "LlamaTokenizer", "auto_map": {"AutoTokenizer": ["own.Class", None]}},
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"tokenizer_class": "GemmaTokenizer"},
    ],
    ids=lambda declared: declared["tokenizer_class"],
)
def test_a_class_that_would_garble_the_vocabulary_is_passed_over(tiny, tmp_path, declared):
    edited_copy(tiny(), tmp_path, "tokenizer_config.json", **declared)
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(TEXT) == expected
    assert tokenizer.decode(expected, skip_special_tokens=True) == TEXT


@pytest.mark.parametrize(
    ("file", "module", "packages"),
    [
        ("tokenizer.model", "sentencepiece", "sentencepiece protobuf"),
        ("tekken.json", "mistral_common", "mistral-common"),
    ],
)
def test_a_missing_package_is_named(tiny, tmp_path, monkeypatch, file, module, packages):
    monkeypatch.setitem(sys.modules, module, None)
    (edited_copy(tiny(), tmp_path) / "tokenizer.json").unlink()
    (tmp_path / file).write_bytes(b"\n\x0e\n\x05<unk>")
    with pytest.raises(InputError, match=f"has {file} and no .* `pip install {packages}`"):
        load(tmp_path)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model", "tekken.json"])
def test_a_clone_without_git_lfs_is_named(tiny, tmp_path, file):
    (edited_copy(tiny(), tmp_path) / "tokenizer.json").unlink()
    (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1\nsize 499723\n")
    with pytest.raises(InputError, match=f"{file} is only a Git LFS pointer"):
        Tokenizer(tmp_path)


_COMPARE = """
import sys
from pathlib import Path
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from sentencepiece import SentencePieceProcessor
from minivllm.text.tokenizer import Tokenizer

root, text = Path(sys.argv[1]), sys.argv[2]

def check(name, expected):
    tokenizer = Tokenizer(root / name)
    assert tokenizer.decode(expected, skip_special_tokens=True) == text, name
    assert b"".join(map(tokenizer.token_bytes, expected[1:])).strip() == text.encode(), name
    assert tokenizer.eos_ids == {2} and {1, 2} <= tokenizer.special_ids, name
    assert tokenizer.encode(text) == expected, name
    return tokenizer

original = SentencePieceProcessor(str(root / "llama" / "tokenizer.model"))
check("llama", original.encode(text, add_bos=True))

original = MistralTokenizer.from_file(root / "tekken" / "tekken.json")
tokenizer = check("tekken", original.instruct_tokenizer.tokenizer.encode(text, True, False))
messages = [{"role": "user", "content": text}]
expected = original.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
assert tokenizer.encode_chat(messages, add_generation_prompt=True)[1] == expected

both = Tokenizer(root / "both")
assert both.decode(both.encode(text), skip_special_tokens=True) == text
"""


@pytest.mark.network
def test_mistrals_own_files(tiny, tmp_path):
    # Installed for good, mistral-common would hold NumPy back and change what transformers does.
    packages = ["mistral-common", "pycountry", "pydantic-extra-types", "sentencepiece", "tiktoken"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path / "site", *packages], check=True)
    data = tmp_path / "site" / "mistral_common" / "data"

    llama = edited_copy(tiny(), tmp_path / "llama")
    (llama / "tokenizer.json").unlink()
    shutil.copy(data / "tokenizer.model.v1", llama / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))

    tekken = json.loads((data / "tekken_240911.json").read_text())
    tekken["vocab"] = tekken["vocab"][:2000]
    tekken["config"] |= {"num_vocab_tokens": 2000, "default_vocab_size": 3000}
    (tmp_path / "tekken").mkdir()
    shutil.copy(tiny("mistral") / "config.json", tmp_path / "tekken")
    for folder in (tmp_path / "tekken", edited_copy(tiny("mistral"), tmp_path / "both")):
        (folder / "tekken.json").write_text(json.dumps(tekken))

    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, sys.path)])
    command = [sys.executable, "-c", _COMPARE, tmp_path, TEXT]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
