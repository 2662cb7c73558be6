"""The tokens that end generation. A file names only some, and llama.cpp knows the rest by text."""

from minivllm.loader.gguf.file import GgufFile

TOKENS = "tokenizer.ggml.tokens"
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<EOT>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
}


def end_ids(file: GgufFile) -> set[int]:
    tokens = file.get(TOKENS, [])
    found = {token: id for id, token in enumerate(tokens) if token in _END_TOKENS}
    if "<|return|>" in found:  # gpt-oss goes on to its next message after <|end|>.
        found.pop("<|end|>", None)
    named = {special_id(file, name) for name in ("eos", "eot", "eom")}
    return {id for id in (*found.values(), *named) if id is not None and id < len(tokens)}


def special_id(file: GgufFile, name: str) -> int | None:
    is_sentencepiece = file.get("tokenizer.ggml.model", None) == "llama"
    default = {"unknown": 0, "bos": 1, "eos": 2}.get(name) if is_sentencepiece else None
    id = file.get(f"tokenizer.ggml.{name}_token_id", default)
    return id if isinstance(id, int) and id >= 0 else None
