"""Numbers as programs and spreadsheets write them: 1024, 1,024, 1 024, 1.024 or 1024.0."""

import re
from typing import Any

_GROUP_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}\b)")  # As in 1 024 and 1'024.
# Digits in groups of three, in Indian groups, or plain; then a fraction and an exponent.
_NUMBER = r"(\d{1,3}(%s\d{3})+|\d{1,2}(,\d\d)+,\d{3}|\d+)(%s\d*)?(e[+-]?\d+)?"
_WITH_POINT = re.compile(_NUMBER % (",", r"\."))
_WITH_COMMA = re.compile(_NUMBER % (r"\.", ","))


def parse_number(value: Any) -> dict[str, float]:
    """The value under each decimal mark, "." or ",", that it fits. Empty if it is no number."""
    text = _GROUP_SPACE.sub("", str(value).strip().lower().lstrip("'=+").strip('"'))
    by_mark = {}
    if _WITH_POINT.fullmatch(text):
        by_mark["."] = float(text.replace(",", ""))
    if _WITH_COMMA.fullmatch(text) and text.count(",") < 2:
        by_mark[","] = float(text.replace(".", "").replace(",", "."))
    return by_mark
