"""Options that are declared once, as dataclass fields, and serve as keywords, flags and keys."""

import dataclasses
import difflib
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Annotated, Any, TypeVar

from minivllm.errors import InputError
from minivllm.utils.units import parse_size

T = TypeVar("T")

MAX_DIGITS = 80  # A seed of 256 bits fits, and Python can still print any sum of such numbers.
_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


@dataclasses.dataclass(frozen=True)
class OptionType:
    """What an option takes. `convert` gives the canonical value, or raises on a wrong one."""

    expected: str  # Completes "x must be ...".
    convert: Callable[[Any], Any]
    flag_type: Any = str  # How the command line reads it: a type, or a function of the word.
    metavar: str | None = None


def option(default: T, kind: OptionType, help: str) -> T:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


def validate(options: Any) -> None:
    """Replaces each field of a dataclass by its canonical value. None passes where allowed."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is not None or "None" not in str(field.type):
            canonical = check(field.name, value, field.metadata["kind"])
            object.__setattr__(options, field.name, canonical)  # The dataclass may be frozen.


def check(name: str, value: Any, kind: OptionType) -> Any:
    if isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        raise InputError(f"{name} may have at most {MAX_DIGITS} digits.")
    try:
        return kind.convert(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be {kind.expected}, not {reprlib.repr(value)}.") from None


def refuse_unknown(names: Iterable[object], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(known)}."
            raise InputError(f"Unknown {what} {name!r}. {hint}")


def require(condition: object, value: T) -> T:
    """For a `convert` function. `check` words the error."""
    if not condition:
        raise ValueError
    return value


def integer(low: int | None = None, high: int | None = None) -> OptionType:
    convert = partial(_validate_number, int, ge=low, le=high)
    return OptionType("a whole number" + _range_text(low, high), convert, int, "N")


def token_count(low: int, high: int | None = None) -> OptionType:
    """As `integer`, and with vLLM's suffixes: 8k is 8,000, and 8K is 8,192."""
    whole = integer(low, high)

    def convert(value: Any) -> Any:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
            value = round(float(match[1]) * _SUFFIXES[match[2]])
        return whole.convert(value)

    return OptionType(whole.expected, convert, _count_or_word, "N")


def _count_or_word(word: str) -> int | str:
    try:
        return int(word)
    except ValueError:
        return word


def number(
    low: float | None = None, high: float | None = None, *, above: bool = False
) -> OptionType:
    """With `above`, `low` itself is refused."""
    bounds = {"gt" if above else "ge": low, "le": high}
    convert = partial(_validate_number, float, allow_inf_nan=False, **bounds)
    return OptionType("a number" + _range_text(low, high, above), convert, float, "X")


def _validate_number(kind: type, value: Any, **constraints: Any) -> Any:
    # NumPy's scalars are numbers too, though strict pydantic knows only Python's own.
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    return _adapter(kind, **constraints).validate_python(value, strict=True)


@cache
def _adapter(kind: Any, **constraints: Any) -> Any:
    from pydantic import Field, TypeAdapter  # It is slow to import, and `--help` checks nothing.

    return TypeAdapter(Annotated[kind, Field(**constraints)])


def _range_text(low: float | None, high: float | None, above: bool = False) -> str:
    if low is None:
        return ""
    if high is None:
        return f" above {low}" if above else f" of at least {low}"
    return f" above {low} and at most {high}" if above else f" from {low} to {high}"


def choice(*names: str, **aliases: str) -> OptionType:
    def convert(value: Any) -> str:
        name = str(value).lower().removeprefix("torch.")
        name = aliases.get(name, name)
        return require(name in names, name)

    return OptionType("one of " + ", ".join(names), convert, str, "NAME")


def text(metavar: str = "TEXT") -> OptionType:
    def convert(value: Any) -> str:
        is_scalar = value is not None and not isinstance(value, list | dict)
        return require(is_scalar and str(value), str(value))

    return OptionType("text that is not empty", convert, str, metavar)


def number_or_word(word: str) -> int | str:
    return int(word) if word.strip().lstrip("-").isdecimal() else word


SWITCH = OptionType(
    "true or false", lambda value: bool(require(value in (True, False), value)), bool
)
SIZE = OptionType("a size such as 512MiB or 2GiB", parse_size, str, "SIZE")
