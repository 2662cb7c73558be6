"""The report of `tune parallel`."""

from minivllm.records.schemas.tune import LayoutEstimate, ParallelRecord, ParallelSettings
from minivllm_reports.document import Document, Row, Table
from minivllm_reports.quantities import count, number, percent, size
from minivllm_reports.views.common import at_commit


def view(record: ParallelRecord) -> Document:
    setup = record["deployment"]
    facts = {
        "Model": at_commit(record["model_id"], record.get("revision")),
        "Devices": f"{setup['devices']} of {size(setup['device_memory']).text}, each assumed to "
        f"reach {setup['tflops']:g} TFLOP/s and {setup['memory_bandwidth']:g} GB/s",
        "Links": f"assumed to carry {setup['link_bandwidth']:g} GB/s, "
        f"with a latency of {setup['link_latency']:g} µs",
        "Workload": f"{setup['concurrency']} requests at once, "
        f"of {setup['input_len']} tokens in and {setup['output_len']} out",
    }
    if turns := setup.get("turns"):
        think_time = sum(setup.get("think_time") or ()) / 2
        facts["Workload"] = (
            f"{setup['concurrency']} sessions at once, of {'–'.join(map(str, sorted(set(turns))))} "
            f"turns of {setup['input_len']} new tokens and {setup['output_len']} out, "
            f"{think_time:g} s apart"
        )
    rows = [_row(layout) for layout in record["layouts"]]
    caption = "TTFT is that of a prompt alone. Communication is a share of a decode step's time."
    conclusion = "No layout fits. Add devices, or try --quantization."
    if best := record["recommended"]:
        conclusion = f"Try {_name(best)} first. Confirm the estimate with `minivllm bench serve`."
    return Document(
        "Parallel layouts (an estimate)",
        facts,
        tables=[Table.of("Estimated, best first", rows, caption)],
        notes=["Nothing was run. The figures follow from the rates above; real runs are slower."],
        conclusion=conclusion,
    )


def _row(layout: LayoutEstimate) -> Row:
    name = _name(layout["options"])
    return {
        "layout": name if layout["fits"] else f"{name} (does not fit)",
        "weights per device": size(layout["weight_bytes"]),
        "KV tokens": count(layout["kv_tokens"]),
        "output tok/s": number(layout["output_throughput"]),
        "TTFT (ms)": number(layout["ttft_ms"]),
        "TPOT (ms)": number(layout["tpot_ms"]),
        "communication": percent(layout["link_share"]),
    }


def _name(options: ParallelSettings) -> str:
    degrees = {
        "tensor": options["tensor_parallel_size"],
        "pipeline": options["pipeline_parallel_size"],
        "data": options["data_parallel_size"],
    }
    name = " × ".join(f"{way} parallel {degree}" for way, degree in degrees.items() if degree > 1)
    if options["enable_expert_parallel"]:
        name += ", expert parallel"
    return name or "one device"
