"""Options that are declared once, as dataclass fields, and serve as keywords, flags and keys."""

import dataclasses
import difflib
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from minivllm.errors import InputError
from minivllm.utils.units import parse_size

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Kind:
    """What an option takes. `convert` gives the canonical value, or raises on a wrong one."""

    wants: str  # Completes "x must be ...".
    convert: Callable[[Any], Any]
    flag_type: Any = str  # How the command line reads it: a type, or a function of the word.
    metavar: str | None = None


def option(default: T, kind: Kind, help: str) -> T:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


def validate(options: Any) -> None:
    """Replace each field of a dataclass by its canonical value. None passes where it is allowed."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is not None or "None" not in str(field.type):
            object.__setattr__(
                options, field.name, check(field.name, value, field.metadata["kind"])
            )


def check(name: str, value: Any, kind: Kind) -> Any:
    try:
        return kind.convert(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be {kind.wants}, not {reprlib.repr(value)}.") from None


def refuse_unknown(names: Iterable[object], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(known)}."
            raise InputError(f"Unknown {what} {name!r}. {hint}")


def require(condition: object, value: T) -> T:
    if not condition:
        raise ValueError
    return value


def _span(low: float, high: float, above: bool = False) -> str:
    if math.isinf(low):
        return ""
    if math.isinf(high):
        return f" above {low}" if above else f" of at least {low}"
    return f" above {low} and at most {high}" if above else f" from {low} to {high}"


def integer(low: float = -math.inf, high: float = math.inf) -> Kind:
    def convert(value: Any) -> int:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return int(require(whole and low <= value <= high, value))

    return Kind("a whole number" + _span(low, high), convert, int, "N")


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Kind:
    def convert(value: Any) -> float:
        require(isinstance(value, numbers.Real) and not isinstance(value, bool), value)
        inside = (low < value if above else low <= value) and value <= high
        return float(require(inside and math.isfinite(value), value))

    return Kind("a number" + _span(low, high, above), convert, float, "X")


def choice(*names: str, **aliases: str) -> Kind:
    def convert(value: Any) -> str:
        name = str(value).lower().removeprefix("torch.")
        name = aliases.get(name, name)
        return require(name in names, name)

    return Kind("one of " + ", ".join(names), convert, str, "NAME")


def text(metavar: str = "TEXT") -> Kind:
    def convert(value: Any) -> str:
        return require(
            value is not None and not isinstance(value, list | dict) and str(value), str(value)
        )

    return Kind("text that is not empty", convert, str, metavar)


def number_or_word(word: str) -> int | str:
    return int(word) if word.strip().lstrip("-").isdecimal() else word


SWITCH = Kind("true or false", lambda value: bool(require(value in (True, False), value)), bool)
SIZE = Kind("a size such as 512MiB or 2GiB", parse_size, str, "SIZE")
