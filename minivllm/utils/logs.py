"""Logging and error messages for our own processes. As a library, minivllm configures neither."""

import logging
import os
import re
import sys

from minivllm.errors import GenerationError, InputError
from minivllm.utils.options import check, choice

_LEVELS = choice("debug", "info", "warning", "error")
# Control characters but tab and newline, direction overrides, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spells out the characters that a terminal would obey rather than show."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """As `visible`, for text in which a line break could pass for another line of the log."""
    return visible(text).replace("\n", "\\n")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return prefix + one_line(record.message)

    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))  # A traceback keeps its lines.


def configure_logging() -> None:
    level = check("MINIVLLM_LOG_LEVEL", os.environ.get("MINIVLLM_LOG_LEVEL") or "info", _LEVELS)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("minivllm")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level.upper())
    if level != "debug":
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def debugging() -> bool:
    return logging.getLogger("minivllm").isEnabledFor(logging.DEBUG)


def explain(error: BaseException) -> str:
    """An error in one line. Ours name their cause, and the others say how to learn more."""
    line = str(error).strip().partition("\n")[0]
    if type(error) in (InputError, MemoryError, GenerationError) and line:
        return line
    if isinstance(error, MemoryError):  # From Python or NumPy, which hold no tensors.
        return "Out of memory. Free some, or give fewer or smaller inputs."
    if "out of memory" in line or "allocate memory" in line:
        return (
            "Out of memory. Lower --max-num-batched-tokens, or the size of the KV pool "
            "(--kv-cache-memory, --gpu-memory-utilization)."
        )
    return f"{type(error).__name__}: {line.rstrip('.')}. Set MINIVLLM_LOG_LEVEL=DEBUG to see where."
