"""Pairs the lines of one function in two snapshots, when edits may have moved them.

The source is not at hand. But edits keep lines in order, and a line that only moved still asks
for the same sizes through the same calls.
"""

from dataclasses import dataclass, field

MAX_SIGNATURE_ITEMS = 32
MAX_ALIGNED_LINES = 64  # Alignment is quadratic, so longer functions are paired more simply.


@dataclass
class LineSignature:
    """What a line allocates and calls, which stays the same when it moves."""

    sizes: set[int] = field(default_factory=set)
    callees: set[str] = field(default_factory=set)

    def add(self, sizes: set[int], callee: str) -> None:
        if len(self.sizes) < MAX_SIGNATURE_ITEMS:
            self.sizes |= sizes
        if len(self.callees) < MAX_SIGNATURE_ITEMS:
            self.callees.add(callee)


def match_lines(old: dict[int, LineSignature], new: dict[int, LineSignature]) -> dict[int, int]:
    """The new number of each old line that is still there, by sequence alignment."""
    old_lines = sorted(old)
    new_lines = sorted(new)
    too_long = min(len(old), len(new)) > MAX_ALIGNED_LINES
    if too_long and len(old) == len(new):
        return dict(zip(old_lines, new_lines, strict=True))
    if too_long or old_lines == new_lines:
        return {line: line for line in old if line in new}

    # best[i][j] is the highest score for the first i old lines against the first j new ones.
    best = [[0] * (len(new) + 1) for _ in range(len(old) + 1)]
    for i, old_line in enumerate(old_lines):
        for j, new_line in enumerate(new_lines):
            score = _similarity(old[old_line], new[new_line], same_number=old_line == new_line)
            best[i + 1][j + 1] = max(best[i][j] + score, best[i][j + 1], best[i + 1][j])
    pairs = {}
    i, j = len(old), len(new)
    while i and j:
        if best[i][j] == best[i][j - 1]:
            j -= 1
        elif best[i][j] == best[i - 1][j]:
            i -= 1
        else:
            i, j = i - 1, j - 1
            pairs[old_lines[i]] = new_lines[j]
    return pairs


def _similarity(old: LineSignature, new: LineSignature, same_number: bool) -> int:
    evidence = [
        (4, old.sizes == new.sizes),
        (3, same_number),
        (2, old.sizes & new.sizes),
        (2, old.callees & new.callees),
    ]
    return sum(weight for weight, holds in evidence if holds)
