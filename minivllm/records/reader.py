"""Reads records, and checks them against their schemas."""

from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from minivllm.errors import InputError
from minivllm.records.record import Record, check_version, is_record, read_json
from minivllm.records.schemas import (
    bench,
    bisect,
    counts,
    diagnostics,
    history,
    memdiff,
    plan,
    startup,
    tune,
    tune_cache,
)
from minivllm.records.schemas.common import Header, NonEmptyList

T = TypeVar("T")

AnyRecord = (
    bench.RunRecord
    | bench.ThroughputRecord
    | bench.LatencyRecord
    | bench.ServeRecord
    | bench.WorkloadRecord
    | bench.SweepRecord
    | bench.KernelsRecord
    | bench.CompareRecord
    | bench.AbRecord
    | counts.CountsRecord
    | startup.StartupRecord
    | history.HistoryRecord
    | bisect.BisectRecord
    | memdiff.MemdiffRecord
    | diagnostics.ProfileRecord
    | diagnostics.VerifyRecord
    | diagnostics.QuantizeRecord
    | diagnostics.BuildRecord
    | diagnostics.DoctorRecord
    | plan.PlanRecord
    | tune.BlockSizeRecord
    | tune.SchedulerRecord
    | tune_cache.CacheRecord
    | tune.ParallelRecord
    | tune.CostModelRecord
    | tune.LengthHistoryRecord
)
SCHEMAS = {get_args(schema.__annotations__["kind"])[0]: schema for schema in get_args(AnyRecord)}

RUN_AGAIN = "Run the command that wrote it again."


class ReportRecord(Header):
    """The records that `minivllm report` showed. Each is checked against its own schema."""

    kind: Literal["report"]
    records: NonEmptyList[Record]


def read_records(path: Path) -> list[AnyRecord]:
    """The record in a file, or all those that a `report` record holds."""
    return validate_records(read_json(path), str(path))


def validate_records(content: Record, name: str) -> list[AnyRecord]:
    """As `read_records`, for JSON that is already parsed. `name` says where it came from."""
    if not is_record(content):
        raise InputError(f"{name} is not a minivllm record. Make one with --output-json.")
    check_version(content, name)
    kind = content["kind"]
    if kind == "report":
        records = []
        for number, member in enumerate(validate(content, ReportRecord, name)["records"], 1):
            records += validate_records(member, f"Record {number} of {name}")
        return records
    if kind not in SCHEMAS:
        raise InputError(f"{name} is of the unknown kind {kind!r}. Upgrade minivllm.")
    if kind == "bench.compare" and content.get("compared") == "counts":
        validate(content, counts.CountsComparison, name)
    return [validate(content, SCHEMAS[kind], name)]


def validate(content: Record, schema: type[T], name: str, remedy: str = RUN_AGAIN) -> T:
    """Returns `content` itself, since pydantic's copy has only the keys that `schema` declares."""
    try:
        _validator(cast(Any, schema)).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = _field_path(content, first)
        raise InputError(f"{name} is damaged: {field!r} {_complaint(first)}. {remedy}") from None
    return cast(T, content)


@cache
def _validator(schema: Any) -> TypeAdapter[Any]:
    # pydantic refuses a config for a bare TypedDict, and takes one for a union that holds it.
    return TypeAdapter(schema | None, config=ConfigDict(strict=True, allow_inf_nan=False))


def _field_path(content: Any, error: ErrorDetails) -> str:
    """Such as `repeats[0].metrics.duration`."""
    path = ""
    for key in error["loc"]:
        # pydantic also lists which member of a union it tried. That is no key of the content.
        if isinstance(key, int):
            path += f"[{key}]"
            content = content[key]
        elif isinstance(content, dict) and key in content:
            path += f".{key}"
            content = content[key]
    if error["type"] == "missing":
        path += f".{error['loc'][-1]}"
    return path.removeprefix(".")


def _complaint(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "is missing"
    return error["msg"].removeprefix("Value error, ").removeprefix("Input ")
