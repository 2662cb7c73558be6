"""The search of `bench bisect`, with made-up comparisons in place of engines."""

import json
import random

import pytest

from minivllm import InputError
from minivllm.records.reader import validate_records
from minivllm_bench.commits.search import Search
from minivllm_bench.suites.bisect import Untestable, run_bisect
from minivllm_reports.junit import junit
from minivllm_reports.views import view
from support.repositories import ROOT, Repo

STORED = json.loads((ROOT / "tests/release/1/records/bench.ab.json").read_text())
CAUSES = [{"name": "sampling", "change": 0.2, "low": 0.1, "high": 0.3}]


def comparison(change, margin=0.01):
    low, high = change - margin, change + margin
    gate = "failed" if low > 0.05 else "passed" if high <= 0.05 else "undecided"
    figures = {"name": "mean_tpot_ms", "change": change, "low": low, "high": high, "gate": gate}
    metric = STORED["metrics"][0] | figures
    return STORED | {"outcome": gate, "metrics": [metric], "causes": CAUSES}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Commits 0 to 8 in a line, and `side`, which leaves it at 2."""
    repo = Repo.of_empty_packages(tmp_path_factory.mktemp("repo"))
    commits = {str(number): repo.commit(str(number)) for number in range(9)}
    repo.git("checkout", "--quiet", commits["2"])
    commits["side"] = repo.commit("side")
    return repo, commits


@pytest.fixture
def bisect(history, tmp_path, monkeypatch):
    """Bisects with `result(a, b, factor)`, in which commits go by their names."""
    repo, commits = history
    names = {commit: int(name) if name.isdigit() else name for name, commit in commits.items()}
    monkeypatch.chdir(repo.root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(result, good="0", bad="8", settings=None, restart=False):
        def compare(a, b, factor):
            return result(names[a], names[b], factor)

        record = run_bisect(commits[good], commits[bad], compare, settings, restart)
        validate_records(record, "The record")
        assert junit([("r.json", record)])
        return record

    return run


def slow_from(first, broken=()):
    def result(a, b, factor):
        if b in broken:
            raise Untestable("It does not build.")
        return comparison(0.2 * (a < first <= b))

    return result


def subjects(commits):
    return [commit["subject"] for commit in commits]


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_any_commit_of_a_history_with_merges(seed):
    rng = random.Random(seed)
    parents, ancestors = {}, {"good": set()}
    for index in range(40):
        earlier = list(ancestors)
        merged = set().union(*parents.values())
        tips = [commit for commit in parents if commit not in merged]
        own = tips if index == 39 else rng.sample(earlier[-5:], min(index + 1, rng.choice([1, 2])))
        parents[str(index)] = own
        ancestors[str(index)] = {str(index)}.union(*(ancestors[parent] for parent in own))
    for culprit in parents:
        search, steps = Search(parents), 0
        while commit := search.next_commit():
            search.mark(commit, "bad" if culprit in ancestors[commit] else "good")
            steps += 1
        assert search.candidates() == [culprit] and steps <= 12


@pytest.mark.parametrize("first", [1, 6, 8])
def test_the_first_bad_commit_is_found_and_compared_with_its_parent(bisect, first):
    pairs = []
    record = bisect(lambda *call: pairs.append(call[:2]) or slow_from(first)(*call))
    assert record["first_bad"]["subject"] == str(first) and record["causes"] == CAUSES
    assert pairs[0] == (0, 8) and pairs[-1] == (first - 1, first) and len(pairs) <= 5
    assert view(record).conclusion.startswith("The first bad commit is")


def test_commits_that_do_not_build_are_passed_over_or_named_as_a_range(bisect):
    record = bisect(slow_from(6, broken=[4]))
    assert record["first_bad"]["subject"] == "6" and record["steps"][1]["verdict"] == "skipped"
    record = bisect(slow_from(4, broken=[3, 4]))
    assert (record["outcome"], record["first_bad"]) == ("ambiguous", None)
    assert subjects(record["candidates"]) == ["3", "4", "5"]
    assert "one of 3" in view(record).conclusion
    with pytest.raises(InputError, match="BAD cannot be measured"):
        bisect(slow_from(4, broken=[8]))


@pytest.mark.parametrize(("margin", "words"), [(0.01, "BAD passes"), (0.5, "neither fails")])
def test_a_bad_commit_that_does_not_fail_is_refused(bisect, margin, words):
    record = bisect(lambda *_: comparison(0, margin))
    assert record["outcome"] == "refused" and words in view(record).conclusion


def test_an_undecided_commit_is_measured_longer_and_never_guessed(bisect):
    def noisy(margins):
        return lambda a, b, factor: comparison(
            0.2 * (a < 4 <= b), margins[factor - 1] if b == 3 else 0.01
        )

    assert bisect(noisy([0.1]))["first_bad"]["subject"] == "4"  # It rules out BAD's 20%.
    assert bisect(noisy([0.5, 0.01]))["first_bad"]["subject"] == "4"
    assert subjects(bisect(noisy([0.5, 0.5]))["candidates"]) == ["3", "4"]


def test_small_regressions_that_add_up_get_a_warning(bisect):
    record = bisect(lambda a, b, _: comparison(0.02 * (b - a), 0.001))
    assert record["first_bad"]["subject"] == "3" and "may add up" in record["warnings"][0]


def test_a_gain_that_only_good_has_is_not_blamed_on_a_commit(bisect):
    record = bisect(lambda *_: comparison(0.2), good="side")
    assert record["outcome"] == "refused" and "merge base" in record["refusal"]
    record = bisect(lambda a, b, _: comparison(0.2 * (b >= 5)), good="side")
    assert record["first_bad"]["subject"] == "5"


@pytest.mark.parametrize(
    ("options", "again"), [({}, False), ({"restart": True}, True), ({"settings": 1}, True)]
)
def test_the_same_search_resumes(bisect, options, again):
    calls = []

    def interrupted(*call):
        calls.append(call)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return slow_from(6)(*call)

    with pytest.raises(KeyboardInterrupt):
        bisect(interrupted)
    record = bisect(interrupted, **options)
    assert subjects(record["steps"]) == ["8", "4", "6", "5"]
    assert calls[3] == calls[0 if again else 2]
