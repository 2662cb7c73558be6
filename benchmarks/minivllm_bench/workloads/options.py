"""What a benchmark runs, and how often. Each field is a flag."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from minivllm.errors import InputError
from minivllm.utils.options import (
    SWITCH,
    OptionType,
    integer,
    number,
    option,
    require,
    text,
    validate,
)

DEFAULT_INPUT_LEN = (512, 512)
DEFAULT_OUTPUT_LEN = (128, 128)
DEFAULT_PROMPTS = {"cpu": 16, "gpu": 256}
MAX_PROMPTS = 10**7
MAX_LENGTH = 10**9
MAX_WAIT = 86400  # Seconds.
DEFAULT_TOOL_SHARE = 0.5
SESSION_OPTIONS = ("turns", "think_time", "tool_len", "tool_share", "tool_time")
TIME_UNITS = {  # In seconds.
    "days": 86400,
    **dict.fromkeys(("seconds", "secs", "sec", "s"), 1),
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
}


def _length_range(value: Any) -> tuple[int, int]:
    ends = value if isinstance(value, list | tuple) else str(value).split(":")
    low, high = int(ends[0]), int(ends[-1])
    return require(len(ends) <= 2 and 1 <= low <= high <= MAX_LENGTH, (low, high))


def _turns(value: Any) -> tuple[int, int] | str:
    return "all" if value == "all" else _length_range(value)


def _seconds_range(value: Any) -> tuple[float, float]:
    ends = value if isinstance(value, list | tuple) else str(value).split(":")
    low, high = float(ends[0]), float(ends[-1])
    return require(len(ends) <= 2 and 0 <= low <= high <= MAX_WAIT, (low, high))


def _count(value: Any) -> int | str:
    return "all" if value == "all" else int(integer(1, MAX_PROMPTS).convert(int(value)))


def _rate(value: Any) -> float | None:
    return None if value == math.inf else float(_POSITIVE.convert(value))


def _burstiness(value: Any) -> float | str:
    """JSON has no infinity, so records spell it."""
    return "inf" if value in (math.inf, "inf") else float(_POSITIVE.convert(value))


def _time_unit(value: Any) -> float:
    return float(_POSITIVE.convert(TIME_UNITS.get(str(value).lower()) or float(value)))


LENGTHS = OptionType("a length of at least 1, or MIN:MAX", _length_range, str, "N|MIN:MAX")
COUNT = OptionType(f"a whole number from 1 to {MAX_PROMPTS:,}, or all", _count, str, "N|all")
_TURNS = OptionType("a number of at least 1, MIN:MAX, or all", _turns, str, "N|MIN:MAX|all")
SECONDS = OptionType(
    f"seconds from 0 to {MAX_WAIT:,}, or MIN:MAX", _seconds_range, str, "S|MIN:MAX"
)
_RATE = OptionType("a number above 0, or inf", _rate, float, "X")
_BURSTINESS = OptionType(_RATE.expected, _burstiness, float, "X")
_TIME_UNIT = OptionType("s, ms, us, ns, days, or a number of seconds", _time_unit, str, "UNIT")
_POSITIVE = number(0, above=True)


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions:
    input_len: tuple[int, int] | None = option(None, LENGTHS, "Prompt tokens; 512 if unset.")
    output_len: tuple[int, int] | None = option(None, LENGTHS, "Output tokens; 128 if unset.")
    num_prompts: int | str | None = option(
        None, COUNT, "Requests or sessions to run; 16 on a CPU and 256 on a GPU if unset."
    )
    prefix_len: int = option(
        0, integer(0), "Leading prompt tokens that requests share; with --turns, a system prompt."
    )
    num_prefixes: int = option(1, integer(1), "Different shared prefixes, used in turn.")
    turns: tuple[int, int] | Literal["all"] | None = option(
        None, _TURNS, "Run sessions of this many turns. --input-len is then each turn's new tokens."
    )
    think_time: tuple[float, float] | None = option(
        None, SECONDS, "Seconds from an answer to the next turn; 0 or the file's own if unset."
    )
    tool_len: tuple[int, int] | None = option(
        None, LENGTHS, "Make some later turns tool results, of this many tokens."
    )
    tool_share: float = option(
        DEFAULT_TOOL_SHARE, number(0, 1), "The share of later turns that are tool results."
    )
    tool_time: tuple[float, float] | None = option(
        None, SECONDS, "Seconds from an answer to a tool result; 0 if unset."
    )
    prompts: str | None = option(None, text("FILE"), "Real prompts: text lines, JSON Lines or CSV.")
    trace: str | None = option(
        None, text("FILE"), "Lengths from an Azure, BurstGPT, Mooncake, ShareGPT, CSV or JSON file."
    )
    trace_block_size: int | None = option(
        None, integer(1, MAX_LENGTH), "Tokens for each of the trace's hash_ids; inferred if unset."
    )
    scale_lengths: float = option(
        1.0, number(0, 1000, above=True), "Multiply every length by this."
    )
    clip_lengths: bool = option(False, SWITCH, "Shorten requests that are past the context length.")
    request_rate: float | None = option(
        None, _RATE, "Mean requests or sessions per second; all at once if unset."
    )
    burstiness: float | Literal["inf"] = option(
        1.0, _BURSTINESS, "1 is Poisson; less is burstier, more is steadier, and inf is even."
    )
    trace_times: bool = option(False, SWITCH, "Requests arrive at the trace's own times.")
    trace_time_unit: float | None = option(
        None, _TIME_UNIT, "s, ms, us, ns or days, for times that are numbers; inferred if unset."
    )
    trace_speed: float = option(1.0, _POSITIVE, "Replay the trace this many times faster.")
    max_concurrency: int | None = option(
        None, integer(1), "Limit on requests or sessions in flight at once."
    )

    def __post_init__(self) -> None:
        validate(self)
        has_file = self.trace or self.prompts
        if self.trace and self.prompts:
            raise InputError("Give one of --trace and --prompts.")
        if has_file and (self.input_len or self.prefix_len):
            flag = "--trace" if self.trace else "--prompts"
            raise InputError(f"{flag} sets the prompts. Drop --input-len and --prefix-len.")
        if (self.trace_block_size and not self.trace) or (self.trace_time_unit and not has_file):
            raise InputError("--trace-block-size and --trace-time-unit need --trace.")
        if self.num_prompts == "all" and not has_file:
            raise InputError("--num-prompts all needs --trace or --prompts.")
        if self.trace_times and not has_file:
            raise InputError("--trace-times needs --trace or --prompts.")
        if self.trace_times and self.request_rate:
            raise InputError("Give one of --trace-times and --request-rate.")
        if self.trace_speed != 1 and not self.trace_times:
            raise InputError("--trace-speed needs --trace-times.")
        if self.num_prefixes != 1 and not self.prefix_len:
            raise InputError("--num-prefixes needs --prefix-len.")
        if not self.turns and self.prefix_len > min(self.input_len or DEFAULT_INPUT_LEN):
            raise InputError("--prefix-len is a part of --input-len, and cannot be longer.")
        if self.turns == "all" and not has_file:
            raise InputError("--turns all needs --trace or --prompts. Or give a number of turns.")
        if not self.turns and (self.think_time or self.tool_len):
            raise InputError("--think-time and --tool-len need --turns.")
        if not self.tool_len and (self.tool_time or self.tool_share != DEFAULT_TOOL_SHARE):
            raise InputError("--tool-share and --tool-time need --tool-len.")
        if has_file and self.tool_len:
            raise InputError("A file's sessions have their own tool results. Drop --tool-len.")


def parse_objectives(words: Sequence[str]) -> dict[str, float]:
    """Limits in milliseconds, from words such as `ttft:500`."""
    objectives = {}
    for word in " ".join(words).replace(",", " ").split():
        match = re.fullmatch(
            r"(ttft|tpot|e2el):(inf|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)(ms)?", word.lower()
        )
        if not match:
            raise InputError(f"--goodput takes ttft:MS, tpot:MS and e2el:MS, not {word!r}.")
        objectives[match[1]] = float(match[2])
    return {name: limit for name, limit in objectives.items() if limit < math.inf}
