"""Records as JUnit XML: a suite for each record, and a test case for each thing that it judges."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from minivllm.errors import InputError
from minivllm.records.metrics import metric_name
from minivllm.records.schemas.bench import AbRecord, CompareRecord
from minivllm.records.schemas.bisect import BisectRecord
from minivllm.records.schemas.diagnostics import DoctorRecord, ProfileRecord, VerifyRecord
from minivllm.records.schemas.memdiff import MemdiffRecord
from minivllm.records.schemas.tune import SimulatedResult
from minivllm_reports.document import visible
from minivllm_reports.quantities import change, metric_value
from minivllm_reports.terminal import plain_text
from minivllm_reports.views import view

# An undecided gate fails no build, and must not look like a pass.
_ELEMENTS = {"failed": "failure", "refused": "error", "undecided": "skipped"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error"}
_NOT_XML = re.compile("[\ufffe\uffff]")  # `visible` spells out the others.


class Case(NamedTuple):
    name: str
    outcome: str
    message: str = ""


def junit(records: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Each record comes with the name of its file."""
    root = ElementTree.Element("testsuites", name="minivllm")
    root.extend([_suite(name, record) for name, record in records])
    _count(root, _COUNTS)
    ElementTree.indent(root)
    # In ASCII, the declaration holds whatever the encoding of standard output.
    body = ElementTree.tostring(root, encoding="us-ascii").decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _suite(file: str, record: Mapping[str, Any]) -> ElementTree.Element:
    kind = record["kind"]
    cases = list(_CASES[kind](record)) if kind in _CASES else []
    if not cases:
        raise InputError(
            f"{file} is a {kind} record with no gate, so it has no JUnit tests. Give one of bench "
            "ab, compare or bisect, verify, doctor, profile --leak-check, tune --check, or "
            "memdiff with a limit."
        )
    document = view(record, file)
    suite = ElementTree.Element("testsuite", name=_text(f"{kind}: {file}"))
    for name, outcome, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=kind, name=_text(name))
        if outcome in _ELEMENTS:
            summary = _text(message or document.conclusion)
            result = ElementTree.SubElement(case, _ELEMENTS[outcome], message=summary)
            result.text = _text(f"{message}\n{document.conclusion}".strip())
    ElementTree.SubElement(suite, "system-out").text = _text(plain_text(document))
    _count(suite, _COUNTS | {"skipped": "skipped"})
    return suite


def _count(element: ElementTree.Element, tags: Mapping[str, str]) -> None:
    for attribute, tag in tags.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", visible(text))


def _comparison_cases(record: CompareRecord | AbRecord) -> Iterator[Case]:
    if record["outcome"] == "refused":
        yield Case("comparable", "refused")
        return
    # A comparison of counts has no requests that could fail, and no intervals.
    if failed := record["b"].get("failed"):
        yield Case("requests", "failed", f"{failed:g} request(s) failed in B.")
    limit = f"{100 * record['max_regression']:g}%"
    for metric in record["metrics"]:
        if not metric["gate"]:
            continue
        key = metric["name"]
        amount = (
            f"from {metric_value(key, metric['a']).text} to {metric_value(key, metric['b']).text}"
        )
        if metric["change"] is not None:
            amount += f", by {change(metric['change']).text}"
        if metric.get("low") is not None and record.get("compared") != "counts":
            amount += f" ({change(metric['low']).text} to {change(metric['high']).text})"
        message = f"{metric_name(key)} went {amount}. The limit is {limit}."
        yield Case(key, metric["gate"], message)


def _bisect_cases(record: BisectRecord) -> Iterator[Case]:
    yield Case("first bad commit", "refused" if record["outcome"] == "refused" else "failed")


def _memdiff_cases(record: MemdiffRecord) -> Iterator[Case]:
    for gate in record["gates"]:
        outcome = gate.get("outcome") or record["outcome"] or "passed"
        yield Case(gate.get("metric", "memory"), outcome, gate["reason"])


def _profile_cases(record: ProfileRecord) -> Iterator[Case]:
    if leak_check := record.get("leak_check"):
        reasons = " ".join(gate["reason"] for gate in leak_check["gates"])
        yield Case("leak check", leak_check["outcome"] or "passed", reasons)


def _verify_cases(record: VerifyRecord) -> Iterator[Case]:
    yield Case(record["model_id"], "failed" if record["failures"] else "passed")


def _doctor_cases(record: DoctorRecord) -> Iterator[Case]:
    problems = [one for one in record["findings"] if one["severity"] == "problem"]
    message = " ".join(f"{problem['what']} {problem['fix']}" for problem in problems)
    yield Case("no problems", "failed" if problems else "passed", message)
    for check in record["kernels"]:
        name = f"{check['operation']} in {check['dtype']}"
        problem = "does not run" if check["error"] is None else "differs from the reference"
        yield Case(name, "passed" if check["passed"] else "failed", f"{name} {problem}.")


def _tune_cases(record: SimulatedResult) -> Iterator[Case]:
    if outcome := record.get("outcome"):
        yield Case("max regret" if "max_regret" in record else "objectives", outcome)


_CASES: dict[str, Any] = {
    "bench.ab": _comparison_cases,
    "bench.compare": _comparison_cases,
    "bench.bisect": _bisect_cases,
    "memdiff": _memdiff_cases,
    "profile": _profile_cases,
    "verify": _verify_cases,
    "doctor": _doctor_cases,
    "tune.block-size": _tune_cases,
    "tune.scheduler": _tune_cases,
    "tune.cache": _tune_cases,
}
