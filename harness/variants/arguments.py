"""Other values for the arguments that are no tensors."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from harness.model.call import Call
from harness.model.tree import map_leaves
from harness.variants.resizing import AXIS_ARGUMENTS

# These change what counts as an answer, not the answer.
_UNTURNED = frozenset(["inplace", "in_place", "sorted", "stable", "sparse", "sparse_grad"])
_CHOICES = (("mean", "sum"), ("zeros", "border", "reflection"), ("constant", "reflect", "replicate"))
_MOST_PAIRS = 6


def _by_name(call: Call) -> dict[str, Any]:
    return {**{f"argument {at}": each for at, each in enumerate(call.args)}, **call.kwargs}


def plain_arguments(call: Call) -> dict[str, Any]:
    """Every flag, number and word, by its path."""
    found: dict[str, Any] = {}
    for name, value in _by_name(call).items():
        if name not in _UNTURNED:
            map_leaves(lambda leaf, path: found.setdefault(path, leaf), value, name)
    return {path: leaf for path, leaf in found.items() if type(leaf) in (bool, int, float, str)}


def with_arguments(call: Call, values: Mapping[str, Any]) -> Call:
    changed = {
        name: map_leaves(lambda leaf, path: values.get(path, leaf), each, name)
        for name, each in _by_name(call).items()
    }
    args = tuple(changed.pop(f"argument {at}") for at in range(len(call.args)))
    return replace(call, args=args, kwargs=changed)


def turned_flags(call: Call) -> Iterator[dict[str, Any]]:
    """Each flag and each well-known choice, then pairs of flags."""
    flags = [(path, not value) for path, value in plain_arguments(call).items() if type(value) is bool]
    yield from (dict([each]) for each in flags)
    for path, word in plain_arguments(call).items():
        choices = next((each for each in _CHOICES if word in each), ())
        yield from ({path: other} for other in choices if other != word)
    yield from map(dict, itertools.islice(itertools.combinations(flags, 2), _MOST_PAIRS))


def other_numbers(call: Call) -> Iterator[dict[str, Any]]:
    """Each number at a value that is as likely to be valid, and is no neutral element."""
    numbers = {path: value for path, value in plain_arguments(call).items() if type(value) in (int, float)}
    floats = [value for value in numbers.values() if type(value) is float]
    for path, value in numbers.items():
        if type(value) is int:
            if value in (-1, 0, 1) or path in AXIS_ARGUMENTS:
                yield {path: -2 if value == -1 else value + 1}
            # Sizes belong to the tensors. A smaller count could leave an index with nothing to point at.
            elif 1 < value <= 128 and (value <= 4 or not any(value in each.shape for each in call.arrays)):
                yield from ({path: each} for each in (value + 1, 2 * value))
        elif abs(value) <= 1e6:
            other = _other_float(value)
            # A lower and an upper limit stay in their order.
            between = [each for each in floats if 0 < (each - value) / (other - value) <= 1]
            nearest = min(between, key=lambda each: abs(each - value), default=None)
            crosses = nearest is not None and value and abs(nearest) > abs(value) / 2
            yield {path: float(f"{(value + nearest) / 2:.3g}") if nearest is not None and crosses else other}


def _other_float(value: float) -> float:
    if value == 0:
        return 0.25
    if abs(value) in (2, 3):
        # Exponents and orders stay whole.
        return math.copysign(5 - abs(value), value)
    if abs(value) >= 4 and value.is_integer():
        return value // 2
    return float(f"{value * (0.75 if abs(value) >= 1e-3 else 0.25):.3g}")
