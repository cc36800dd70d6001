"""Variable-length sequences stored end to end in one tensor."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any


class Ragged:
    """Rows of `data` split into nested sequences. `data` may be any framework's array."""

    def __init__(self, data: Any, recursive_seq_lens: Sequence[Sequence[int]]) -> None:
        self.data = data
        self._lengths = [[int(length) for length in level] for level in recursive_seq_lens]

    def recursive_sequence_lengths(self) -> list[list[int]]:
        return [list(level) for level in self._lengths]

    def lod(self) -> list[list[int]]:
        """Each level as offsets: lengths [2, 3] are [0, 2, 5]."""
        return [list(accumulate(level, initial=0)) for level in self._lengths]

    def with_data(self, data: Any) -> "Ragged":
        return Ragged(data, self._lengths)

    def __repr__(self) -> str:
        return f"Ragged({self.data!r}, {self._lengths})"
