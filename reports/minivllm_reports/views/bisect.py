"""The report of `bench bisect`."""

from minivllm.records.metrics import metric_name
from minivllm.records.schemas.bisect import BisectRecord, BisectStep, Commit
from minivllm_reports.document import Detail, Document, Row, Table
from minivllm_reports.quantities import change, counted
from minivllm_reports.views import comparison
from minivllm_reports.views.common import fold_noise

_MAX_SUBJECT = 30
_MAX_ROWS = 5


def view(record: BisectRecord) -> Document:
    last = comparison.view(record["comparison"])
    a, b = record["comparison"]["a"], record["comparison"]["b"]
    steps = record["steps"]
    metric = next((step["metric"]["name"] for step in steps if step["metric"]), "speed")
    rows = [_step_row(step) for step in steps]
    changes = f"with the change in {metric_name(metric)} from the good commit"
    tables = _folded(f"steps, {changes}", rows)
    if record["outcome"] == "ambiguous":
        rows = [_commit_row(one, 2 * _MAX_SUBJECT) for one in record["candidates"]]
        tables = [*_folded("candidates, oldest first", rows), tables[-1].as_detail()]
    reasons = [step["reason"] for step in steps if step["reason"]]
    distance = counted(record["num_commits"], "commit")
    return Document(
        "Bisect",
        facts={
            "Good": _name(record["good"], 2 * _MAX_SUBJECT),
            "Bad": f"{_name(record['bad'], _MAX_SUBJECT)}, {distance} later",
            "Compared": f"{a['label']} (A) and {b['label']} (B)",
        },
        tables=[*tables, *(table.as_detail() for table in last.tables)],
        charts=last.charts,
        notes=[*reasons[:1], *map(Detail, reasons[1:])],
        warnings=[*record["warnings"], *fold_noise(last.warnings)],
        conclusion=f"{_answer(record)} {last.conclusion}",
    )


def _folded(title: str, rows: list[Row]) -> list[Table]:
    whole = Table.of(f"The {title}", rows)
    if len(rows) <= _MAX_ROWS:
        return [whole]
    return [
        Table.of(f"Last {_MAX_ROWS} of {len(rows)} {title}", rows[-_MAX_ROWS:]),
        whole.as_detail(),
    ]


def _answer(record: BisectRecord) -> str:
    if record["first_bad"]:
        return f"The first bad commit is {_name(record['first_bad'], 3 * _MAX_SUBJECT)}."
    if commits := [candidate["commit"][:7] for candidate in record["candidates"]]:
        return (
            f"The first bad commit is one of {len(commits)}, from {commits[0]} to {commits[-1]}; "
            "all but the last were skipped or undecided."
        )
    return f"Nothing to bisect. {record['refusal']}"


def _subject(commit: Commit | BisectStep, width: int) -> str:
    subject = commit["subject"]
    return subject if len(subject) <= width else subject[: width - 1] + "…"


def _name(commit: Commit, width: int) -> str:
    return f'{commit["commit"][:7]} "{_subject(commit, width)}"'


def _commit_row(commit: Commit | BisectStep, width: int) -> Row:
    return {"commit": commit["commit"][:7], "subject": _subject(commit, width)}


def _step_row(step: BisectStep) -> Row:
    row = _commit_row(step, _MAX_SUBJECT) | {"verdict": step["verdict"]}
    if metric := step["metric"]:
        row["change"] = change(metric["change"])
        row["low"] = change(metric["low"])
        row["high"] = change(metric["high"])
    return row
