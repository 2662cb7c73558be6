"""Facts that several kinds of record state alike."""

from minivllm.records.record import Record
from minivllm.utils.units import format_size
from minivllm_reports.document import number

_SHOWN_OPTIONS = (
    "block_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "seed",
)


def titled(title: str, record: Record) -> str:
    return f"{title}: {record['label']}" if record.get("label") else title


def engine_facts(record: Record) -> dict[str, str]:
    options = record["options"]
    if not options:  # Someone else's server.
        return {
            "Model": record["model_id"],
            "Server": f"{record['base_url']} ({record['setting']})",
        }
    weights = "dummy " * (options.get("load_format") == "dummy") + (
        options.get("quantization") or options["dtype"]
    )
    facts = {
        "Model": f"{record['model_id']} ({weights} weights, {options['kv_cache_dtype']} KV)",
        "Engine": record["setting"],
    }
    if "max_num_seqs" in options:
        facts["Options"] = ", ".join(f"{key} {options[key]}" for key in _SHOWN_OPTIONS)
    if machine := record.get("hardware"):
        memory = format_size(machine["memory_bytes"])
        host = f"{machine['cpu']}, {machine['usable_cores']} cores, {memory}"
        facts["Machine"] = f"{machine['gpu']}; {host}" if machine["gpu"] else host
    return facts


def limits_fact(limits: Record) -> str:
    bandwidth, rate = (
        number(limits[key] / 1e9).text for key in ("bytes_per_second", "flops_per_second")
    )
    return f"{bandwidth} GB/s and {rate} GFLOP/s, by {limits['method']}"
