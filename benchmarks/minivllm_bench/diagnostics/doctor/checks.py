"""Runs doctor's checks in order, skipping those that an earlier failure rules out."""

from collections.abc import Iterator

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.diagnostics.doctor import machine
from minivllm_bench.diagnostics.doctor.findings import Finding, from_error, problem, warning
from minivllm_bench.harness.worker_process import WorkerProcess

_WORKER_CLASS = "minivllm_bench.diagnostics.doctor.engine_checks:EngineChecks"
_MACHINE_OPTIONS = {"device", "backend", "threads", "compile"}
_KERNEL_FIXES = {
    "cpu": "Reinstall minivllm. Until then, set MINIVLLM_CPU_ISA=portable or --backend reference.",
    "triton": "Install the Triton that your torch requires. Until then, use --backend reference.",
    "reference": "Reinstall torch, and on a GPU check the driver.",
}


def run_checks(config: EngineConfig, with_model: bool) -> Record:
    facts: Record = {"backend": None, "kernels": [], "model": None, "extensions": []}
    facts["machine"] = machine.describe()
    findings = [*machine.check_packages(), *machine.check_cpu(facts["machine"], config)]
    if not with_model and (unchecked := sorted(config.changes().keys() - _MACHINE_OPTIONS)):
        what = f"With no model, these options are not checked: {', '.join(unchecked)}."
        findings.append(warning(what, "Add --model."))
    with WorkerProcess("minivllm", _WORKER_CLASS) as worker:
        findings += _check_engine(worker, config, with_model, facts)
    healthy = all(finding["severity"] != "problem" for finding in findings)
    return new_record("doctor", healthy=healthy, findings=findings, versions=versions(), **facts)


def _check_engine(
    worker: WorkerProcess, config: EngineConfig, with_model: bool, facts: Record
) -> Iterator[Finding]:
    """Adds what the worker learns to `facts`."""
    unmeasured = None
    try:
        if with_model:
            worker.call("process", options=config.changes())
    except InputError as error:  # A later check may name the cause better.
        unmeasured = from_error(error)
    try:
        facts["machine"] |= worker.call("libraries")
    except InputError as error:
        what = f"torch or transformers does not load: {from_error(error)['what']}"
        yield problem(what, "Reinstall both in a fresh virtual environment.")
        return
    facts["extensions"] = worker.call("extensions")
    yield from (from_error(row["error"]) for row in facts["extensions"] if row["error"])
    yield from machine.check_gpu(facts["machine"])

    try:
        facts["backend"], findings = worker.call("backend", options=config.changes())
        yield from findings
        if with_model:
            facts["model"], findings = worker.call("fit")
            yield from findings
            if unmeasured:
                yield unmeasured
    except InputError as error:
        yield from_error(error)
    if facts["backend"]:
        yield from _check_kernels(worker, facts)


def _check_kernels(worker: WorkerProcess, facts: Record) -> Iterator[Finding]:
    fix = _KERNEL_FIXES.get(facts["backend"]["name"], "Fix the extension, or drop --backend.")
    try:
        with progress("Checking the kernels", unit="dtypes") as report:
            facts["kernels"] = worker.call("kernels", report)
    except InputError as error:
        yield problem(f"The kernels crashed: {from_error(error)['what']}", fix)
    if failed := [row for row in facts["kernels"] if not row["passed"]]:
        names = ", ".join(dict.fromkeys(row["operation"] for row in failed))
        cause = next((f" ({row['failure']})" for row in failed if row["failure"]), "")
        yield problem(f"These kernels disagree with the reference: {names}{cause}.", fix)
