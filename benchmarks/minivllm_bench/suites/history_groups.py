"""Which runs are alike, and in what order they stand."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm_bench.stats.history_files import Run

_DEFAULTS = {option.name: option.default for option in fields(EngineConfig)}
# These change by themselves between like runs, or say only where something is kept.
_IGNORED = {
    *("model", "revision", "length_history", "swap_dir", "ray_address", "worker_timeout"),
    *("num_kv_blocks", "kv_cache_memory", "gpu_memory_utilization", "kv_store_timeout"),
    *("runner", "convert"),  # They follow the model and the workload.
}
# If unset, these follow the machine. So they part runs only where one machine has several values.
_BY_MACHINE = (
    *("isa", "threads", "arithmetic", "kv_cache_dtype"),
    *("max_model_len", "max_num_batched_tokens"),
)


def group_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Like runs, by a name that tells their group from the others. The largest is first."""
    groups = _split(runs, lambda run: sorted(_facts(run).items()))
    for option in _BY_MACHINE:
        groups = [part for group in groups for part in _split_by_option(group, option)]
    groups.sort(key=len, reverse=True)

    named: dict[str, list[Run]] = {}
    for alike in _by_title(groups):
        facts = [_facts(group[0]) | _machine_options(group[0]) for group in alike]
        keys = dict.fromkeys(key for one in facts for key in one)
        differing = [key for key in keys if any(one.get(key) != facts[0].get(key) for one in facts)]
        if len(differing) > 1:  # The fingerprint says only that something differs.
            differing = [key for key in differing if key != "fingerprint"]
        for group, one in zip(alike, facts, strict=True):
            details = [f"{key}={one.get(key, _DEFAULTS.get(key))}" for key in differing]
            name = ", ".join([_title(group[0]), *details])
            named[f"{name} ({len(named) + 1})" if name in named else name] = group
    return dict(sorted(named.items(), key=lambda item: -len(item[1])))


def _split(runs: Iterable[Run], key: Callable[[Run], object]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[repr(key(run))].append(run)
    return list(groups.values())


def _by_title(groups: Iterable[list[Run]]) -> Iterable[list[list[Run]]]:
    by_title = defaultdict(list)
    for group in groups:
        by_title[_title(group[0])].append(group)
    return by_title.values()


def _split_by_option(runs: list[Run], option: str) -> list[list[Run]]:
    settings = {(run.machine, repr(run.options.get(option))) for run in runs}
    if len(settings) == len({run.machine for run in runs}):
        return [runs]
    return _split(runs, lambda run: run.options.get(option))


def _title(run: Run) -> str:
    return f"{run.kind.removeprefix('bench.')} of {_model_name(run.model)}"


def _model_name(model: str) -> str:
    """Each job may put a model's folder in another place."""
    path = PurePath(model)
    if not path.is_absolute():
        return str(path)
    return "a temporary folder" if re.fullmatch(r"tmp[\w.]{8,}", path.name) else path.name


def _facts(run: Run) -> dict[str, Any]:
    facts = {"title": _title(run), **run.workload, **_chosen_options(run)}
    if draft := facts.get("speculative_model"):
        facts["speculative_model"] = _model_name(str(draft))
    if "kv_store" in facts:
        facts["kv_store"] = True
    # The size of a pool matters only if the workload can fill it, and then only roughly.
    if can_fill_pool(run):
        facts["num_kv_blocks"] = f"~{2 ** round(math.log2(run.options['num_kv_blocks']))}"
    # 1 and 1.0 are the same value.
    return {
        key: int(one) if type(one) is float and one % 1 == 0 else one for key, one in facts.items()
    }


def can_fill_pool(run: Run) -> bool:
    sizes = [run.options.get("num_kv_blocks", 0), run.options.get("block_size", 0)]
    totals = [run.workload["input_tokens"], run.workload["output_tokens"]]
    return all(type(n) is int and n > 0 for n in sizes + totals) and math.prod(sizes) < sum(totals)


def _chosen_options(run: Run) -> dict[str, Any]:
    """Defaults are left out, so that a run from before an option existed is like a later one."""
    return {
        key: value
        for key, value in run.options.items()
        if key not in _IGNORED and key not in _BY_MACHINE and value != _DEFAULTS.get(key)
    }


def _machine_options(run: Run) -> dict[str, Any]:
    return {option: run.options.get(option) for option in _BY_MACHINE}


def by_time(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run.created)


def by_commit(runs: Iterable[Run]) -> list[Run]:
    """By the time of the commit. A rebase makes many in one second, which ancestry then orders."""
    commits = _split(by_time(runs), lambda run: run.git["commit"])
    same_second = defaultdict(list)
    for commit in commits:
        known = next((run for run in commit if "committed" in run.git), commit[0])
        same_second[known.git.get("committed", known.created)].append(commit)
    ordered = []
    for _, tied in sorted(same_second.items()):
        ranks = _ancestry([commit[0].git for commit in tied])
        tied.sort(key=lambda commit: ranks[commit[0].git["commit"]])
        ordered += [run for commit in tied for run in commit]
    return ordered


def _ancestry(states: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """A number for each commit that is above its parents'. A shallow clone knows only those."""
    if all(state.get("commit_count") for state in states):
        return {state["commit"]: state["commit_count"] for state in states}
    ranks = {state["commit"]: 0 for state in states}
    for _ in states:
        previous = dict(ranks)
        for state in states:
            parents = [ranks[parent] + 1 for parent in state.get("parents", ()) if parent in ranks]
            ranks[state["commit"]] = max(parents, default=0)
        if ranks == previous:
            break
    return ranks
