"""Keeps the variables of a program's `main()` for the snapshot at exit."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

# What a program may still call, besides builtins, as it says goodbye.
_FAREWELLS = {"exit", "time", "perf_counter", "process_time", "monotonic", "info", "item", "flush"}


def last_calls(frame: FrameType | None) -> list[FrameType]:
    """The frames of this stack after whose return the program only ends, outermost first.

    Holding one keeps its variables until exit, as if they were globals. No other frame may be
    held, since the program would go on with memory or files that it has let go.
    """
    stack = []
    while frame:
        stack.append(frame)
        frame = frame.f_back
    while stack and not _is_script(stack[-1]):
        stack.pop()  # `python -m` starts in runpy.
    held = []
    while len(stack) > 1 and _only_ends(stack.pop()):
        if str(stack[-1].f_globals.get("__name__")).startswith(("importlib", "minivllm.snapshots")):
            break
        held.append(stack[-1])
    return held


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _only_ends(frame: FrameType) -> bool:
    names = _names_after(frame.f_code, frame.f_lasti)
    return names is not None and not any(callable(frame.f_globals.get(name)) for name in names)


@lru_cache(maxsize=256)
def _names_after(code: CodeType, offset: int) -> set[str] | None:
    """The globals that the rest of the code reads, or None if it may do more work."""
    names = set()
    for step in dis.get_instructions(code):
        if step.offset <= offset or step.argval in _FAREWELLS:
            continue
        is_attribute = step.opname in ("LOAD_METHOD", "LOAD_ATTR")
        if is_attribute or "BACKWARD" in step.opname or step.argval == "open":
            return None
        if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            names.add(step.argval)
    return names
