"""The record of `bench startup`."""

from typing import Annotated, Literal

from typing_extensions import TypedDict

from minivllm.records.schemas.common import NOT_EMPTY, EngineInfo, Header, NonEmptyList, Positive

PHASES = (
    *("interpreter", "imports", "config", "tokenizer", "back end", "weights", "KV pool"),
    *("graphs", "workers", "first token", "other"),
)


class Start(TypedDict):
    seconds: Positive
    phases: Annotated[dict[str, float], NOT_EMPTY]  # They add up to `seconds`.
    imports: dict[str, float]  # By package.
    read_bytes: int  # From storage.


class WarmStarts(Start):
    """The start of median length, and all of them."""

    repeats: NonEmptyList[Start]


class ColdStarts(WarmStarts):
    file_bytes: int  # Of the files that a start opens.
    cached_bytes: int  # The part of them that could not be shown to have left memory.


class StartupRecord(Header, EngineInfo):
    kind: Literal["bench.startup"]
    label: str | None
    versions: dict[str, str]
    prompt_tokens: int
    uncompiled_modules: int
    cold: ColdStarts
    warm: WarmStarts
