"""Runs every check that still makes sense, and gathers the findings."""

from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.diagnostics.doctor.findings import Finding, from_error, problem, warning
from minivllm_bench.diagnostics.doctor.machine import (
    describe_machine,
    machine_findings,
    package_findings,
)
from minivllm_bench.harness.worker_process import WorkerProcess


def examine(config: EngineConfig, with_model: bool) -> Record:
    machine = describe_machine()
    findings = package_findings() + machine_findings(machine, config)
    facts: dict[str, Any] = {"backend": None, "kernels": [], "model": None, "extensions": []}
    with WorkerProcess(
        "minivllm", "minivllm_bench.diagnostics.doctor.engine_checks:EngineChecks"
    ) as worker:
        try:
            machine |= worker.call("libraries")
        except ValueError as error:
            what = f"torch or transformers does not load: {from_error(str(error))['what']}"
            findings.append(problem(what, "Reinstall both in a fresh virtual environment."))
        else:
            facts["extensions"] = worker.call("extensions")
            findings += [from_error(one["error"]) for one in facts["extensions"] if one["error"]]
            findings += _gpu_findings(machine)
            findings += _examine_engine(worker, config, with_model, facts)
    return new_record(
        "doctor",
        healthy=all(finding["severity"] != "problem" for finding in findings),
        findings=findings,
        versions=versions(),
        machine=machine,
        **facts,
    )


def _gpu_findings(machine: dict[str, Any]) -> list[Finding]:
    if not machine["driver"] or machine["gpus"]:
        return []
    what = f"The NVIDIA driver {machine['driver']} is installed, and torch sees no GPU."
    if not machine["gpu_runtime"]:
        return [warning(what, "This torch is a CPU build. Install one for CUDA.")]
    runtime = machine["gpu_runtime"]
    return [warning(what, f"Check CUDA_VISIBLE_DEVICES, and that the driver supports {runtime}.")]


def _examine_engine(
    worker: WorkerProcess, config: EngineConfig, with_model: bool, facts: dict[str, Any]
) -> list[Finding]:
    try:
        facts["backend"], findings = worker.call("backend", options=config.changes())
    except ValueError as error:
        return [from_error(str(error))]
    if with_model:
        try:
            facts["model"], found = worker.call("fit")
            findings += found
        except ValueError as error:
            findings.append(from_error(str(error)))

    fix = _KERNEL_FIXES.get(facts["backend"]["name"], "Mend the extension, or drop --backend.")
    try:
        with progress("Checking the kernels") as report:
            facts["kernels"] = worker.call("kernels", report)
    except ValueError as error:
        return [*findings, problem(f"The kernels crashed: {from_error(str(error))['what']}", fix)]
    if failed := [row for row in facts["kernels"] if not row["passed"]]:
        names = ", ".join(dict.fromkeys(row["operation"] for row in failed))
        cause = next((f" ({row['failure']})" for row in failed if row["failure"]), "")
        findings.append(problem(f"These kernels disagree with the reference: {names}{cause}.", fix))
    return findings


_KERNEL_FIXES = {
    "cpu": "Reinstall minivllm. Until then, set MINIVLLM_CPU_ISA=portable or --backend reference.",
    "triton": "Install the Triton that your torch requires. Until then, use --backend reference.",
    "reference": "Reinstall torch, and on a GPU check the driver.",
}
