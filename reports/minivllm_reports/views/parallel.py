"""tune parallel, and the table of ranks that bench and profile show."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Document, Table, count, number, share, size

_SIZES = {
    "tensor": "tensor_parallel_size",
    "pipeline": "pipeline_parallel_size",
    "data": "data_parallel_size",
}


def rank_tables(ranks: list[Record]) -> list[Table]:
    rows: list[list[Cell]] = []
    for rank in ranks:
        times = [rank[f"{name}_seconds"] for name in ("compute", "collective", "bubble")]
        place, layers = f"{rank['address']} {rank['device']}", "{}–{}".format(*rank["layers"])
        memory = (
            size(rank["weight_bytes"]),
            size(rank["peak_gpu_memory_bytes"] or rank["peak_memory_bytes"]),
        )
        rows.append(
            [
                str(rank["rank"]),
                place,
                layers,
                *memory,
                *(share(one and one / sum(times)) for one in times),
            ]
        )
    columns = [
        "rank",
        "where",
        "layers",
        "weights",
        "peak memory",
        "computing",
        "collectives",
        "bubbles",
    ]
    tables = [Table("Ranks", columns, rows)] if ranks else []
    if names := list(dict.fromkeys(name for rank in ranks for name in rank["kernel_seconds"])):
        kernels: list[list[Cell]] = [
            [name, *(number(1000 * rank["kernel_seconds"].get(name, 0)) for rank in ranks)]
            for name in names
        ]
        tables.append(
            Table(
                "Kernels by rank (ms)", ["", *(f"rank {rank['rank']}" for rank in ranks)], kernels
            )
        )
    return tables


def tune_view(record: Record) -> Document:
    given = record["deployment"]
    facts = {
        "Model": record["model_id"],
        "Devices": f"{given['devices']} of {size(given['device_memory']).text}, taken to give "
        f"{given['tflops']:g} TFLOP/s and {given['memory_bandwidth']:g} GB/s each",
        "Links": "taken to give {link_bandwidth:g} GB/s after {link_latency:g} µs".format(**given),
        "Workload": f"{given['concurrency']} requests at once, "
        f"of {given['input_len']} tokens in and {given['output_len']} out",
    }
    rows: list[list[Cell]] = [
        [
            _name(row["options"]) + " (does not fit)" * (not row["fits"]),
            size(row["weight_bytes"]),
            count(row["kv_tokens"]),
            *(number(row[key]) for key in ("output_throughput", "ttft_ms", "tpot_ms")),
            share(row["link_share"]),
        ]
        for row in record["layouts"]
    ]
    columns = [
        "layout",
        "weights a device",
        "KV tokens",
        "output tok/s",
        "TTFT (ms)",
        "TPOT (ms)",
        "of decode on links",
    ]
    best = record["recommended"]
    return Document(
        "Parallel layouts (an estimate)",
        facts,
        [Table("Estimated, best first", columns, rows)],
        notes=[
            "Nothing was run. These follow from the rates above, and real ones will be slower. "
            "TTFT is of a prompt alone."
        ],
        conclusion=f"By estimate, try {_name(best)} first. Confirm it with `minivllm bench serve`."
        if best
        else "No layout fits. Add devices, or try --quantization.",
    )


def _name(options: Record) -> str:
    sizes = [f"{name} {options[key]}" for name, key in _SIZES.items() if options[key] > 1]
    experts = ", experts spread" if options["enable_expert_parallel"] else ""
    return (" × ".join(sizes) or "one device") + experts
