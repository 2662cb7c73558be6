"""The report of `bench --dry-run`, and what other reports say of their workload."""

from itertools import pairwise

from minivllm.records.schemas.bench import WorkloadRecord
from minivllm.records.schemas.common import WorkloadInfo, WorkloadLengths
from minivllm_reports.document import Detail, Document, Quantity, Table
from minivllm_reports.quantities import count, counted, number
from minivllm_reports.views.common import at_commit, code_facts


def view(record: WorkloadRecord) -> Document:
    workload = record["workload"]
    facts = {
        "Model": at_commit(record["model_id"], record.get("revision")),
        "Workload": summary(workload),
        "Fingerprint": Detail(workload["fingerprint"]),
        **code_facts(record),
    }
    columns = {"File": _totals(workload["source"])} if workload["source"] else {}
    columns["This run"] = _totals(workload)
    table = Table.of_columns("Totals", columns)
    requests = counted(workload["requests"], "request")
    if "sessions" in workload:
        requests += f" in {counted(workload['sessions'], 'session')}"
    conclusion = (
        f"This would send {requests}, with "
        f"{workload['input_tokens']:,} tokens in and {workload['output_tokens']:,} out; "
        "nothing was run."
    )
    return Document(
        "Workload, not run",
        facts,
        [table],
        notes=notes(workload),
        warnings=record["warnings"],
        conclusion=conclusion,
    )


def _totals(lengths: WorkloadLengths) -> dict[str, Quantity]:
    return {
        **({"Sessions": count(lengths["sessions"])} if "sessions" in lengths else {}),
        "Requests": count(lengths["requests"]),
        "Input tokens": count(lengths["input_tokens"]),
        "Output tokens": count(lengths["output_tokens"]),
        "Median input (tokens)": count(lengths["median_input"]),
        "Median output (tokens)": count(lengths["median_output"]),
        "Longest input (tokens)": count(lengths["longest_input"]),
        "Longest output (tokens)": count(lengths["longest_output"]),
        "Arrivals span (s)": number(lengths["span_seconds"]),
    }


def summary(workload: WorkloadInfo) -> str:
    options = workload["options"]
    inputs = _range(workload["input_lens"])
    outputs = _range(workload["output_lens"])
    clauses = [
        f"{counted(workload['requests'], 'request')} of {inputs} tokens in and {outputs} out"
    ]
    if "turns" in workload:
        clauses.insert(0, _sessions(workload))
    if source := workload["source"]:
        clauses.append(f"from {source['file']} ({source['format']})")
    if prefix_len := options["prefix_len"]:
        clauses.append(f"{options['num_prefixes']} shared prefix(es) of {prefix_len} tokens")
    if rate := options["request_rate"]:
        pace = f"{round(rate, 2) or rate:g} {rate_unit(workload)}"
        clauses.append(f"{pace} with burstiness {float(options['burstiness']):g}")
    elif options["trace_times"]:
        clauses.append(f"at the trace's times, over {workload['span_seconds'] or 0:,.1f} s")
    else:
        clauses.append("all at once")
    if workload["max_concurrency"]:
        clauses.append(f"at most {workload['max_concurrency']} in flight")
    return ", ".join(clauses)


def rate_unit(workload: WorkloadInfo) -> str:
    return "sessions/s" if "sessions" in workload else "req/s"


def _sessions(workload: WorkloadInfo) -> str:
    turns = workload["turns"]
    sizes = [turn + 1 for turn, after in pairwise([*turns, 0]) if not after]
    words = f"{counted(len(sizes), 'session')} of {_range(sizes)} turn(s)"
    waits = [
        wait for turn, wait in zip(turns, workload.get("think_times", ()), strict=False) if turn
    ]
    if any(waits):
        ends = dict.fromkeys(f"{round(wait, 2) or wait:g}" for wait in (min(waits), max(waits)))
        words += f" with {'–'.join(ends)} s between them"
    return words


def _range(lengths: list[int]) -> str:
    low, high = min(lengths), max(lengths)
    return f"{low:,}" if low == high else f"{low:,}–{high:,}"


def notes(workload: WorkloadInfo) -> list[str]:
    sentences = list(workload["notes"])
    total = workload["requests"]
    if num_scaled := workload["scaled_requests"]:
        scale = workload["options"]["scale_lengths"]
        sentences.append(f"Scaled {num_scaled:,} of {total:,} requests by {scale:g}.")
    if num_clipped := workload["clipped_requests"]:
        sentences.append(f"Clipped {num_clipped:,} of {total:,} requests to the context length.")
    return sentences
