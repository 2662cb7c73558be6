"""What the report of a benchmark says about other engines."""

from collections.abc import Mapping

from minivllm.records.schemas.bench import BaselineResult, EngineResult, RepeatedRun
from minivllm_reports.document import Chart, Detail, Document, Quantity, Row, Series, Table
from minivllm_reports.quantities import counted, factor, number, percent, size

MIN_FIRST_TOKEN_AGREEMENT = 0.5
_SPEEDUP_NAMES = {
    "output_throughput": "output throughput",
    "mean_ttft_ms": "TTFT",
    "mean_tpot_ms": "TPOT",
}


def runs_by_engine(result: EngineResult, baselines: list[BaselineResult]) -> dict[str, RepeatedRun]:
    return {"minivllm": result, **{baseline["name"]: baseline for baseline in baselines}}


def add(document: Document, result: EngineResult, baselines: list[BaselineResult]) -> None:
    for baseline in baselines:
        name = baseline["name"]
        note = (
            f"{name} ({baseline['version']}) ran with {baseline['setting']}, "
            f"the fastest of {counted(len(baseline['trials']), 'setting')} tried."
        )
        document.notes.append(Detail(note))
        if isa := baseline.get("max_isa"):
            document.notes.append(f"{name} was held to {isa}.")
        document.warnings += [f"{name}: {text}" for text in _baseline_warnings(result, baseline)]
    runs = runs_by_engine(result, baselines)
    document.tables.insert(0, _speed_table(runs, baselines))
    details = [_speedup_table(baselines), _resource_table(runs), _roofline_table(baselines)]
    document.tables += [table.as_detail() for table in details]
    document.charts = [_throughput_chart(runs)]


def standing(baselines: list[BaselineResult]) -> str:
    """A clause that compares minivllm with the fastest peer."""
    fastest = max(baselines, key=lambda baseline: baseline["output_throughput"])
    speedup = _speedup(fastest)
    if speedup.value is None:
        return ""
    among = f", the fastest of {len(baselines)} peers" if len(baselines) > 1 else ""
    return f", which is {speedup.text} as fast as {fastest['name']}{among}"


def _speedup(baseline: BaselineResult) -> Quantity:
    ratio = baseline["speedup"].get("output_throughput")
    if not ratio:
        return factor(None)
    low, high = ratio["low"], ratio["high"]
    interval = "" if low is None or high is None else f" ({low:.2f}–{high:.2f})"
    return Quantity(ratio["value"], factor(ratio["value"]).text + interval)


def _speed_table(runs: Mapping[str, RepeatedRun], baselines: list[BaselineResult]) -> Table:
    speedups = {baseline["name"]: _speedup(baseline) for baseline in baselines}
    rows: list[Row] = [
        {
            "": name,
            "output tok/s": number(run["output_throughput"]),
            "TTFT (ms)": number(run["mean_ttft_ms"]),
            "TPOT (ms)": number(run["mean_tpot_ms"]),
            "speedup (95% CI)": speedups.get(name, ""),
        }
        for name, run in runs.items()
    ]
    caption = "TTFT is the mean time to the first token, and TPOT per later token."
    return Table.of("Peers", rows, caption)


def _resource_table(runs: Mapping[str, RepeatedRun]) -> Table:
    on_gpu = runs["minivllm"].get("peak_gpu_memory_bytes")
    rows: list[Row] = [
        {
            "engine": name,
            "cores used": number(run.get("cores_used")),
            "peak memory": size(
                run.get("peak_gpu_memory_bytes") if on_gpu else run.get("peak_memory_bytes")
            ),
        }
        for name, run in runs.items()
    ]
    return Table.of("Peers' cores and memory", rows)


def _roofline_table(baselines: list[BaselineResult]) -> Table:
    rows: list[Row] = [
        {
            "engine": baseline["name"],
            "until the last first token": percent(shares.get("first_tokens")),
            "whole run": percent(shares.get("run")),
        }
        for baseline in baselines
        if (shares := baseline.get("share_of_limit"))
    ]
    caption = "The shortest time that peak rates allow minivllm's steps, over the peer's time."
    return Table.of("Peers' share of the roofline", rows, caption)


def _speedup_table(baselines: list[BaselineResult]) -> Table:
    rows: list[Row] = [
        {
            "than": f"{baseline['name']}, {_SPEEDUP_NAMES.get(metric, metric)}",
            "ratio": factor(ratio["value"]),
            "95% CI low": factor(ratio["low"]),
            "high": factor(ratio["high"]),
        }
        for baseline in baselines
        for metric, ratio in baseline["speedup"].items()
    ]
    return Table.of("How many times faster minivllm is", rows)


def _baseline_warnings(result: EngineResult, baseline: BaselineResult) -> list[str]:
    warnings = list(baseline["warnings"])
    agreement = baseline["first_token_agreement"]
    # Dummy weights differ between engines, and a few prompts can disagree by chance.
    should_agree = result["options"].get("load_format") != "dummy" and result["num_prompts"] > 3
    if should_agree and agreement < MIN_FIRST_TOKEN_AGREEMENT:
        warnings.append(
            f"only {agreement:.0%} of its first tokens equal minivllm's. It may run another model."
        )
    if result["prefix_cache_hit_rate"] and not baseline["prefix_cache"]:
        warnings.append(
            "it ran with no prefix cache, and minivllm had hits. Try --no-enable-prefix-caching."
        )
    return warnings


def _throughput_chart(runs: Mapping[str, RepeatedRun]) -> Chart:
    bars = []
    for name, run in runs.items():
        speeds = [repeat["metrics"]["output_throughput"] for repeat in run["repeats"]]
        bars.append(Series(name, x=[], y=[run["output_throughput"], min(speeds), max(speeds)]))
    return Chart(
        "bars", "Output throughput, with the range of the repeats", "output tok/s", "", bars
    )
