"""`minivllm.load_records`: the repeats of benchmarks, as a pandas DataFrame."""

import glob
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from minivllm.errors import InputError
from minivllm.records.reader import AnyRecord, read_records
from minivllm.records.schemas.bench import (
    BenchResult,
    EngineResult,
    RepeatedRun,
    ServeRecord,
    was_measured,
)
from minivllm.records.schemas.common import WorkloadInfo

PathName = str | os.PathLike[str]
Row = dict[str, Any]

_FIRST_COLUMNS = [
    "file",
    "record",
    "kind",
    "created",
    "label",
    "model",
    "engine",
    "setting",
    "side",
    "point",
    "repeat",
]


def load_records(paths: PathName | Iterable[PathName]) -> pd.DataFrame:
    """Read benchmark records into a DataFrame, with one row for each repeat of each engine.

    `paths` is a file, a folder of `.json` files or a glob pattern, or an iterable of them.
    A record or a sweep's point with no repeats is left out, with a warning. A file that is not a
    sound record raises `InputError`, as does finding no repeats. docs/records.md lists the columns.
    """
    rows = []
    omissions = []
    for file in _find_files(paths):
        for index, record in enumerate(read_records(file)):
            source = {
                "file": str(file),
                "record": index,
                "kind": record["kind"],
                "created": datetime.fromisoformat(record["created"]),
            }
            record_rows = [_git_columns(record) | row | source for row in _record_rows(record)]
            rows += record_rows
            if not record_rows:
                omissions.append(f"the {record['kind']} record in {file} has no repeats")
            elif record["kind"] == "bench.sweep":
                omissions += [
                    f"the point {point['name']} in {file} has no repeats"
                    for point in record["points"]
                    if not was_measured(point["run"])
                ]
    if not rows:
        raise InputError(f"Nothing to load: {omissions[0]}. Give records of `minivllm bench`.")
    if omissions:
        warnings.warn(f"Left out: {'; '.join(omissions)}.", stacklevel=2)

    frame = pd.json_normalize(rows)
    frame["created"] = pd.to_datetime(frame["created"], utc=True)
    frame["git.dirty"] = frame["git.dirty"].astype("boolean")
    return frame[[*_FIRST_COLUMNS, *frame.columns.drop(_FIRST_COLUMNS)]]


def _find_files(paths: PathName | Iterable[PathName]) -> list[Path]:
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    files: dict[Path, Path] = {}  # By resolved path, so that no file is counted twice.
    for path in paths:
        for file in _expand(Path(path).expanduser()):
            files.setdefault(file.resolve(), file)
    if not files:
        raise InputError("load_records got no paths. Give files or folders of records.")
    return list(files.values())


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        files = [*path.glob("*.json"), *path.glob("*.json.gz")]
    elif path.exists():
        files = [path]
    else:
        files = [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not files:
        raise InputError(f"There is no record at {path}. Give files, or folders of .json files.")
    return sorted(files)


def _record_rows(record: AnyRecord) -> Iterator[Row]:
    match record["kind"]:
        case "bench.throughput" | "bench.latency":
            yield from _engine_rows(record)
        case "bench.serve":
            yield from _server_rows(record)
        case "bench.ab":
            for side, run in zip("AB", record["runs"], strict=True):
                names = {"side": side} | (_git_columns(run) if "git" in run else {})
                yield from (row | names for row in _engine_rows(run))
        case "bench.sweep":
            for point in record["points"]:
                result = point["run"]
                if was_measured(result):
                    names = {"label": record["label"] or "", "point": point["name"]}
                    yield from (row | names for row in _engine_rows(result))


def _git_columns(record: Mapping[str, Any]) -> Row:
    git = record.get("git")
    if not isinstance(git, dict):
        return {"git": {"commit": "", "branch": "", "dirty": None}}
    names = {key: git.get(key) or "" for key in ("commit", "branch")}
    return {"git": names | {"dirty": bool(git.get("dirty"))}}


def _engine_rows(result: EngineResult) -> Iterator[Row]:
    """The rows of our engine, then those of each baseline."""
    shared = _shared_columns(result) | {"hardware": result.get("hardware", {})}
    engine = {"engine": "minivllm", "options": result["options"], "versions": result["versions"]}
    yield from _repeat_rows(result, shared | engine)
    for baseline in result.get("baselines", []):
        name = baseline["name"]
        engine = {"engine": name, "versions": {name: baseline["version"]}}
        yield from _repeat_rows(baseline, shared | engine)


def _server_rows(record: ServeRecord) -> Iterator[Row]:
    shared = _shared_columns(record) | {"hardware": record["hardware"]}
    engine = {"engine": "minivllm", "options": record["options"], "versions": record["versions"]}
    if record["base_url"]:  # The record's versions are the client's, and say nothing of the server.
        engine = {"engine": record["setting"], "setting": record["base_url"]}
    return _repeat_rows(record, shared | engine)


def _shared_columns(result: BenchResult) -> Row:
    # A name that does not apply is empty, since groupby drops the rows whose key is None.
    return {
        "label": result["label"] or "",
        "side": "",
        "point": "",
        "model": result["model_id"],
        "workload": _workload_columns(result["workload"]),
        "objectives_ms": result["objectives_ms"],
    }


def _repeat_rows(run: RepeatedRun, shared: Row) -> Iterator[Row]:
    for index, repeat in enumerate(run["repeats"]):
        # A column of None would have the dtype `object`, and one of NaN is numeric.
        metrics = {
            name: math.nan if value is None else value for name, value in repeat["metrics"].items()
        }
        machine = repeat.get("machine", {})
        yield {"repeat": index, "setting": run["setting"], **metrics, **shared, "machine": machine}


def _workload_columns(workload: WorkloadInfo) -> Row:
    """The totals and the options side by side, without the lists that have an item per request."""
    options = workload["options"]
    columns: Row = {**workload, **options, "source": workload["source"] or {}}
    for name in ("options", "input_lens", "output_lens", "arrivals", "prefix_ids", "notes"):
        columns.pop(name, None)
    for name in ("think_times", "offsets"):
        columns.pop(name, None)
    for length in ("input_len", "output_len"):
        columns[length] = dict(zip(("min", "max"), options[length] or (), strict=False))
    if not options["request_rate"] and not options["trace_times"]:
        columns["request_rate"] = math.inf
    return columns
