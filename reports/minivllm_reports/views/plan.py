"""The report of `minivllm plan`."""

from minivllm.records.schemas.plan import PlanCandidate, PlanChoice, PlanRecord
from minivllm.records.schemas.tune import CostModelSource
from minivllm_reports.document import (
    Chart,
    Detail,
    Document,
    Highlight,
    Mark,
    Row,
    Series,
    Table,
    frontier,
)
from minivllm_reports.quantities import count, counted, number, percent, size
from minivllm_reports.views.common import at_commit

MAX_PLOTTED_MISS = 5  # Times the objective. An overloaded candidate would flatten the others.
MAX_LABELS = 10


def view(record: PlanRecord) -> Document:
    workload, best = record["workload"], record["recommended"]
    span = record["span_seconds"]
    duration = f"{span / 60:,.0f} min" if span >= 120 else f"{number(span).text} s"
    sessions = f" of {counted(workload['sessions'], 'session')}" if "sessions" in workload else ""
    facts = {
        "Model": at_commit(record["model_id"], record.get("revision")),
        "Workload": f"{workload['source']}: {counted(workload['requests'], 'request')}{sessions} "
        f"in {duration}, or {number(workload['requests'] / span).text} requests a second",
        "Tokens": Detail(f"{workload['input_tokens']:,} in and {workload['output_tokens']:,} out"),
    }
    for name, costs in record["cost_models"].items():
        facts[name if len(record["cost_models"]) > 1 else "Cost model"] = _machine(costs)
    notes = [*_sample_notes(record), *record["notes"], *workload["notes"]]
    if clipped := workload["clipped_requests"]:
        notes.append(f"Clipped {counted(clipped, 'request')} to the context length.")
    percentile = f"p{100 * record['attainment']:g}"
    caption = f"Attainment is the share that meets every objective. Latencies are {percentile}."
    if best:
        caption = f"* is recommended. {caption}"
        facts |= _choice_facts(best)
        notes.append("This is a simulation. Confirm it with `minivllm bench serve`.")
    every_row = [_row(record, candidate) for candidate in record["candidates"]]
    return Document(
        "Plan",
        facts,
        tables=[
            Table.of("Simulated", [_row(record, each) for each in _nearest(record)], caption),
            Table.of("Every candidate", every_row).as_detail(),
        ],
        charts=_charts(record),
        notes=notes,
        warnings=record["warnings"],
        conclusion=_conclusion(record),
        headlines=_headlines(best) if best else {},
    )


def _conclusion(record: PlanRecord) -> str:
    if not (best := record["recommended"]):
        return " ".join(["Nothing is recommended.", *(miss["reason"] for miss in record["unmet"])])
    limits = " and ".join(
        f"{name.upper()} {ms:,g} ms" for name, ms in record["objectives_ms"].items()
    )
    replicas = counted(best["replicas"], "replica")
    if len(record["cost_models"]) > 1:
        replicas += f" of {best['cost_model']}"
    return (
        f"Deploy {replicas}: {percent(best['attainment']).text} of requests meet {limits} "
        f"({100 * record['attainment']:g}% must), with headroom for {_headroom(best)} more load."
    )


def _headroom(best: PlanChoice) -> str:
    if best["headroom"] < 0.02:
        return "under 2%"
    return f"{'at least ' if best['headroom_is_lower_bound'] else ''}{best['headroom']:,.0%}"


def _headlines(best: PlanChoice) -> dict[str, str]:
    headlines = {
        "Replicas": count(best["replicas"]).text,
        "Attainment": percent(best["attainment"]).text,
        "Headroom": _headroom(best),
    }
    if cost := best["cost_per_million_tokens"]:
        headlines["Cost of a million tokens"] = number(cost).text
    return headlines


def _choice_facts(best: PlanChoice) -> dict[str, str]:
    options = best["options"] | {"kv_cache_memory": size(best["kv_cache_memory"]).text}
    options.pop("model", None)
    facts = {"Options": ", ".join(f"{name} {value}" for name, value in options.items())}
    if best["cost_per_hour"]:
        facts["Cost"] = (
            f"{number(best['cost_per_hour']).text} an hour; "
            f"{number(best['cost_per_million_tokens']).text} for a million tokens in and out, or "
            f"{number(best['cost_per_million_output_tokens']).text} for a million out"
        )
    if best["prefix_cache_hit_rate"]:
        facts["Prefix hits"] = f"{percent(best['prefix_cache_hit_rate']).text} of prompt tokens"
    return facts


def _machine(costs: CostModelSource) -> str:
    if costs["source"] == "assumed":
        return "assumed, for one small CPU to a replica; run without --no-measure to fit one"
    if costs["hardware"] is None:
        return f"{costs['source']}, which names no machine"
    machine = costs["hardware"]["gpu"] or costs["hardware"]["cpu"]
    return f"each replica is the {costs['setting']} on {machine}"


def _sample_notes(record: PlanRecord) -> list[str]:
    sample, total = record["sample"], record["workload"]["requests"]
    parts = []
    if sample["traffic_share"] < 1:
        share = number(100 * sample["traffic_share"]).text
        parts.append(f"{share}% of the traffic on {counted(sample['replicas'], 'replica')}")
    if sample["time_share"] < 1:
        share = number(100 * sample["time_share"]).text
        parts.append(f"{sample['windows']} windows that cover {share}% of the time")
    if sample["block_size"]:
        parts.append(f"in KV blocks of {sample['block_size']} tokens")
    if not parts and sample["replicas"] < max(each["replicas"] for each in _nearest(record)) / 2:
        return [
            Detail("Candidates of many replicas were sampled: fewer ran, at the same load each.")
        ]
    if not parts:
        return []
    return [
        f"Planned by sampling {sample['requests']:,} of {total:,} requests: {', '.join(parts)}. "
        "--sample N|all simulates more."
    ]


def _is_recommended(record: PlanRecord, candidate: PlanCandidate) -> bool:
    best = record["recommended"]
    return best is not None and all(best.get(key) == value for key, value in candidate.items())


def _best(record: PlanRecord) -> PlanCandidate:
    return record["recommended"] or max(record["candidates"], key=lambda each: each["attainment"])


def _best_at_each_count(record: PlanRecord) -> list[PlanCandidate]:
    def merit(candidate: PlanCandidate) -> tuple[bool, float]:
        return _is_recommended(record, candidate), candidate["attainment"]

    ranked = sorted(record["candidates"], key=merit)
    best = {(each["cost_model"], each["replicas"]): each for each in ranked}
    return [best[key] for key in sorted(best)]


def _nearest(record: PlanRecord) -> list[PlanCandidate]:
    """A few counts on each side of the answer, and the answer for each other cost model."""
    best = _best(record)
    rows = []
    for name in record["cost_models"]:
        counts = [each for each in _best_at_each_count(record) if each["cost_model"] == name]
        passing = [each for each in counts if each["attainment"] >= record["attainment"] - 1e-9]
        if name != best["cost_model"]:
            rows += passing[:1] or counts[-1:]
            continue
        rows += [each for each in counts if each["replicas"] == best["replicas"]]
        for factor in (0.9, 0.99, 1.1, 1.25, 1.5):
            side = [
                each for each in counts if (each["replicas"] - best["replicas"]) * (factor - 1) > 0
            ]
            side.sort(key=lambda each: abs(each["replicas"] - factor * best["replicas"]))
            rows += [each for each in side[:1] if each not in rows]
    return sorted(rows, key=lambda each: (each["cost_model"], each["replicas"]))


def _row(record: PlanRecord, candidate: PlanCandidate) -> Row:
    star = " *" if _is_recommended(record, candidate) else ""
    row: Row = {"replicas": f"{candidate['replicas']:,}{star}"}
    if len(record["cost_models"]) > 1:
        row["cost model"] = candidate["cost_model"]
    row |= {
        "token budget": count(candidate["max_num_batched_tokens"]),
        "seqs": count(candidate["max_num_seqs"]),
        "KV pool": size(candidate["kv_cache_memory"]),
        "attainment": percent(candidate["attainment"]),
    }
    for name in record["objectives_ms"]:
        row[f"{name.upper()} ms"] = number(candidate["latency_ms"].get(name))
    if candidate["cost_per_hour"]:
        row["cost/M tokens"] = number(candidate["cost_per_million_tokens"])
    return row


def _charts(record: PlanRecord) -> list[Chart]:
    """One for each objective. The one that is missed most comes first."""
    met = _best(record)["attainment_by_objective"]
    candidates = [each for each in _best_at_each_count(record) if each["latency_ms"]]
    names = sorted(record["objectives_ms"], key=lambda name: met.get(name, 0)) if candidates else []
    return [_chart(record, candidates, name).as_detail() for name in names]


def _chart(record: PlanRecord, candidates: list[PlanCandidate], name: str) -> Chart:
    best, objective = record["recommended"], record["objectives_ms"][name]

    def point(candidate: PlanCandidate) -> tuple[float, float]:
        cost = candidate["cost_per_million_tokens"] or candidate["replicas"]
        return cost, candidate["latency_ms"].get(name, 0)

    if best:
        candidates = [each for each in candidates if each["replicas"] <= 3 * best["replicas"] + 1]
        misses = [point(each)[1] for each in candidates if each["replicas"] < best["replicas"]]
        ceiling = max(MAX_PLOTTED_MISS * objective, min(misses, default=0))
        candidates = [each for each in candidates if point(each)[1] <= ceiling]
    series = []
    labelled = candidates if len(candidates) <= MAX_LABELS else _nearest(record)
    for variant in record["cost_models"]:
        if own := [each for each in candidates if each["cost_model"] == variant]:
            labels = [
                f"{each['replicas']:,}: {percent(each['attainment']).text}"
                if each in labelled and not _is_recommended(record, each)
                else ""
                for each in own
            ]
            x, y = zip(*map(point, own), strict=True)
            series.append(Series(variant, x, y, labels))
    highlights = []
    if best:
        label = f"recommended, {best['replicas']:,}: {percent(best['attainment']).text}"
        highlights.append(Highlight(*point(best), label))
    has_price = candidates[0]["cost_per_hour"]
    return Chart(
        "dots",
        f"{name.upper()} against {'cost' if has_price else 'replicas'} (replicas: attainment)",
        "cost of a million tokens" if has_price else "replicas",
        f"p{100 * record['attainment']:g} {name.upper()} (ms)",
        series,
        marks=[Mark("y", objective, f"objective: {objective:,g} ms")],
        log_x=not best,
        from_zero=False,
        frontier=frontier(map(point, candidates)),
        highlights=highlights,
    )
