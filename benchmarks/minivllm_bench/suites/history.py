"""`bench history`: where the metrics of like runs changed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from minivllm.errors import InputError
from minivllm.records.metrics import worse_sign
from minivllm.records.record import Record, new_record
from minivllm.utils.options import refuse_unknown
from minivllm_bench.stats import change_points
from minivllm_bench.stats.change_points import MIN_RUNS, Step
from minivllm_bench.stats.compare import GATED, METRICS
from minivllm_bench.stats.history_files import COUNTS, Files, Run, read_runs
from minivllm_bench.suites.history_flags import flags_of
from minivllm_bench.suites.history_groups import by_commit, by_time, group_runs

# Each further metric makes the test of all the others a little stricter.
DEFAULT_METRICS = (
    *GATED,
    *("request_goodput", "p99_ttft_ms", "p99_itl_ms", "peak_memory_bytes", "peak_gpu_memory_bytes"),
)


class Track(NamedTuple):
    """One metric on one machine. Runs on different machines are never compared."""

    metric: str
    machine: str
    indices: list[int]
    values: list[float]
    steps: list[Step]


def run_history(paths: Sequence[Path], order: str | None, metrics: Sequence[str] = ()) -> Record:
    files = read_runs(paths, [name for name in metrics if name in METRICS] or DEFAULT_METRICS)
    _check(files, order, metrics)
    record = new_record(
        "bench.history",
        change_points=[],
        machine_changes=[],
        groups=[],
        skipped=files.skipped,
        other_files=dict(files.others),
        warnings=[],
    )
    for name, runs in group_runs(files.runs).items():
        _add_group(record, name, runs, order, metrics)
    return record


def _check(files: Files, order: str | None, metrics: Sequence[str]) -> None:
    if not files.runs:
        cause = f" {files.skipped[0]['reason']}" if files.skipped else ""
        raise InputError(
            f"Found no run to follow.{cause} Give records of bench throughput, latency, serve, "
            "ab or counts, as --output-json writes them."
        )
    present = dict.fromkeys(name for run in files.runs for name in run.metrics)
    refuse_unknown(metrics, [*METRICS, *present], "metric")
    if absent := [name for name in metrics if name not in present]:
        raise InputError(f"No record has {absent[0]}. Leave it out of --metric.")
    if order == "commit" and (run := next((run for run in files.runs if not run.git), None)):
        raise InputError(f"{run.file} names no commit. Leave it out, or use --order time.")


def _add_group(
    record: Record, name: str, runs: list[Run], order: str | None, metrics: Sequence[str]
) -> None:
    order = order or ("commit" if all(run.git for run in runs) else "time")
    runs = by_commit(runs) if order == "commit" else by_time(runs)
    values = _values(runs, metrics)
    tracks = _tracks(runs, values)
    needed = 2 if runs[0].kind == COUNTS else MIN_RUNS
    judged = {index for track in tracks if len(track.indices) >= needed for index in track.indices}
    record["groups"].append(
        {
            "name": name,
            "kind": runs[0].kind,
            "model_id": runs[-1].model,
            "flags": flags_of(runs[-1]),
            "order": order,
            "runs": [_describe(run, one) for run, one in zip(runs, values, strict=True)],
            "judged_runs": len(judged),
            "levels": [level for track in tracks for level in _levels(track)],
        }
    )
    record["change_points"] += [{"group": name} | point for point in _points(runs, tracks)]
    record["machine_changes"] += [
        {"group": name, "index": index, "before": before.machine, "after": after.machine}
        for index, (before, after) in enumerate(pairwise(runs), 1)
        if before.machine != after.machine
    ]
    longest = max((len(track.values) for track in tracks), default=needed)
    if longest < needed:
        record["warnings"].append(
            f"Too few runs to judge {name}: {longest} on one machine, and it takes {needed}."
        )


def _describe(run: Run, metrics: dict[str, float]) -> Record:
    return {
        "file": run.file,
        "created": run.created.isoformat(timespec="seconds"),
        "commit": run.git.get("commit"),
        "dirty": run.git.get("dirty", False),
        "machine": run.machine,
        "metrics": metrics,
    }


def _values(runs: Sequence[Run], wanted: Sequence[str]) -> list[dict[str, float]]:
    """The metrics of each run."""
    values: list[dict[str, float]] = [{} for _ in runs]
    for name in dict.fromkeys(name for run in runs for name in run.metrics):
        if wanted and name not in wanted:
            continue
        # Repeats that are the same in every record were copied, so only the headline can tell.
        is_copied = len({run.metrics[name] for run in runs if name in run.metrics}) == 1 < len(runs)
        for run, one in zip(runs, values, strict=True):
            if name in run.metrics or "." in name:  # A kernel that never ran has no counts.
                one[name] = (run.headline if is_copied else run.metrics).get(name, 0)
    return values


def _tracks(runs: Sequence[Run], values: Sequence[dict[str, float]]) -> list[Track]:
    indices = defaultdict(list)
    for index, (run, metrics) in enumerate(zip(runs, values, strict=True)):
        for name in metrics:
            indices[name, run.machine].append(index)
    tracks = []
    for (name, machine), own in indices.items():
        series = [values[index][name] for index in own]
        if runs[0].kind == COUNTS:
            steps = change_points.exact_steps(own, series)
        else:
            steps = change_points.noisy_steps(own, series, num_series=len(indices))
        tracks.append(Track(name, machine, own, series, steps))
    change_points.align([track.steps for track in tracks])
    return tracks


def _levels(track: Track) -> Iterator[Record]:
    steps = track.steps
    edges = [track.indices[0], *(step.index for step in steps), track.indices[-1] + 1]
    values = [steps[0].before, *(step.after for step in steps)] if steps else [median(track.values)]
    for (start, stop), value in zip(pairwise(edges), values, strict=True):
        place = {"start": start, "stop": stop}
        yield {"metric": track.metric, "machine": track.machine, **place, "value": value}


def _points(runs: Sequence[Run], tracks: Sequence[Track]) -> list[Record]:
    """A change that several machines show is one point, with the figures of the most used."""
    points: dict[tuple[int, str, bool], Record] = {}
    for track in sorted(tracks, key=lambda track: -len(track.indices)):
        for step in track.steps:
            is_better = worse_sign(track.metric) * (step.after - step.before) < 0
            point = {"metric": track.metric, "verdict": "better" if is_better else "worse"}
            points.setdefault((step.index, track.metric, is_better), point | _point(runs, step))
    return sorted(points.values(), key=lambda point: point["index"])


def _point(runs: Sequence[Run], step: Step) -> Record:
    before, after = runs[step.index - 1], runs[step.index]
    return {
        "index": step.index,
        "change": step.after / step.before - 1 if step.before else None,
        "before": step.before,
        "after": step.after,
        "commit_before": before.git.get("commit"),
        "commit_after": after.git.get("commit"),
        "good": runs[step.places[0] - 1].git.get("commit"),
        "bad": runs[step.places[-1]].git.get("commit"),
        "versions": {
            package: [version, after.versions[package]]
            for package, version in before.versions.items()
            if package != "build" and after.versions.get(package, version) != version
        },
    }
