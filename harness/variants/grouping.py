"""Varying each of many tensors, in a number of runs that grows only with their logarithm."""

import math
from collections.abc import Sequence
from itertools import combinations, count

from harness.model.call import Call
from harness.model.errors import listed

_ALONE = 8


def groups_of(positions: Sequence[int]) -> list[list[int]]:
    """A few are each alone. Of many, each is in some group that leaves out any given other one."""
    if len(positions) <= 2 * _ALONE:
        return [[position] for position in positions]
    rest = positions[_ALONE:]
    # Each goes into its own half of the groups. No half holds another, and no fewer groups can do that.
    size = next(size for size in count() if math.comb(size, size // 2) >= len(rest))
    halves = dict(zip(rest, combinations(range(size), size // 2)))
    return groups_of(positions[:_ALONE]) + [
        [at for at in rest if group in halves[at]] for group in range(size)
    ]


def names_of(call: Call, positions: Sequence[int]) -> str:
    return listed([call.names[position] for position in positions])
