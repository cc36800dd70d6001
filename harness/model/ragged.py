"""Variable-length sequences stored end to end in one tensor."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any


class Ragged:
    """Rows of `data` split into nested sequences. `data` may be any framework's array."""

    def __init__(self, data: Any, recursive_seq_lens: Sequence[Sequence[int]]) -> None:
        self.data = data
        try:
            self._lengths = [list(map(operator.index, level)) for level in recursive_seq_lens]
        except TypeError:
            raise ValueError(
                f"lengths must be a list of integers per level, like [[2, 3]], not {recursive_seq_lens!r}"
            ) from None

    def recursive_sequence_lengths(self) -> list[list[int]]:
        return [list(level) for level in self._lengths]

    def lod(self) -> list[list[int]]:
        """Each level as offsets: lengths [2, 3] are [0, 2, 5]."""
        return [list(accumulate(level, initial=0)) for level in self._lengths]

    def with_data(self, data: Any) -> "Ragged":
        return Ragged(data, self._lengths)

    def __repr__(self) -> str:
        return f"Ragged({self.data!r}, {self._lengths})"


def checked_levels(levels: list[list[int]]) -> list[list[int]]:
    """`levels`, once each is seen to sum to the next one's count."""
    if not levels:
        raise ValueError("lengths need at least one level, such as [[2, 3]]")
    for depth, level in enumerate(levels):
        if min(level, default=0) < 0:
            raise ValueError(f"level {depth} has the negative length {min(level)}")
    for depth, (outer, inner) in enumerate(pairwise(levels)):
        if sum(outer) != len(inner):
            raise ValueError(
                f"level {depth} sums to {sum(outer)}, but level {depth + 1} has {len(inner)} sequences"
            )
    return levels


def innermost_lengths(x: Ragged) -> list[int]:
    """The last level's lengths, once every level is seen to fit the data."""
    if not isinstance(x, Ragged):
        raise TypeError(f"expected a Ragged, not {type(x).__name__}; create_lod_tensor makes one")
    lengths = checked_levels(x.recursive_sequence_lengths())[-1]
    shape = tuple(x.data.shape)
    if shape[:1] != (sum(lengths),):
        raise ValueError(f"the last level sums to {sum(lengths)} rows, but the data has shape {shape}")
    return lengths
