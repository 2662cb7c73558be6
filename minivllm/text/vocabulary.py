"""The bytes that each token stands for, which a tokenizer's `decode` hides."""

import re
from typing import Any

from tokenizers import decoders

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


def token_bytes(backend: Any, token: int) -> bytes:
    """In the middle of a text, with any leading space. `backend` is a `tokenizers.Tokenizer`."""
    # A decoder drops a leading space only at the start, so the token's second copy keeps it.
    once = backend.decode([token], skip_special_tokens=False)
    text = backend.decode([token, token], skip_special_tokens=False)[len(once) :]
    if "\ufffd" not in once + text:
        return str(text).encode()
    piece = backend.id_to_token(token)
    if match := _BYTE_FALLBACK.fullmatch(piece):
        return bytes.fromhex(match[1])
    if decoders.ByteLevel().decode([piece]) == once and all(char in _BYTE_OF for char in piece):
        return bytes(_BYTE_OF[char] for char in piece)
    return str(text).encode()
