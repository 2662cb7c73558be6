"""The report of `tune cache`."""

from typing import Literal

from minivllm.records.schemas.tune_cache import CacheFigures, CacheRecord, CacheSetting
from minivllm.utils.units import format_size
from minivllm_reports.document import Chart, Detail, Document, Highlight, Mark, Row, Series, Table
from minivllm_reports.quantities import count, number, percent, size
from minivllm_reports.views.tune import cost_model_fact, tune_document

_NEARLY_ALL = 0.99


def view(record: CacheRecord) -> Document:
    document = tune_document("Prefix cache", record)
    replay = f"one request at a time, in blocks of {record['block_size']} tokens"
    document.facts["Replay"] = Detail(replay)
    document.tables = [_sizes_table(record), *(table.as_detail() for table in document.tables)]
    document.charts = [_hit_chart(record), *(chart.as_detail() for chart in document.charts)]
    if "present" not in record:  # The first release chose only a policy.
        chosen = record["recommended"]
        document.conclusion = f"Recommended: eviction policy {chosen['eviction_policy']}. "
        document.conclusion += chosen.get("reason", "")
        return document

    costs, limits = record["cost_model"], record["limits"]
    assumed = "assumed for a small CPU; --measure fits one"
    document.facts["Cost model"] = cost_model_fact(costs) if costs["hardware"] else assumed
    document.facts["Limits"] = (
        f"--max-pool {format_size(limits['pool_bytes'])}, "
        f"--max-swap {format_size(limits['swap_bytes'])}"
    )
    if not _is_flat(record):
        document.facts["Hits by pool"] = _hits_by_pool(record)
    document.tables[0] = document.tables[0].as_detail()
    document.tables[:0] = _settings_tables(record)
    document.charts.insert(1, _ttft_chart(record))
    document.conclusion = _conclusion(record)
    if ceiling := record["unbounded"]["hit_rate"]:
        enough = (p for p in record["lru_curve"] if p["hit_rate"] >= _NEARLY_ALL * ceiling)
        if point := next(enough, None):
            document.notes.append(
                f"With lru, {format_size(point['bytes'])} gets {_NEARLY_ALL:.0%} of all possible "
                "hits. Running requests need room besides."
            )
    return document


def _is_flat(record: CacheRecord) -> bool:
    rates = {rate for cache in record["sizes"] for rate in cache["hit_rates"].values()}
    return rates == {record["unbounded"]["hit_rate"]}


def _hits_by_pool(record: CacheRecord) -> str:
    policy = record["recommended"]["eviction_policy"]
    points = (
        f"{cache['hit_rates'][policy]:.1%} at {format_size(cache['bytes'])}"
        for cache in record["sizes"]
    )
    return f"{', '.join(points)} ({policy}, no swap)"


def _name(setting: CacheSetting) -> str:
    swap = setting["swap_space"] * 2**30
    with_swap = f" with {format_size(swap)} of swap" if swap else ""
    pool = format_size(setting["kv_cache_memory"])
    return f"a pool of {pool}{with_swap} and {setting['eviction_policy']} eviction"


def _is_kept(record: CacheRecord) -> bool:
    keys = ("eviction_policy", "kv_cache_memory", "swap_space")
    return all(record["present"].get(key) == record["recommended"].get(key) for key in keys)


def _conclusion(record: CacheRecord) -> str:
    chosen = record["recommended"]
    sentence = f"{'Keep' if _is_kept(record) else 'Recommended:'} {_name(chosen)}. "
    sentence += chosen["reason"]
    limit = record["ttft_objective_ms"]
    if limit is not None:
        sentence += f" {chosen['attainment']:.1%} of requests would meet a TTFT of {limit:g} ms."
    if not record["outcome"]:
        return sentence
    if _is_kept(record):  # The reason gives the regret already.
        limit_text = f"{100 * record['max_regret']:g}%"
        return f"The check {record['outcome']}, with a limit of {limit_text}. {sentence}"
    return (
        f"The check {record['outcome']}: mean TTFT is an estimated {record['regret']:.1%} above "
        f"the best cache's, and the limit is {100 * record['max_regret']:g}%. {sentence}"
    )


def _settings(record: CacheRecord) -> dict[str, CacheSetting]:
    if "present" not in record:
        return {}
    if _is_kept(record):
        return {"now (keep)": record["present"]}
    return {"now": record["present"], "recommended": record["recommended"]}


def _settings_tables(record: CacheRecord) -> list[Table]:
    settings = _settings(record)
    has_swap = any(setting["swap_space"] for setting in settings.values())
    has_changes = record["unbounded"]["misses"]["prefix_changed"]
    hides_changes = record["workload"]["format"] == "Mooncake" and not has_changes
    rows: dict[str, Row] = {}
    for name, setting in settings.items():
        rows[name] = {"": name, "policy": setting["eviction_policy"]}
        rows[name]["pool"] = size(setting["kv_cache_memory"])
        if has_swap:
            rows[name]["swap"] = size(setting["swap_space"] * 2**30)
    details = []
    figures: dict[str, CacheFigures] = {**settings, "unbounded": record["unbounded"]}
    for name, of in figures.items():
        row, misses = rows.setdefault(name, {"": name}), of["misses"]
        row["hits"] = percent(of["hit_rate"])
        row["first seen"] = percent(misses["first_seen"])
        row["evicted"] = percent(misses["evicted"])
        if "no_state" in misses:
            row["no state"] = percent(misses["no_state"])
        if not hides_changes:
            row["changed"] = percent(misses["prefix_changed"])
        row["TTFT ms"] = number(of["mean_ttft_ms"])
        detail: Row = {"": name, "median TTFT ms": number(of["median_ttft_ms"])}
        detail["p90 TTFT ms"] = number(of["p90_ttft_ms"])
        if of["attainment"] is not None:
            detail["met objective"] = percent(of["attainment"])
        details.append(
            detail | ({"hits from swap": percent(of["swap_hit_rate"])} if has_swap else {})
        )
    changed = "Changed is text that was seen before, after another prefix."
    if hides_changes:
        changed = "In this trace, a prefix that changed looks first seen."
    caption = f"Shares are of prompt tokens. {changed} TTFT is an estimated mean, with no queue."
    return [
        Table.of("Cache", list(rows.values()), caption),
        Table.of("TTFT and swap", details).as_detail(),
    ]


def _sizes_table(record: CacheRecord) -> Table:
    policy = record["recommended"]["eviction_policy"]
    ttft = f"TTFT ms, {policy}"
    rows: list[Row] = []
    for cache in record["sizes"]:
        row: Row = {"pool": size(cache["bytes"]), "tokens": count(cache["tokens"])}
        row |= {name: percent(rate) for name, rate in cache["hit_rates"].items()}
        if "mean_ttft_ms" in cache:
            row[ttft] = number(cache["mean_ttft_ms"][policy])
        rows.append(row)
    if "present" not in record:
        unbounded = record["unbounded"]
        ceiling = dict.fromkeys(record["sizes"][0]["hit_rates"], percent(unbounded["hit_rate"]))
        rows.append({"pool": "unbounded", "tokens": count(unbounded["tokens"]), **ceiling})
    return Table.of("Hit rate by eviction policy, with no swap", rows)


def _unit(record: CacheRecord) -> tuple[str, int]:
    return ("GiB", 2**30) if record["sizes"][-1]["bytes"] >= 2**30 else ("MiB", 2**20)


def _total_bytes(setting: CacheSetting) -> float:
    return setting["kv_cache_memory"] + setting["swap_space"] * 2**30


def _chart(
    record: CacheRecord,
    title: str,
    y_label: str,
    curves: dict[str, list[tuple[float, float]]],
    marks: list[Mark],
    heights: dict[str, float],
    whole: str = "",
) -> Chart:
    """`curves` have points of bytes and a figure, and `heights` that figure for each setting.

    Only the curve named `whole` is known between its points.
    """
    unit, scale = _unit(record)
    series = [
        Series(
            name, [x / scale for x, _ in points], [y for _, y in points], is_dotted=name != whole
        )
        for name, points in curves.items()
    ]
    highlights = [
        Highlight(_total_bytes(setting) / scale, heights[name], name)
        for name, setting in _settings(record).items()
    ]
    x_label = f"pool and swap ({unit})"
    return Chart("lines", title, x_label, y_label, series, marks, log_x=True, highlights=highlights)


def _hit_chart(record: CacheRecord) -> Chart:
    curves = {
        name: [(cache["bytes"], 100 * cache["hit_rates"][name]) for cache in record["sizes"]]
        for name in record["sizes"][0]["hit_rates"]
    }
    if curve := record.get("lru_curve"):
        points = [(point["bytes"], 100 * point["hit_rate"]) for point in curve]
        curves["lru"] = sorted(points + curves.get("lru", []))
    marks = [Mark("y", 100 * record["unbounded"]["hit_rate"], "unbounded")]
    heights = {name: 100 * setting["hit_rate"] for name, setting in _settings(record).items()}
    title, whole = "Hit rate against size", "lru" if curve else ""
    return _chart(record, title, "% of prompt tokens", curves, marks, heights, whole)


def _ttft_chart(record: CacheRecord) -> Chart:
    """An objective is for each request, so the tail is drawn beside it, and not the mean."""
    limit = record["ttft_objective_ms"]
    key: Literal["mean_ttft_ms", "p90_ttft_ms"] = "mean_ttft_ms" if limit is None else "p90_ttft_ms"
    curves = {
        name: [(cache["bytes"], cache[key][name]) for cache in record["sizes"]]
        for name in record["sizes"][0]["hit_rates"]
    }
    marks = [] if limit is None else [Mark("y", limit, f"objective, {limit:g} ms")]
    heights = {name: setting[key] for name, setting in _settings(record).items()}
    y_label = f"{key.removesuffix('_ttft_ms')} TTFT (ms)"
    return _chart(record, "Estimated TTFT on an idle engine", y_label, curves, marks, heights)
