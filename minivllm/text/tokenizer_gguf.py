"""Builds the tokenizer that a GGUF file describes, to give the ids that llama.cpp gives."""

import logging
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from minivllm.errors import InputError
from minivllm.loader.gguf.file import GgufFile
from minivllm.loader.gguf.vocabulary import TOKENS, end_ids, special_id

logger = logging.getLogger(__name__)

# A file only names its pre-tokenizer. The patterns are those of llama.cpp's llama-vocab.cpp.
_SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = rf"{_CASED}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED}{_SUFFIX}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
_ADDS_BOS = "llama3 llama-v3 llama-bpe falcon3 lfm2 tekken pixtral".split()  # noqa: SIM905
_IGNORES_MERGES = [*_ADDS_BOS, "glm4"]  # A word that is in the vocabulary is one token.
_PATTERNS_BY_NAMES = {  # Each pattern splits the pieces that the one before it left.
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
    "gpt-2 phi-2 mpt olmo granite-docling": [_GPT2],
    "smollm starcoder refact command-r exaone minerva-7b": [r"\p{N}", _GPT2],
    "llama3 llama-v3 llama-bpe falcon3 lfm2 dbrx smaug-bpe glm4 chatglm-bpe": [_LLAMA3],
    "qwen2 deepseek-r1-qwen stablelm2 megrez": [_QWEN2],
    "qwen35": [_QWEN35],
    "tekken pixtral": [_TEKKEN],
    "gpt-4o llama4": [_GPT4O],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]"],
    "deepseek-coder": [
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}",
    ],
    "deepseek-v3": [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3],
}
PATTERNS = {name: value for names, value in _PATTERNS_BY_NAMES.items() for name in names.split()}
_SPACE = "▁"


def load_gguf_tokenizer(path: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    file = GgufFile(path)
    tokens = file.get(TOKENS)
    # transformers copies the tokenizer that it is given, so that one is filled afterwards.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Backend(models.BPE()))
    backend = tokenizer.backend_tokenizer
    vocab = {token: id for id, token in enumerate(tokens)}
    match kind := file.get("tokenizer.ggml.model"):
        case "gpt2":
            adds_bos = _fill_byte_level(backend, file, vocab) in _ADDS_BOS
        case "llama" | "gemma4":
            _fill_sentencepiece(backend, file, vocab, kind)
            adds_bos = True
        case _:
            raise InputError(
                f"{path} has a tokenizer of the kind {kind!r}, which is not supported: only "
                "gpt2, llama and gemma4. Use the model's safetensors."
            )
    backend.add_tokens(_whole_tokens(file, tokens))

    ids = {name: special_id(file, name) for name in ("bos", "eos", "unknown", "padding")}
    named = {name: tokens[id] for name, id in ids.items() if id is not None and id < len(tokens)}
    for name, token in named.items():  # Chat templates use these.
        setattr(tokenizer, f"{name[:3]}_token", token)
    adds_bos = "bos" in named and file.get("tokenizer.ggml.add_bos_token", adds_bos)
    adds_eos = "eos" in named and file.get("tokenizer.ggml.add_eos_token", False)
    backend.post_processor = processors.TemplateProcessing(
        single=["bos"] * adds_bos + ["$A"] + ["eos"] * adds_eos,
        special_tokens=[
            {"id": name, "ids": [ids[name]], "tokens": [token]} for name, token in named.items()
        ],
    )
    tokenizer.chat_template = _chat_template(file)
    return tokenizer


def _fill_byte_level(backend: Backend, file: GgufFile, vocab: dict[str, int]) -> str:
    """Returns the pre-tokenizer's name."""
    name = file.get("tokenizer.ggml.pre", None)
    if not name:
        logger.warning("%s names no pre-tokenizer, which may harm its output.", file.path.name)
        name = "default"
    if name not in PATTERNS:
        raise InputError(
            f"{file.path} has the pre-tokenizer {name!r}, which is not supported. "
            "Use the model's safetensors."
        )
    backend.model = models.BPE(vocab, _merges(file, vocab), ignore_merges=name in _IGNORES_MERGES)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return str(name)


def _fill_sentencepiece(backend: Backend, file: GgufFile, vocab: dict[str, int], kind: str) -> None:
    merges = _merges_by_score(file, vocab) if kind == "llama" else _merges(file, vocab)
    backend.model = models.BPE(vocab, merges, byte_fallback=True)
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "llama" and file.get("tokenizer.ggml.add_space_prefix", True):
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", 1))
    backend.normalizer = normalizers.Sequence(before)
    backend.decoder = decoders.Sequence(after)


def _merges(file: GgufFile, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in file.get("tokenizer.ggml.merges", []):
        space = merge.find(" ", 1)
        left, right = merge[:space], merge[space + 1 :]
        if left in vocab and right in vocab and left + right in vocab:
            merges.append((left, right))
    return merges


def _merges_by_score(file: GgufFile, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    scores = file.get("tokenizer.ggml.scores", None) or [0] * (max(vocab.values()) + 1)
    # Runs of spaces tie, and the leftmost pair wins. It has the longest left part.
    ranked = sorted(
        (-scores[id], id if token.strip(_SPACE) else len(scores), -cut, token[:cut], token[cut:])
        for token, id in vocab.items()
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    )
    return [(left, right) for *_, left, right in ranked]


def _whole_tokens(file: GgufFile, tokens: list[str]) -> list[AddedToken]:
    """The tokens that are found in a text before it is split."""
    types = file.get("tokenizer.ggml.token_type", [])
    whole = {
        id: type != TokenType.USER_DEFINED
        for id, type in enumerate(types)
        if type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    }
    if "</s>" in tokens and "<|tool_response>" not in tokens:  # Qwen's is typed as plain text.
        whole.setdefault(tokens.index("</s>"), False)
    whole |= dict.fromkeys(end_ids(file), True)
    # The file does not say that Phi-3's tokens swallow spaces, so llama.cpp goes by its name.
    strips = any(word in file.get("general.name", "").lower() for word in ("phi-3", "phi3"))
    return [
        AddedToken(
            tokens[id],
            special=is_special,
            normalized=False,
            rstrip=strips and tokens[id] not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for id, is_special in sorted(whole.items())
    ]


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    """Some models have more than one, such as `tool_use`."""
    key = "tokenizer.chat_template"
    default = file.get(key, None)
    names = file.get("tokenizer.chat_templates", [])
    others = {name: file.get(f"{key}.{name}") for name in names}
    return others | ({"default": default} if default else {}) if others else default
