"""Which commit to test next, in a history with merges and with commits that cannot be tested."""

from collections.abc import Mapping, Sequence

Parents = Mapping[str, Sequence[str]]  # Each commit comes after its parents, so the last is bad.


class Search:
    """As `git bisect`, it takes a commit to be bad if and only if it has the first bad one."""

    def __init__(self, parents: Parents) -> None:
        # A set of commits is an integer with a bit for each, since a history can be long.
        self._bits = {commit: 1 << index for index, commit in enumerate(parents)}
        self._ancestors: dict[str, int] = {}  # A commit is among its own.
        for commit, bit in self._bits.items():
            for parent in parents[commit]:
                bit |= self._ancestors.get(parent, 0)
            self._ancestors[commit] = bit
        self.earliest_bad = list(parents)[-1]
        self._remaining = self._ancestors[self.earliest_bad]
        self._tested = {self.earliest_bad}

    def candidates(self) -> list[str]:
        """The commits that may be the first bad one, oldest first."""
        return [commit for commit, bit in self._bits.items() if bit & self._remaining]

    def next_commit(self) -> str | None:
        """The one that halves the candidates best, or None if none is left to test."""

        def imbalance(commit: str) -> int:
            kept_if_bad = (self._ancestors[commit] & self._remaining).bit_count()
            return abs(2 * kept_if_bad - self._remaining.bit_count())

        untested = [commit for commit in self.candidates() if commit not in self._tested]
        return min(reversed(untested), key=imbalance, default=None)

    def mark(self, commit: str, verdict: str) -> None:
        """A verdict other than good or bad leaves the commit a candidate."""
        self._tested.add(commit)
        if verdict == "good":
            self._remaining &= ~self._ancestors[commit]
        elif verdict == "bad":
            self._remaining &= self._ancestors[commit]
            self.earliest_bad = commit
