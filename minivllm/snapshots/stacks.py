"""Stacks in the form that a snapshot has them."""

import os
from functools import cache
from typing import Any

from minivllm.snapshots.buffers import Frames

Call = tuple[str, int, str]  # File, line and function.

OUR_FOLDER = os.path.dirname(__file__) + os.sep
_HIDDEN_FILES = ("_dynamo/eval_frame.py", "torch/_compile.py")


class Stacks(dict[tuple[Call, ...], Frames]):
    """Equal stacks and frames are shared objects, which keeps the pickle small."""

    def __init__(self) -> None:
        self._frame = cache(_frame)

    def __missing__(self, calls: tuple[Call, ...]) -> Frames:
        self[calls] = [self._frame(*call) for call in calls if _is_shown(call[0])]
        return self[calls]


def _frame(file: str, line: int, name: str) -> dict[str, Any]:
    return {"filename": file, "line": line, "name": name}


def _is_shown(file: str) -> bool:
    return not file.startswith(OUR_FOLDER) and not file.endswith(_HIDDEN_FILES)
