"""Resident memory and its parts, in the reports of `memdiff`, `profile` and `doctor`."""

from minivllm.records.schemas.memdiff import MemdiffRecord
from minivllm.records.schemas.resident import PeakPrediction, ProfileMemory, ResidentMemory
from minivllm.snapshots.resident_parts import RESIDENT_PARTS
from minivllm.utils.units import format_size
from minivllm_reports.document import Detail, Document, Row, Table
from minivllm_reports.quantities import percent, size, size_change

_NOT_KNOWN = "Resident memory is not known: it is measured only on Linux"
_MIN_BYTES = 1 << 20  # Allocators and threads' stacks move a process by about this much.
_MIN_UNSEEN_GROWTH = 4 << 20
_MIN_UNSEEN_SHARE = 0.1
_PREDICTED_PARTS = {
    "process": "Python, its libraries and the tokenizer",
    "weights": "Weights and RoPE tables",
    "kv_pool": "KV pool, full",
    "activations": "Activations and logits",
}


def add_to_memdiff(document: Document, record: MemdiffRecord) -> None:
    sentences = [document.conclusion]
    before, after = record["before"].get("resident"), record["after"].get("resident")
    if before and after:
        sentence = _growth_sentence(record, before, after)
        table = _growth_table(before, after)
        # Where the sites tell the whole story, they alone are shown.
        is_gated = any(gate.get("metric") == "resident_bytes" for gate in record["gates"])
        sentences.insert(len(sentences) if record["gates"] else 0, sentence)
        document.tables.insert(0, table if sentence or is_gated else table.as_detail())
        document.warnings = [*document.warnings, *_unseen_growth(record, before, after)]
    elif record["before"].get("on_cpu") or record["after"].get("on_cpu"):
        document.notes.append(Detail(f"{_NOT_KNOWN}, and older snapshots lack it."))
    if after:
        document.tables.append(_scratch_table(before, after, record["top"]))
    document.conclusion = " ".join(filter(None, [*_oom_sentences(record), *sentences]))


def _growth(before: ResidentMemory, after: ResidentMemory) -> dict[str, int]:
    return {
        name: after["parts"].get(name, 0) - before["parts"].get(name, 0) for name in RESIDENT_PARTS
    }


def _growth_sentence(record: MemdiffRecord, before: ResidentMemory, after: ResidentMemory) -> str:
    """Empty if the allocated bytes say the same."""
    total = after["total_bytes"] - before["total_bytes"]
    sentence = f"Resident memory is {format_size(after['total_bytes'])} ({size_change(total).text})"
    name, delta = max(_growth(before, after).items(), key=lambda item: item[1])
    if delta >= _MIN_UNSEEN_GROWTH:
        sentence += f', and "{RESIDENT_PARTS[name]}" grew most ({size_change(delta).text})'
    if after["untouched_bytes"] > _MIN_UNSEEN_SHARE * after["total_bytes"]:
        untouched = format_size(after["untouched_bytes"])
        return (
            f"{sentence}. The figures that follow also count {untouched} that is not touched yet."
        )
    in_sites = max(0, record["delta"]["allocated_bytes"], record["delta"]["peak_bytes"] or 0)
    return f"{sentence}." if total - 2 * in_sites >= _MIN_UNSEEN_GROWTH else ""


def _growth_table(before: ResidentMemory, after: ResidentMemory) -> Table:
    def row(name: str, old: int, new: int) -> Row:
        return {"": name, "before": size(old), "after": size(new), "change": size_change(new - old)}

    sizes = {
        label: (before["parts"].get(name, 0), after["parts"].get(name, 0))
        for name, label in RESIDENT_PARTS.items()
    }
    rows = [row(label, *pair) for label, pair in sizes.items() if any(pair)]
    rows.append(row("Total", before["total_bytes"], after["total_bytes"]))
    return Table.of("Resident memory", rows, _untouched_caption(after))


def _untouched_caption(resident: ResidentMemory) -> str:
    if resident["untouched_bytes"] < _MIN_BYTES:
        return ""
    text = f"Another {format_size(resident['untouched_bytes'])} is allocated but takes no memory"
    if resident["kv_reserved_bytes"]:
        return f"{text} yet. The KV pool reserves {format_size(resident['kv_reserved_bytes'])}."
    return f"{text} yet."


def _unseen_growth(
    record: MemdiffRecord, before: ResidentMemory, after: ResidentMemory
) -> list[str]:
    """Names the parts that grew where no site shows it, and the option that would."""
    total = after["total_bytes"] - before["total_bytes"]
    floor = max(_MIN_UNSEEN_GROWTH, _MIN_UNSEEN_SHARE * total)
    growth = {name: delta for name, delta in _growth(before, after).items() if delta >= floor}
    warnings = []
    if "rest" in growth:
        advice = (
            "--native does not see it either: it may be threads' stacks, or an older block's pages."
            if after["native"]
            else "Record with --native (native=True) to see allocations inside C libraries."
        )
        warnings.append(f"{format_size(growth['rest'])} of the growth is unexplained. {advice}")
    in_sites = record["delta"]["allocated_bytes"] - _growth(before, after)["tensors"]
    if "python" in growth and in_sites < growth["python"] / 2:
        warnings.append(
            f"Python and NumPy grew by {format_size(growth['python'])}, more than the sites show. "
            "Record with --python-heap (python_heap=True) to see its lines."
        )
    return warnings


def _scratch_table(before: ResidentMemory | None, after: ResidentMemory, top: int) -> Table:
    blocks = before.get("scratch", []) if before else []
    earlier = {block["site"]: block["size_bytes"] for block in blocks}
    rows: list[Row] = [
        {
            "site": block["site"],
            "before": size(earlier.get(block["site"])),
            "after": size(block["size_bytes"]),
        }
        for block in after.get("scratch", [])[:top]
    ]
    caption = "The largest block that each site has taken and freed again. It is in no total."
    table = Table.of("Scratch memory of operations and C libraries", rows, caption)
    has_grown = any(block not in blocks for block in after.get("scratch", []))
    is_large = any(block["size_bytes"] >= _MIN_BYTES for block in after.get("scratch", []))
    return table if has_grown or is_large else table.as_detail()


def _oom_sentences(record: MemdiffRecord) -> list[str]:
    """Explains the last failure of the last snapshot that has one."""
    for snapshot in (record["after"], *reversed(record["between"]), record["before"]):
        for failure in reversed(snapshot["out_of_memory"]):
            if "cause" not in failure:
                return []
            figures = [
                f"{format_size(failure.get('live_bytes', 0))} was live",
                f"{format_size(failure.get('kept_free_bytes', 0))} free inside the allocator",
            ]
            if failure["size_bytes"]:
                figures.insert(0, f"it asked for {format_size(failure['size_bytes'])}")
            reason = f"because of {failure['cause']}: {', '.join(figures)}"
            return [f"{snapshot['file']} ran out of memory {reason}."]
    return []


def add_to_profile(document: Document, memory: ProfileMemory) -> None:
    if gpu_peak := memory["gpu_peak_bytes"]:
        weights, pool = memory["gpu_weight_bytes"], memory["gpu_kv_bytes"]
        document.facts["Peak GPU memory"] = (
            f"{format_size(gpu_peak)}: {format_size(weights)} of weights, {format_size(pool)} of "
            f"KV pool, {format_size(max(0, gpu_peak - weights - pool))} of activations and graphs"
        )
    resident = memory["resident"]
    if not resident:
        document.notes.append(f"{_NOT_KNOWN}.")
        return
    peak = resident["peak_bytes"]
    sizes = {label: resident["parts"].get(name, 0) for name, label in RESIDENT_PARTS.items()}
    sizes["Given back before the end"] = peak - resident["total_bytes"]
    ranked = sorted(sizes.items(), key=lambda item: -item[1])
    rows: list[Row] = [
        {"": label, "size": size(value), "share": percent(value / (peak or 1))}
        for label, value in ranked
        if value
    ]
    document.facts["Peak memory"] = f"{format_size(peak)} resident"
    if (loading := memory["loading_peak_bytes"] or 0) > peak:
        document.facts["Peak memory"] += f", and {format_size(loading)} while the model loaded"
    document.tables.append(Table.of("Peak memory", rows, _untouched_caption(resident)))


def add_to_doctor(document: Document, prediction: PeakPrediction) -> None:
    figures = {label: prediction["parts"].get(name) for name, label in _PREDICTED_PARTS.items()}
    figures |= {
        "Peak": prediction["peak_bytes"],
        "While the model loads": prediction["loading_bytes"],
        "Before any KV is touched": prediction["started_bytes"],
    }
    caption = "The peak is with the KV pool full, and steps as large as the options allow."
    column = {label: size(value) for label, value in figures.items()}
    table = Table.of_columns("Resident memory, predicted", {"size": column}, caption)
    is_model = [table.title.startswith("Model") for table in document.tables]
    document.tables.insert(is_model.index(True) + 1, table)
    document.conclusion += f" Its memory peaks at about {format_size(prediction['peak_bytes'])}."
