"""`bench bisect`: the first commit that fails `bench ab` against a good one."""

import hashlib
import json
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.records.environment import hardware, versions
from minivllm.records.metrics import regression_interval
from minivllm.records.record import Record, new_record, read_json
from minivllm.utils.files import cache_folder, locked, write_atomically
from minivllm_bench.commits.build import keep_newest
from minivllm_bench.commits.repository import Repository
from minivllm_bench.commits.search import Search

logger = logging.getLogger("minivllm.bench")

MAX_KEPT_SEARCHES = 16
# Takes the commits of A and B, and a factor on the effort. Returns a `bench.ab` record.
Compare = Callable[[str, str, int], Record]


class Untestable(InputError):
    """B's commit does not build or does not run."""


def run_bisect(good: str, bad: str, compare: Compare, settings: Any, restart: bool) -> Record:
    """`settings` are all that the comparisons depend on. A search resumes only under the same."""
    repository = Repository.here()
    commits = repository.resolve(good), repository.resolve(bad)
    if not repository.between(*commits):
        raise InputError(f"{bad} has no commit that {good} lacks. Give the good one first.")
    key = json.dumps([commits, settings, hardware(None), versions()], default=str, sort_keys=True)
    folder = cache_folder("bisects")
    file = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(file))
        except InputError:
            raise InputError("The same search is already running. Wait for it to end.") from None
        if restart:
            file.unlink(missing_ok=True)
        record = _Bisection(repository, *commits, _remembered(compare, file)).run()
        file.unlink(missing_ok=True)
    keep_newest(folder.glob("*.json"), MAX_KEPT_SEARCHES)
    return record


def _remembered(compare: Compare, file: Path) -> Compare:
    """Saves each result. The search is deterministic, so a second run replays them and goes on."""
    try:
        saved = read_json(file) if file.exists() else {}
    except InputError as error:
        raise InputError(f"{error} Add --restart.") from None
    if saved:
        logger.info("Resuming after %d comparison(s); --restart runs them again.", len(saved))

    def remembering(a: str, b: str, factor: int) -> Record:
        key = f"{a} {b} {factor}"
        if key not in saved:
            try:
                saved[key] = compare(a, b, factor)
            except Untestable as error:
                if not saved:  # BAD itself may run once its cause is mended.
                    raise
                saved[key] = str(error)
            write_atomically(file, json.dumps(saved))
        if isinstance(saved[key], str):
            raise Untestable(saved[key])
        return saved[key]

    return remembering


class _Bisection:
    def __init__(self, repository: Repository, good: str, bad: str, compare: Compare) -> None:
        self._repository = repository
        self._good = good
        self._bad = bad
        self._compare = compare
        self._parents = repository.between(good, bad)
        self._steps: list[Record] = []
        self._comparisons: dict[str, Record] = {}  # With GOOD, by commit.
        self._warnings: list[str] = []

    def run(self) -> Record:
        logger.info("Checking that %s fails against %s.", self._bad[:7], self._good[:7])
        try:
            whole = self._compare(self._good, self._bad, 1)
            if whole["outcome"] == "undecided":
                whole = self._again(self._bad)
        except Untestable as error:
            raise InputError(f"BAD cannot be measured, so name another. {error}") from None
        self._comparisons[self._bad] = whole
        if whole["outcome"] != "failed":
            return self._record("refused", [], whole, _why_not_bad(whole))
        self._add_step(self._bad, "bad")

        for base in self._repository.merge_bases(self._good, self._bad):
            if base != self._good and self._test(base) == "bad":
                refusal = (
                    f"The merge base {base[:7]} fails too, so GOOD has a gain that BAD lacks. "
                    "Merge GOOD into BAD, or give the merge base as GOOD."
                )
                return self._record("refused", [], self._comparisons[base], refusal)

        search = Search(self._parents)
        while commit := search.next_commit():
            count = len(search.candidates())
            steps = math.ceil(math.log2(count))
            logger.info("Testing %s: %d commits left, about %d step(s).", commit[:7], count, steps)
            search.mark(commit, self._test(commit))
        candidates = search.candidates()
        if len(candidates) > 1:
            return self._record("ambiguous", candidates, self._comparisons[search.earliest_bad])
        return self._record("found", candidates, self._against_parent(search.earliest_bad))

    def _test(self, commit: str) -> str:
        whole = self._comparisons[self._bad]
        try:
            comparison = self._compare(self._good, commit, 1)
            if _verdict(comparison, whole) == "undecided":
                comparison = self._again(commit)
            verdict = _verdict(comparison, whole)
        except Untestable as error:
            return self._add_step(commit, "skipped", str(error))
        self._comparisons[commit] = comparison
        return self._add_step(commit, verdict)

    def _again(self, commit: str) -> Record:
        logger.info("%s is undecided. Measuring it for twice as long.", commit[:7])
        return self._compare(self._good, commit, 2)

    def _against_parent(self, commit: str) -> Record:
        """The commit's own change, without those of the commits since GOOD."""
        parent, *others = self._parents[commit] or [self._good]
        if others:
            self._warnings.append("It is a merge of good parents, so their changes clash.")
        if parent == self._good:
            return self._comparisons[commit]
        logger.info("Comparing %s with its parent, %s.", commit[:7], parent[:7])
        try:
            comparison = self._compare(parent, commit, 1)
        except InputError as error:
            self._warnings.append(f"It is compared with GOOD, and not with its parent. {error}")
            return self._comparisons[commit]
        if comparison["outcome"] != "failed":
            self._warnings.append(
                "It does not fail against its own parent. Smaller regressions may add up to the "
                "limit here, or noise misled a step. Try a lower --max-regression, or more time."
            )
        return comparison

    def _add_step(self, commit: str, verdict: str, reason: str | None = None) -> str:
        step = self._describe(commit) | {"verdict": verdict, "reason": reason, "metric": None}
        failed = _failed_metrics(self._comparisons[self._bad])
        for metric in self._comparisons.get(commit, {}).get("metrics", []):
            if failed and metric["name"] == failed[0]["name"]:
                step["metric"] = {key: metric[key] for key in ("name", "change", "low", "high")}
        self._steps.append(step)
        logger.info('%s "%s" is %s.', commit[:7], step["subject"], verdict)
        return verdict

    def _describe(self, commit: str) -> Record:
        return {"commit": commit, "subject": self._repository.subject(commit)}

    def _record(
        self, outcome: str, candidates: list[str], comparison: Record, refusal: str | None = None
    ) -> Record:
        return new_record(
            "bench.bisect",
            outcome=outcome,
            refusal=refusal,
            good=self._describe(self._good),
            bad=self._describe(self._bad),
            num_commits=len(self._parents),
            first_bad=self._describe(candidates[0]) if outcome == "found" else None,
            candidates=list(map(self._describe, candidates)),
            causes=comparison.get("causes", []),
            steps=self._steps,
            warnings=self._warnings,
            comparison=comparison,
        )


def _why_not_bad(comparison: Record) -> str:
    if comparison["outcome"] == "undecided":
        return "BAD neither fails nor passes against GOOD. Raise --max-seconds or --repeats."
    return comparison["refusal"] or (
        "BAD passes against GOOD. Give the workload and the --max-regression that failed."
    )


def _failed_metrics(comparison: Record) -> list[Record]:
    """The one with the surest regression comes first."""
    failed = [metric for metric in comparison["metrics"] if metric["gate"] == "failed"]
    return sorted(
        failed,
        key=lambda one: regression_interval(one["name"], one["low"], one["high"]),
        reverse=True,
    )


def _verdict(comparison: Record, whole: Record) -> str:
    """Whether a commit has the regression that `whole` shows from GOOD to BAD."""
    if comparison["outcome"] == "refused":
        raise Untestable(f"{comparison['b']['label']} cannot be judged. {comparison['refusal']}")
    if whole["b"]["failed"]:
        return "bad" if comparison["b"]["failed"] else "good"
    if comparison["b"]["failed"]:
        raise Untestable(f"Requests failed in {comparison['b']['label']}.")
    # Only what failed in BAD counts, or another regression could lead the search astray.
    metrics = {metric["name"]: metric for metric in comparison["metrics"]}
    verdicts = {_metric_verdict(metrics.get(one["name"]), one) for one in _failed_metrics(whole)}
    return next(verdict for verdict in ("bad", "undecided", "good") if verdict in verdicts)


def _metric_verdict(metric: Record | None, in_bad: Record) -> str:
    if metric is None or metric["low"] is None:
        return "undecided"
    if metric["gate"] != "undecided":
        return "bad" if metric["gate"] == "failed" else "good"
    # An interval that spans the limit may still fit only one of GOOD and BAD.
    least, most = regression_interval(metric["name"], metric["low"], metric["high"])
    least_in_bad, _ = regression_interval(in_bad["name"], in_bad["low"], in_bad["high"])
    fits_good, fits_bad = least <= 0, most >= least_in_bad
    if fits_good == fits_bad:
        return "undecided"
    return "good" if fits_good else "bad"
