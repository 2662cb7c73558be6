"""One reader for every file of request lengths."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

from minivllm.utils.files import read_text, reading, without_fence, without_prose
from minivllm_bench.workloads.traces.conversations import Encoder
from minivllm_bench.workloads.traces.json_traces import read_json_trace
from minivllm_bench.workloads.traces.table import read_table
from minivllm_bench.workloads.traces.trace import Trace, Units

__all__ = ["MAX_TRACE_BYTES", "Encoder", "Trace", "Units", "read_trace"]

MAX_TRACE_BYTES = 1 << 30  # Unzipped. About 25 million rows of CSV, or 4 million of Mooncake's.
_JSON_START = re.compile(
    r"""(?P<title>([^\n{\["]*\n){0,50}?)"""
    r"""\s*+(\[\s*+)*+(\{\s*["}']|\]\s*$)"""  # An object, a list of them, or an empty list.
)


def read_trace(
    path: Path, encode: Callable[[str], list[int]] | Encoder, units: Units | None = None
) -> Trace:
    """The format is detected from the content. `encode` is called only for a file of text."""
    units = units or Units()
    encoder = encode if isinstance(encode, Encoder) else Encoder(encode, encode)
    gc_was_enabled = gc.isenabled()
    gc.disable()  # The collector would walk millions of new rows again and again.
    try:
        with reading(path):
            text = read_text(path, MAX_TRACE_BYTES)
            if start := _JSON_START.match(without_prose(text)):
                # Empty lines replace a title, so that line numbers stay true.
                body = "\n" * start["title"].count("\n") + start.string[start.end("title") :]
                return read_json_trace(body, str(path), encoder, units)
            return read_table(without_fence(text), str(path), units)
    finally:
        if gc_was_enabled:
            gc.enable()
