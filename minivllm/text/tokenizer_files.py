"""Loads the files of a tokenizer as one of transformers' that has a `backend_tokenizer`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.records.record import read_json
from minivllm.utils.files import refuse_lfs_pointer

logger = logging.getLogger(__name__)

# AutoTokenizer takes over a second to import. For these pairs of model type and declared class
# it picks the declared class, so we import that directly.
_TAKEN_AS_DECLARED = {
    ("llama", "GPT2Tokenizer"),
    ("llama", "PreTrainedTokenizerFast"),
    ("llama", "TokenizersBackend"),
    ("gpt2", "GPT2Tokenizer"),
    ("qwen2", "Qwen2Tokenizer"),
    ("qwen3", "Qwen2Tokenizer"),
}
_AS_STORED = "PreTrainedTokenizerFast"  # Other classes put their own steps in place of the file's.
_PROBE = "Hello to  the world,\n🦙 and all"


def load_tokenizer(folder: Path) -> Any:
    """`folder` may also be a GGUF file."""
    try:
        if folder.is_file():
            from minivllm.text.tokenizer_gguf import load_gguf_tokenizer

            return load_gguf_tokenizer(folder)
        tokenizer = _load_any_format(folder)
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"The tokenizer in {folder} does not load ({cause}).") from error
    if not tokenizer.chat_template:
        tokenizer.chat_template = _read_key(folder / "chat_template.json", "chat_template")
    return tokenizer


def _load_any_format(folder: Path) -> Any:
    for name in ("tokenizer.json", "tekken.json", "tokenizer.model"):
        if (folder / name).is_file():
            refuse_lfs_pointer(folder / name)
            break  # The others are not read.
    if (folder / "tokenizer.json").is_file():
        declared = _load(folder, _class_name(folder))
        if _keeps_text(declared):
            return declared
        # A config may declare a class that garbles its vocabulary, as DeepSeek's do.
        stored = _load(folder, _AS_STORED)
        return stored if _keeps_text(stored) else declared
    if (folder / "tekken.json").is_file():
        return _convert_tekken(folder / "tekken.json")
    if _is_sentencepiece(folder / "tokenizer.model"):
        return _convert_sentencepiece(folder / "tokenizer.model")
    return _load(folder, _class_name(folder))


def _load(folder: Path, class_name: str) -> Any:
    import transformers

    # With mistral-common installed, AutoTokenizer would return a wrapper of that.
    options = {"mistral_format": False} if class_name == "AutoTokenizer" else {}
    return getattr(transformers, class_name).from_pretrained(
        folder, local_files_only=True, trust_remote_code=False, **options
    )


def _class_name(folder: Path) -> str:
    model_type = _read_key(folder / "config.json", "model_type")
    declared = str(_read_key(folder / "tokenizer_config.json", "tokenizer_class"))
    return declared if (model_type, declared) in _TAKEN_AS_DECLARED else "AutoTokenizer"


def _read_key(path: Path, key: str) -> Any:
    return read_json(path).get(key) if path.is_file() else None


def _keeps_text(tokenizer: Any) -> bool:
    try:
        ids = tokenizer.encode(_PROBE, add_special_tokens=False)
        return tokenizer.backend_tokenizer.decode(ids).lstrip() == _PROBE
    except Exception:  # The class may expect an unknown token that the vocabulary lacks.
        return False


def _convert_tekken(path: Path) -> Any:
    _require(path, "mistral-common", "mistral_common")
    from transformers.integrations.mistral import convert_tekken_tokenizer

    template = _read_key(path.with_name("tokenizer_config.json"), "chat_template")
    tokenizer = convert_tekken_tokenizer(str(path), template)
    tokenizer.add_bos_token = True  # Mistral's models expect it, and the file does not say so.
    return tokenizer


def _is_sentencepiece(path: Path) -> bool:
    """Its protobuf starts with this byte. tiktoken's files have the same name, and are text."""
    return path.is_file() and path.read_bytes().startswith(b"\n")


def _convert_sentencepiece(path: Path) -> Any:
    """Which class converts it faithfully varies with the family and with transformers' version."""
    _require(path, "sentencepiece protobuf", "sentencepiece", "google", "google.protobuf")
    from sentencepiece import SentencePieceProcessor

    original = SentencePieceProcessor(str(path))
    text = original.decode([id for id in original.encode(_PROBE) if not original.is_unknown(id)])
    text = original.decode(original.encode(text))  # It may drop the spaces around unknown tokens.
    expected = original.encode(text)
    readable = []
    for class_name in (_class_name(path.parent), _AS_STORED, "LlamaTokenizer"):
        tokenizer = _load(path.parent, class_name)
        if tokenizer.backend_tokenizer.decode(expected) != text:
            continue
        if tokenizer.encode(text, add_special_tokens=False) == expected:
            return tokenizer
        readable.append(tokenizer)
    advice = "Upgrade transformers, or add the model's tokenizer.json."
    if not readable:
        raise InputError(f"transformers garbles text when it converts {path}. {advice}")
    logger.warning("Some text gets other tokens than SentencePiece gives it. %s", advice)
    return readable[0]


def _require(path: Path, packages: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InputError(
            f"{path.parent} has {path.name} and no tokenizer.json. "
            f"Run `pip install {packages}` to read it."
        )
