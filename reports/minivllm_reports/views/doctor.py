"""doctor."""

from minivllm.records.record import Record
from minivllm.utils.units import format_size
from minivllm_reports.document import Cell, Document, Figure, Table, count, size


def view(record: Record) -> Document:
    machine, backend, findings = record["machine"], record["backend"], record["findings"]
    facts = {
        "Versions": ", ".join(f"{name} {value}" for name, value in record["versions"].items()),
        "CPU": f"{machine['cpu']}, {machine['system']}",
        "Features": " ".join(machine["cpu_features"]) or "not known",
        "Cores": _cores(machine),
        "Memory": _memory(machine),
        "GPU": _gpus(machine),
        "Back end": "{name} on {device} ({kernels}), because {why}".format(**backend)
        if backend
        else "none can run",
    }
    tables = [_kernels(record["kernels"])] if record["kernels"] else []
    tables += [_model(record["model"])] if record["model"] else []
    if extensions := record["extensions"]:
        listed = [
            [one["group"], one["name"], one["package"], "BROKEN" if one["error"] else "ok"]
            for one in extensions
        ]
        tables.append(Table("Extensions", ["", "name", "package", "state"], listed))
    if findings:
        rows = [[one["severity"], one["what"], one["fix"]] for one in findings]
        tables.append(Table("Findings", ["", "what", "fix"], rows))
    problems = sum(one["severity"] == "problem" for one in findings)
    conclusion = f"{problems} problem(s) found." if problems else "Nothing is broken."
    if model := record["model"]:
        fits = (
            f"fits, with {model['kv_tokens']:,} tokens of KV" if model["fits"] else "does not fit"
        )
        if not model["fits"] and model["most_kv_tokens"]:
            fits = "fits, but not with this KV pool"
        conclusion += f" The model {fits}."
    return Document("Doctor", facts, tables, conclusion=conclusion)


def _cores(machine: Record) -> str:
    quota, mask = machine["container_cores"], machine["affinity_cores"]
    parts = [f"{machine['physical_cores']} physical, {machine['logical_cores']} logical"]
    parts += [f"{mask} in the affinity mask"] if mask else []
    parts.append(f"a container quota of {quota:g}" if quota else "no container quota")
    return f"{machine['usable_cores']} usable ({', '.join(parts)})"


def _memory(machine: Record) -> str:
    limit = machine["container_memory_bytes"]
    return (
        f"{format_size(machine['available_memory_bytes'])} usable of "
        f"{format_size(machine['memory_bytes'])} "
        + (f"(a container limit of {format_size(limit)})" if limit else "(no container limit)")
    )


def _gpus(machine: Record) -> str:
    cards = [
        f"{card['name']} ({format_size(card['memory_bytes'])}, capability {card['capability']})"
        for card in machine.get("gpus", [])
    ]
    driver = machine["driver"] and f"driver {machine['driver']}"
    runtime = machine.get("gpu_runtime") and f"torch built for {machine['gpu_runtime']}"
    return "; ".join(filter(None, [*(cards or ["none"]), driver, runtime]))


def _kernels(checks: list[Record]) -> Table:
    rows: dict[str, list[Cell]] = {}
    for check in checks:
        error = "failed to run" if check["error"] is None else f"{check['error']:.0e}"
        text = f"{error.replace('0e+00', '0')} {'ok' if check['passed'] else 'WRONG'}"
        rows.setdefault(check["operation"], [check["operation"]]).append(
            Figure(check["error"], text)
        )
    dtypes = dict.fromkeys(check["dtype"] for check in checks)
    return Table(
        "Kernels: relative error against the reference", ["", *dtypes], list(rows.values())
    )


def _model(model: Record) -> Table:
    rows: list[list[Cell]] = [
        ["Free memory", size(model["free_bytes"])],
        [f"Weights ({model['dtype']})", size(model["weight_bytes"])],
        ["A full step (estimated)", size(model["step_bytes"])],
        ["KV for each token", size(model["kv_bytes_per_token"])],
        ["KV tokens with these options", count(model["kv_tokens"])],
        ["KV tokens in all the free memory", count(model["most_kv_tokens"])],
        ["Longest sequence", count(model["max_model_len"])],
    ]
    return Table(f"Model: {model['model_id']}", ["", "value"], rows)
