"""Pairs the lines of one function in two snapshots, when edits may have moved them.

The source is not at hand. But edits keep lines in order, and a line that only moved still asks
for the same sizes through the same calls.
"""

from dataclasses import dataclass, field

MOST_CLUES = 32
MOST_PAIRS_PER_LINE = 64  # Keeps the work linear in the size of a file.


@dataclass
class Clues:
    sizes: set[int] = field(default_factory=set)
    callees: set[str] = field(default_factory=set)

    def add(self, sizes: set[int], callee: str) -> None:
        if len(self.sizes) < MOST_CLUES:
            self.sizes |= sizes
        if len(self.callees) < MOST_CLUES:
            self.callees.add(callee)


def match_lines(old: dict[int, Clues], new: dict[int, Clues]) -> dict[int, int]:
    """The new number of each old line that is still there."""
    olds, news = sorted(old), sorted(new)
    if olds == news:
        return dict(zip(olds, news, strict=True))
    if min(len(olds), len(news)) > MOST_PAIRS_PER_LINE:
        if len(olds) == len(news):
            return dict(zip(olds, news, strict=True))
        return {line: line for line in olds if line in new}

    # best[i][j] is the highest score for the first i old lines against the first j new ones.
    best = [[0] * (len(news) + 1) for _ in range(len(olds) + 1)]
    for i, a in enumerate(olds):
        for j, b in enumerate(news):
            paired = best[i][j] + _likeness(old[a], new[b], a == b)
            best[i + 1][j + 1] = max(paired, best[i][j + 1], best[i + 1][j])
    pairs, i, j = {}, len(olds), len(news)
    while i and j:
        if best[i][j] == best[i][j - 1]:
            j -= 1
        elif best[i][j] == best[i - 1][j]:
            i -= 1
        else:
            i, j = i - 1, j - 1
            pairs[olds[i]] = news[j]
    return pairs


def _likeness(a: Clues, b: Clues, same_number: bool) -> int:
    return (
        4 * (a.sizes == b.sizes)
        + 2 * (not a.sizes.isdisjoint(b.sizes))
        + 2 * (not a.callees.isdisjoint(b.callees))
        + 3 * same_number
    )
