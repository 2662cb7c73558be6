"""A file's tokenizer, against the ids that llama.cpp gave."""

import json

import pytest

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.gguf.file import GgufFile
from minivllm.text.tokenizer import Tokenizer
from minivllm.text.tokenizer_gguf import PATTERNS
from support.gguf_models import FIXTURES

TEXTS, *CASES = map(json.loads, (FIXTURES / "token_ids.jsonl").read_text().splitlines())
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def tokenizer_of(monkeypatch):
    """Changes keys as they are read, which is quicker than writing a file."""
    get = GgufFile.get

    def open(name, changes):
        def changed(file, key, *default):
            return changes[key] if key in changes else get(file, key, *default)

        monkeypatch.setattr(GgufFile, "get", changed)
        return Tokenizer(FIXTURES / f"{name}.gguf")

    return open


def test_ids_equal_llama_cpps_and_decode_to_the_text(tokenizer_of):
    assert {changes.get("tokenizer.ggml.pre") for _, changes, _ in CASES} == {*PATTERNS, None}
    for name, changes, expected in CASES:
        tokenizer = tokenizer_of(name, changes)
        assert [tokenizer.encode(text) for text in TEXTS] == expected, (name, changes)
        for text in TEXTS[:2]:
            assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


def test_the_chat_template_and_the_tokens_that_end_a_turn_come_from_the_file():
    checkpoint = Checkpoint(str(FIXTURES / "llama.gguf"))
    tokenizer = Tokenizer(checkpoint.path)
    text, ids = tokenizer.encode_chat(HELLO, add_generation_prompt=True)
    assert (text, ids.count(1)) == ("<s>[user]Hi[assistant]", 1)
    ends = {tokenizer.decode([id]) for id in checkpoint.eos_ids()}
    assert ends == {"</s>", "<|im_end|>", "<|endoftext|>"}
    ids = tokenizer.encode("<|im_end|><tool>")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<tool>"


def test_a_template_for_tools_is_used_with_tools(tokenizer_of):
    changes = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "T"}
    tokenizer = tokenizer_of("llama", changes)
    assert tokenizer.encode_chat(HELLO, tools=[{"name": "f"}])[0] == "T"
    assert tokenizer.encode_chat(HELLO)[0] == "<s>[user]Hi"


@pytest.mark.parametrize("key", ["tokenizer.ggml.pre", "tokenizer.ggml.model"])
def test_an_unknown_tokenizer_is_refused_by_name(tokenizer_of, key):
    with pytest.raises(InputError, match="'next-year', which is not supported"):
        tokenizer_of("gpt2", {key: "next-year"})
