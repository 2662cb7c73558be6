"""`bench ab` between commits of the repository here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm_bench.commits.build import build_of
from minivllm_bench.harness.rounds import Side
from minivllm_bench.stats.compare import RegressionGate
from minivllm_bench.suites.ab import Effort, run_ab
from minivllm_bench.suites.bisect import Untestable
from minivllm_bench.workloads.options import WorkloadOptions


@contextmanager
def _at_commit(side: Side, ref: str | None, label: str) -> Iterator[Side]:
    """The side, run by that commit's code, or with None by the working tree's."""
    with build_of(ref) as python:
        options = "" if side.label == "defaults" else f", {side.label}"
        yield replace(side, label=label + options, python=python)


@contextmanager
def against_base(sides: Sequence[Side], base: str | None) -> Iterator[Sequence[Side]]:
    """With a base, A is that commit and B is the working tree, whichever minivllm runs this."""
    a, b = sides
    with ExitStack() as stack:
        if base is not None:
            if a.python:
                raise InputError("--base chooses A's build. Drop it, or drop python= from --a.")
            a = stack.enter_context(_at_commit(a, base, "base"))
            if not b.python:
                b = stack.enter_context(_at_commit(b, None, "working tree"))
        yield a, b


@dataclass(frozen=True)
class CommitComparer:
    """The settings of `bench ab`, for each comparison of a bisection."""

    sides: Sequence[Side]
    workload: WorkloadOptions
    effort: Effort
    objectives: Mapping[str, float]
    gate: RegressionGate

    def compare(self, a: str, b: str, factor: int) -> Record:
        with ExitStack() as stack:
            side_a = stack.enter_context(_at_commit(self.sides[0], a, a[:7]))
            try:
                side_b = stack.enter_context(_at_commit(self.sides[1], b, b[:7]))
            except InputError as error:
                raise Untestable(str(error)) from None
            effort = self.effort if factor == 1 else _scaled(self.effort, factor)
            try:
                return run_ab([side_a, side_b], self.workload, effort, self.objectives, self.gate)
            except InputError as error:
                # A worker's errors start with its name. Any other would recur with every commit.
                if str(error).startswith((f"{side_b.name}:", f"{side_b.name} ")):
                    raise Untestable(f"Commit {b[:7]} does not run. {error}") from None
                raise


def _scaled(effort: Effort, factor: int) -> Effort:
    repeats = effort.repeats and factor * effort.repeats
    return Effort(repeats, factor * effort.seconds if effort.stops_early else None)
