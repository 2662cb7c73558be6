"""The report of `bench startup`."""

from minivllm.records.schemas.startup import StartupRecord, WarmStarts
from minivllm.utils.units import format_size
from minivllm_reports.document import Chart, Detail, Document, Quantity, Series, Table
from minivllm_reports.quantities import counted
from minivllm_reports.views.common import engine_facts, titled

MAX_CACHED_SHARE = 0.1  # Python and the C library are always in use, and so stay in memory.
MAX_PACKAGES = 10
MAX_PHASES = 3


def view(record: StartupRecord) -> Document:
    cold, warm = record["cold"], record["warm"]
    starts: dict[str, WarmStarts] = {"cold": cold, "warm": warm}
    phases = {f"{name} (ms)": _phases(start) for name, start in starts.items()}
    named = [phase for phase in warm["phases"] if phase != "other"]
    ranked = sorted(named, key=lambda phase: -cold["phases"].get(phase, 0))
    summary = {
        f"{name} (ms)": _summary(start, ranked[:MAX_PHASES]) for name, start in starts.items()
    }
    packages = list(warm["imports"])[:MAX_PACKAGES]
    imports = {
        f"{name} (ms)": {package: _ms(start["imports"].get(package, 0)) for package in packages}
        for name, start in starts.items()
    }
    bars = [
        Series(f"{phase}, {name}", [], [round(1000 * start["phases"].get(phase, 0))])
        for phase in warm["phases"]
        for name, start in starts.items()
    ]
    largest = max(warm["phases"], key=warm["phases"].__getitem__)
    facts = engine_facts(record)
    return Document(
        titled("Start-up", record["label"]),
        facts={key: facts[key] for key in ("Model", "Engine")},
        tables=[
            Table.of_columns(f"Median of {counted(len(warm['repeats']), 'start')}", summary),
            Table.of_columns("Every phase", phases).as_detail(),
            Table.of_columns("Imports by package", imports).as_detail(),
        ],
        charts=[Chart("bars", "From process start to the first token", "time (ms)", "", bars)],
        notes=[
            Detail(
                "A cold start has empty compile caches, and its files dropped from the page cache: "
                f"it read {format_size(cold['read_bytes'])} from storage. Not cold: "
                f"{format_size(cold['cached_bytes'])} of those files, folders, bytecode, and any "
                "cache of the disk or a host. Nothing is downloaded."
            )
        ],
        warnings=_warnings(record),
        conclusion=(
            f"The first token comes {cold['seconds']:.2f} s after a cold start and "
            f"{warm['seconds']:.2f} s after a warm one, with "
            f"{warm['phases'][largest] / warm['seconds']:.0%} of that in {largest}."
        ),
    )


def _ms(seconds: float) -> Quantity:
    return Quantity(1000 * seconds, f"{1000 * seconds:,.0f}")


def _summary(starts: WarmStarts, phases: list[str]) -> dict[str, Quantity]:
    rows = {phase: starts["phases"].get(phase, 0) for phase in phases}
    rows |= {"the rest": starts["seconds"] - sum(rows.values()), "total": starts["seconds"]}
    return {name: _ms(seconds) for name, seconds in rows.items()}


def _phases(starts: WarmStarts) -> dict[str, Quantity]:
    totals = [start["seconds"] for start in starts["repeats"]]
    rows = starts["phases"] | {"total": starts["seconds"]}
    if len(totals) > 1:
        rows |= {"fastest total": min(totals), "slowest total": max(totals)}
    return {name: _ms(seconds) for name, seconds in rows.items()}


def _warnings(record: StartupRecord) -> list[str]:
    cold = record["cold"]
    warnings = []
    if cold["cached_bytes"] > MAX_CACHED_SHARE * cold["file_bytes"]:
        warnings.append(
            f"The cold start was partly warm: {format_size(cold['cached_bytes'])} of its "
            f"{format_size(cold['file_bytes'])} of files may have stayed in memory. Another "
            "program uses them, they are another user's, or this system cannot drop them."
        )
    if num_modules := record["uncompiled_modules"]:
        warnings.append(
            f"Every start compiled {num_modules:,} module(s) that have no bytecode. "
            "Unset PYTHONDONTWRITEBYTECODE, or run `python -m compileall` on them."
        )
    return warnings
