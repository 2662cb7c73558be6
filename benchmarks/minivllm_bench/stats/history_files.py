"""Reads the files that `bench history` takes, and keeps a few facts of each run."""

import os
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import from_json

from minivllm.errors import InputError
from minivllm.records.metrics import worse_sign
from minivllm.records.reader import validate, validate_records
from minivllm.records.record import MAX_RECORD_BYTES, Record, check_version, is_record, read_json
from minivllm.records.schemas.common import Header
from minivllm.records.schemas.counts import CountsRecord
from minivllm.utils.progress import progress
from minivllm.utils.units import format_size
from minivllm_bench.stats.samples import arrival_facts

COUNTS = "bench.counts"
KINDS = ("bench.throughput", "bench.latency", "bench.serve", "bench.ab", COUNTS)


@dataclass(frozen=True)
class Run:
    file: str
    kind: str
    created: datetime
    git: Mapping[str, Any]  # Empty if the commit is not known.
    machine: str
    hardware: Mapping[str, Any]
    model: str
    workload: Mapping[str, Any]  # The facts that are equal for equal work.
    workload_options: Mapping[str, Any]
    options: Mapping[str, Any]
    versions: Mapping[str, str]
    metrics: Mapping[str, float]  # The median of the repeats, or the counts.
    headline: Mapping[str, float]  # The same metrics, from the top level of the record.


@dataclass
class Files:
    runs: list[Run] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)


def find_files(paths: Sequence[Path]) -> list[Path]:
    """In the order of their names, with run-2 before run-10."""
    files: dict[str, Path] = {}  # By real path, so that no file is counted twice.
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no {path}. Give records, or folders of them.")
        found = [path]
        if path.is_dir():
            named = (file for file in path.rglob("*") if file.name.endswith((".json", ".json.gz")))
            found = sorted((file for file in named if not file.is_dir()), key=_natural_order)
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def read_runs(paths: Sequence[Path], metrics: Sequence[str]) -> Files:
    files = Files()
    with progress("Reading", unit="records") as report:
        for done, path in enumerate(paths):
            report(done, len(paths))
            try:
                content = _parse(path)
                if not isinstance(content, dict) or not (
                    is_record(content) or "minivllm_version" in content
                ):
                    files.others["not a record"] += 1
                elif is_record(content) and content["kind"] not in KINDS:
                    files.others[content["kind"]] += 1
                else:
                    files.runs.append(_run(content, str(path), metrics))
            except InputError as error:
                files.skipped.append({"file": str(path), "reason": str(error)})
    return files


def _parse(path: Path) -> Any:
    """Plain JSON is read several times faster than by `read_json`, which takes all the rest."""
    try:
        if path.is_file() and path.stat().st_size <= MAX_RECORD_BYTES:
            return from_json(path.read_bytes())
    except (OSError, ValueError):
        pass
    return read_json(path)


def _run(record: Record, name: str, names: Sequence[str]) -> Run:
    kind = record.get("kind")
    if kind == COUNTS:
        check_version(record, name)
        validate(record, CountsRecord, name)
    else:
        validate_records(record, name)
    result = record["runs"][1] if kind == "bench.ab" else record
    # The schemas leave out some keys that are read here, such as those of a side's header.
    try:
        if kind == COUNTS:  # Calls by function are left out, since any renaming would move them.
            metrics = headline = dict(_flatten(record["counts"] | {"functions": None}))
        else:
            metrics, headline = _timings(result, name, names)
        git = result.get("git", record.get("git"))
        validate(record | {"git": git}, Header, name)
        return Run(
            file=name,
            kind=record["kind"],
            created=_utc(record["created"]),
            git={**git, "committed": _utc(git["committed"])}
            if git and "committed" in git
            else git or {},
            machine=_machine(result),
            hardware=result.get("hardware") or {},
            model=result["model_id"],
            workload=_workload(result),
            workload_options=dict(result["workload"].get("options", {}))
            | ({"request_rate": None} if result.get("rate_search") else {}),
            options=_options(result),
            versions={key: str(value) for key, value in result.get("versions", {}).items()},
            metrics=metrics,
            headline=headline,
        )
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{name} is damaged: {error}.") from None


def _utc(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _flatten(counts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in counts.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif type(value) in (int, float) and 0 <= value < 2**100:
            yield prefix + key, value
        elif value is not None:
            raise ValueError(f"'counts.{prefix}{key}' should be a count")


def _timings(
    result: Record, name: str, names: Sequence[str]
) -> tuple[dict[str, float], dict[str, float]]:
    repeats = [repeat["metrics"] for repeat in result["repeats"]]
    if any(repeat["failed"] for repeat in repeats):
        raise InputError(f"Requests failed in {name}, so its figures are of other work.")
    if result.get("rate_search"):  # Each search ends at its own rate, so only rates compare.
        names = [metric for metric in names if worse_sign(metric) < 0]
    medians, headline = {}, {}
    for metric in names:
        key = "duration" if metric == "avg_latency" and metric in result else metric
        samples = [repeat.get(key) for repeat in repeats]
        if None not in samples and result.get(metric) is not None:
            if min(*samples, result[metric]) < 0:
                raise ValueError(f"{metric!r} is below 0")
            medians[metric], headline[metric] = statistics.median(samples), result[metric]
    return medians, headline


def _workload(result: Record) -> dict[str, Any]:
    workload = result["workload"]
    keys = ("requests", "input_tokens", "output_tokens", "fingerprint")
    facts = {key: workload.get(key) for key in keys}
    facts |= arrival_facts(result) | {"goodput": result.get("objectives_ms") or None}
    if result.get("rate_search"):  # The rate is a result, and the fingerprint depends on it.
        facts |= {"request_rate": "searched", "fingerprint": None}
    return facts


def _options(result: Record) -> dict[str, Any]:
    """With the instruction set, which MINIVLLM_CPU_ISA can choose and only `setting` names."""
    if not result["options"]:
        return {"server": result.get("setting")}
    isa = re.match(r"cpu back end \((\w+),", result.get("setting") or "")
    return {**result["options"], "isa": isa and isa[1]}


def _machine(result: Record) -> str:
    hardware = result.get("hardware")
    if not hardware:  # Of a server at --base-url, only the host is known.
        return urlsplit(result.get("base_url") or "").hostname or "an unknown machine"
    size = f"{hardware['usable_cores']} cores, {format_size(hardware['memory_bytes'])}"
    return ", ".join(filter(None, [hardware["gpu"], hardware["cpu"], size, hardware.get("system")]))
