"""The report of `bench bisect`."""

from minivllm.records.schemas.bisect import BisectRecord, BisectStep, Commit
from minivllm_reports.document import Document, Row, Table
from minivllm_reports.quantities import change, counted
from minivllm_reports.views import comparison

_MAX_SUBJECT = 40


def view(record: BisectRecord) -> Document:
    last = comparison.view(record["comparison"])
    a, b = record["comparison"]["a"], record["comparison"]["b"]
    steps = record["steps"]
    metric = next((step["metric"]["name"] for step in steps if step["metric"]), "speed")
    caption = f"The change in {comparison.metric_name(metric)} from the good commit."
    tables = [Table.of("Steps", [_step_row(step) for step in steps], caption)]
    if record["outcome"] == "ambiguous":
        rows = [[one["commit"][:7], one["subject"]] for one in record["candidates"]]
        tables.insert(0, Table("Candidates, oldest first", ["commit", "subject"], rows))
    return Document(
        "Bisect",
        facts={
            "Good": _name(record["good"]),
            "Bad": f"{_name(record['bad'])}, {counted(record['num_commits'], 'commit')} later",
            "Compared": f"{a['label']} (A) and {b['label']} (B)",
        },
        tables=[*tables, *(table.as_detail() for table in last.tables)],
        charts=last.charts,
        notes=[step["reason"] for step in steps if step["reason"]],
        warnings=[*record["warnings"], *last.warnings],
        conclusion=f"{_answer(record)} {last.conclusion}",
    )


def _answer(record: BisectRecord) -> str:
    if record["first_bad"]:
        return f"The first bad commit is {_name(record['first_bad'])}."
    if commits := [candidate["commit"][:7] for candidate in record["candidates"]]:
        return (
            f"The first bad commit is one of {len(commits)}, from {commits[0]} to {commits[-1]}; "
            "all but the last were skipped or undecided."
        )
    return f"Nothing to bisect. {record['refusal']}"


def _name(commit: Commit) -> str:
    return f'{commit["commit"][:7]} "{commit["subject"]}"'


def _step_row(step: BisectStep) -> Row:
    subject = step["subject"]
    if len(subject) > _MAX_SUBJECT:
        subject = subject[: _MAX_SUBJECT - 1] + "…"
    row: Row = {"commit": step["commit"][:7], "subject": subject, "verdict": step["verdict"]}
    if metric := step["metric"]:
        row["change"] = change(metric["change"])
        row["low"] = change(metric["low"])
        row["high"] = change(metric["high"])
    return row
