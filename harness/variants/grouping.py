"""Varying each of many tensors, in a number of runs that grows only with their logarithm."""

from collections.abc import Sequence

from harness.model.call import Call
from harness.model.errors import listed

_ALONE = 8


def groups_of(positions: Sequence[int]) -> list[list[int]]:
    """A few are each alone. Of many, each is in some group that leaves out any given other one."""
    if len(positions) <= 2 * _ALONE:
        return [[position] for position in positions]
    rest = positions[_ALONE:]
    return groups_of(positions[:_ALONE]) + [
        [position for index, position in enumerate(rest) if index >> bit & 1 == side]
        for bit in range((len(rest) - 1).bit_length())
        for side in (0, 1)
    ]


def names_of(call: Call, positions: Sequence[int]) -> str:
    return listed([call.names[position] for position in positions])
