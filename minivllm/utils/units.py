"""Sizes in bytes, as people write and read them."""

import re

from minivllm.errors import InputError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b?)", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Bytes from `1024`, `512MiB` or `1.5 GB`. GB and G are powers of 1000, GiB and Gi of 1024."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise InputError(f"{size!r} is not a size. Write it like 512MiB or 2GiB.")
    amount, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(amount) * (1024 if binary else 1000) ** power)


def parse_percent(flag: str, text: str) -> float:
    """The % sign is required, since a bare 0.5 could mean 50% or 0.5%."""
    match = re.fullmatch(r"(\d{1,20}\.?\d*|\.\d+)\s*%|0", text.strip())
    if not match:
        raise InputError(f"{flag} must be a percentage such as 5%, not {text!r}.")
    return float(match[1] or 0) / 100


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
