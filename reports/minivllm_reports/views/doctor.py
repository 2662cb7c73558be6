"""The report of `doctor`."""

from minivllm.records.schemas.diagnostics import DoctorRecord, KernelCheck, MachineInfo, ModelFit
from minivllm.utils.units import format_size
from minivllm_reports.document import Document, Quantity, Row, Table
from minivllm_reports.quantities import count, size
from minivllm_reports.views import resident
from minivllm_reports.views.common import at_commit


def view(record: DoctorRecord) -> Document:
    machine = record["machine"]
    facts = {
        "Versions": ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
        "CPU": f"{machine['cpu']}, {machine['system']}",
        "Features": " ".join(machine["cpu_features"]) or "not known",
        "Cores": _cores(machine),
        "Memory": _memory(machine),
        "GPU": _gpus(machine),
        "Back end": "none can run",
    }
    if backend := record["backend"]:
        chosen = f"{backend['name']} on {backend['device']} ({backend['kernels']})"
        facts["Back end"] = f"{chosen}, because {backend['why']}"
    extensions = [
        {
            "group": extension["group"],
            "name": extension["name"],
            "package": extension["package"],
            "state": "BROKEN" if extension["error"] else "ok",
        }
        for extension in record["extensions"]
    ]
    findings = [
        {"severity": finding["severity"], "what": finding["what"], "fix": finding["fix"]}
        for finding in record["findings"]
    ]
    num_problems = sum(finding["severity"] == "problem" for finding in findings)
    conclusion = f"{num_problems} problem(s) found." if num_problems else "Nothing is broken."
    tables = [_kernel_table(record["kernels"])]
    if model := record["model"]:
        tables.append(_model_table(model))
        conclusion += f" {_fit_verdict(model)}"
    tables += [Table.of("Extensions", extensions), Table.of("Findings", findings)]
    document = Document("Doctor", facts, tables, conclusion=conclusion)
    if model and (prediction := model.get("predicted_memory")):
        resident.add_to_doctor(document, prediction)
    return document


def _cores(machine: MachineInfo) -> str:
    details = [f"{machine['physical_cores']} physical, {machine['logical_cores']} logical"]
    if machine["affinity_cores"]:
        details.append(f"{machine['affinity_cores']} in the affinity mask")
    quota = machine["container_cores"]
    details.append(f"a container quota of {quota:g}" if quota else "no container quota")
    return f"{machine['usable_cores']} usable ({', '.join(details)})"


def _memory(machine: MachineInfo) -> str:
    limit = machine["container_memory_bytes"]
    container = f"a container limit of {format_size(limit)}" if limit else "no container limit"
    available = format_size(machine["available_memory_bytes"])
    return f"{available} usable of {format_size(machine['memory_bytes'])} ({container})"


def _gpus(machine: MachineInfo) -> str:
    details = [
        f"{gpu['name']} ({format_size(gpu['memory_bytes'])}, capability {gpu['capability']})"
        for gpu in machine.get("gpus", [])
    ] or ["none"]
    if machine["driver"]:
        details.append(f"driver {machine['driver']}")
    if runtime := machine.get("gpu_runtime"):
        details.append(f"torch built for {runtime}")
    return "; ".join(details)


def _kernel_table(checks: list[KernelCheck]) -> Table:
    rows: dict[str, Row] = {}
    for check in checks:
        error = check["error"]
        text = "failed to run" if error is None else f"{error:.0e}".replace("0e+00", "0")
        row = rows.setdefault(check["operation"], {"operation": check["operation"]})
        row[check["dtype"]] = Quantity(error, f"{text} {'ok' if check['passed'] else 'WRONG'}")
    return Table.of("Kernels: relative error against the reference", list(rows.values()))


def _model_table(model: ModelFit) -> Table:
    figures = {
        "Free memory": size(model["free_bytes"]),
        f"Weights ({model['dtype']})": size(model["weight_bytes"]),
        "Activations of a full step (estimated)": size(model["step_bytes"]),
        "KV for each token": size(model["kv_bytes_per_token"]),
        "KV tokens with these options": count(model["kv_tokens"]),
        "KV tokens in all the free memory": count(model["most_kv_tokens"]),
        "Context length (tokens)": count(model["max_model_len"]),
    }
    if state_bytes := model.get("state_bytes"):
        figures["Recurrent state for each request"] = size(state_bytes)
        figures["Short requests that the pool holds at once"] = count(
            model.get("most_requests") or 0
        )
    name = at_commit(model["model_id"], model.get("revision"))
    return Table.of_columns(f"Model: {name}", {"value": figures})


def _fit_verdict(model: ModelFit) -> str:
    if most := model.get("most_requests"):
        tokens = f"{model['kv_tokens']:,} tokens of KV"
        return f"The model fits, with {tokens}, or the recurrent states of {most:,} requests."
    if model["fits"]:
        return f"The model fits, with {model['kv_tokens']:,} tokens of KV."
    if model["most_kv_tokens"]:
        return "The model fits, but not with this KV pool."
    return "The model does not fit."
