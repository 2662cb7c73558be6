"""What reports add for a workload of sessions."""

from collections.abc import Mapping, Sequence
from statistics import median

from minivllm.records.schemas.common import TurnMetrics
from minivllm_reports.document import Chart, Row, Series, Table
from minivllm_reports.quantities import count, number, percent

_MAX_TURNS_SHOWN = 5


def turn_tables(turns: Sequence[TurnMetrics], caption: str = "") -> list[Table]:
    rows: list[Row] = [
        {
            "turn": count(turn["turn"]),
            "requests": count(turn["completed"]),
            "mean prompt (tokens)": count(round(turn["total_input_tokens"] / turn["completed"])),
            "hit rate": percent(turn["prefix_cache_hit_rate"]),
            "median TTFT (ms)": number(turn["median_ttft_ms"]),
            "p90 TTFT (ms)": number(turn["p90_ttft_ms"]),
        }
        for turn in turns
    ]
    return _for_one_screen(rows, caption)


def side_by_side(runs: Mapping[str, Sequence[TurnMetrics]]) -> list[Table]:
    rows: dict[int, Row] = {}
    for name, turns in runs.items():
        for turn in turns:
            row = rows.setdefault(turn["turn"], {"turn": count(turn["turn"])})
            row[f"{name} TTFT (ms)"] = number(turn["median_ttft_ms"])
            row[f"{name} hit rate"] = percent(turn["prefix_cache_hit_rate"])
    return _for_one_screen(list(rows.values()), "TTFT is the median.")


def _for_one_screen(rows: list[Row], caption: str = "") -> list[Table]:
    whole = Table.of("By turn", rows, caption)
    if len(rows) <= _MAX_TURNS_SHOWN:
        return [whole] if rows else []
    shown = [*rows[: _MAX_TURNS_SHOWN - 1], rows[-1]]
    title = f"By turn: the first {len(shown) - 1} and the last"
    return [Table.of(title, shown, caption), whole.as_detail()]


def turn_charts(runs: Mapping[str, Sequence[TurnMetrics]]) -> list[Chart]:
    ttfts, hit_rates = [], []
    for name, turns in runs.items():
        numbers = [turn["turn"] for turn in turns]
        ttfts.append(Series(name, numbers, [turn["median_ttft_ms"] for turn in turns]))
        hit_rates.append(
            Series(name, numbers, [100 * turn["prefix_cache_hit_rate"] for turn in turns])
        )
    return [
        Chart("lines", "TTFT by turn", "turn", "median TTFT (ms)", ttfts).as_detail(),
        Chart("lines", "Hit rate by turn", "turn", "% of prompt tokens", hit_rates).as_detail(),
    ]


def session_time(seconds: Sequence[float | None]) -> str:
    finished = [one for one in seconds if one is not None]
    if not finished:
        return "none finished"
    middle, longest = number(median(finished)).text, number(max(finished)).text
    return f"median {middle} s, longest {longest} s, think times included"
