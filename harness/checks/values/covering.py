"""Which changes to try together, so that a few trials hold every pair of them."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

_CANDIDATES = 24


def covering(counts: Sequence[int], random: np.random.Generator) -> Iterator[list[int]]:
    """Rows with one of `counts` levels for each factor. Level 0 is no change, and needs no cover."""

    def pairs_in(row: Sequence[int]) -> set[tuple[tuple[int, int], ...]]:
        return set(combinations([(factor, level) for factor, level in enumerate(row) if level], 2))

    changes = [(factor, level) for factor, count in enumerate(counts) for level in range(1, count)]
    left = {pair for pair in combinations(changes, 2) if pair[0][0] != pair[1][0]}
    while left:
        rows = random.integers(counts, size=(_CANDIDATES, len(counts)))
        # One pair that is still open is in every candidate, so that each row makes progress.
        for factor, level in sorted(left)[random.integers(len(left))]:
            rows[:, factor] = level
        best = max(rows.tolist(), key=lambda row: len(pairs_in(row) & left))
        left -= pairs_in(best)
        yield best
