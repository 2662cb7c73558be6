"""A workload: alone after --dry-run, or as part of a run."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Document, Table, count, number


def view(record: Record) -> Document:
    workload = record["workload"]
    sides = {"File": workload["source"], "This run": workload}
    sides = {name: side for name, side in sides.items() if side}
    lines = {
        "Requests": "requests",
        "Input tokens": "input_tokens",
        "Output tokens": "output_tokens",
        "Median input": "median_input",
        "Median output": "median_output",
        "Longest input": "longest_input",
        "Longest output": "longest_output",
    }
    rows: list[list[Cell]] = [
        [name, *(count(side[key]) for side in sides.values())] for name, key in lines.items()
    ]
    rows.append(["Arrivals span (s)", *(number(side["span_seconds"]) for side in sides.values())])
    facts = {
        "Model": record["model_id"],
        "Workload": summary(workload),
        "Fingerprint": workload["fingerprint"],
    }
    table = Table("Totals", ["", *sides], rows)
    return Document(
        "Workload, not run", facts, [table], notes=notes(workload), warnings=record["warnings"]
    )


def summary(workload: Record) -> str:
    def lengths(key: str) -> str:
        low, high = min(workload[key]), max(workload[key])
        return f"{low:,}" if low == high else f"{low:,}–{high:,}"

    options = workload["options"]
    parts = [
        f"{workload['requests']:,} × {lengths('input_lens')} in / {lengths('output_lens')} out"
    ]
    if source := workload["source"]:
        parts[0] += f" from {source['file']} ({source['format']})"
    if options["prefix_len"]:
        parts.append(f"{options['num_prefixes']} shared prefix(es) of {options['prefix_len']}")
    if options["request_rate"]:
        parts.append(
            f"{options['request_rate']:g} a second with burstiness {options['burstiness']:g}"
        )
    elif options["trace_times"]:
        parts.append(f"at the trace's times, over {workload['span_seconds']:,.1f} s")
    else:
        parts.append("all at once")
    if workload["max_concurrency"]:
        parts.append(f"at most {workload['max_concurrency']} open")
    return ", ".join(parts)


def notes(workload: Record) -> list[str]:
    found, total = list(workload["notes"]), workload["requests"]
    if scaled := workload["scaled_requests"]:
        found.append(
            f"Scaled {scaled:,} of {total:,} requests by {workload['options']['scale_lengths']:g}."
        )
    if clipped := workload["clipped_requests"]:
        found.append(f"Clipped {clipped:,} of {total:,} requests to the model's limit.")
    return found
