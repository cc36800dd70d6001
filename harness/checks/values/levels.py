"""The values that each argument may take in a mixture."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from harness.checks.values.inputs import Inputs
from harness.variants.arguments import parameter_of, plain_arguments
from harness.variants.resizing import AXIS_ARGUMENTS

_MOST_ARGUMENTS, _MOST_LEVELS = 10, 4
Random = np.random.Generator
Draw = Callable[[Random], Any]


def argument_levels(inputs: Inputs) -> dict[str, list[Draw]]:
    """For each argument that has passed at another value, the ways to draw one."""
    own, passed = plain_arguments(inputs.call), defaultdict(list)
    for path, value in inputs.sound_values():
        passed[path].append(value)
    levels: dict[str, list[Draw]] = {}
    for path, values in islice(passed.items(), _MOST_ARGUMENTS):
        # A predicate is written for the example's axes.
        if inputs.task.assume and parameter_of(inputs.task, path) in AXIS_ARGUMENTS:
            continue
        spans = _spans(own.get(path), values) if inputs.task.oracle.independent else []
        known = [value for value in values if not spans or type(value) is not type(own[path]) or value <= 0]
        spans += [partial(_known, value) for value in known]
        levels[path] = spans[:_MOST_LEVELS]
    return levels


def _known(value: Any, _: Random) -> Any:
    return value


def _spans(own: Any, passed: list[Any]) -> list[Draw]:
    """Both ends of a number's range, and what lies between. A count's range is the one that has passed."""
    if type(own) is float and own:
        return [partial(_float_like, own, *span) for span in ((-1, -1), (0.9, 1), (-1, 1))]
    counts = [count for count in (own, *passed) if type(count) is int and count > 0]
    if type(own) is not int or own < 2 or max(counts) - min(counts) < _MOST_LEVELS:
        return []
    return [partial(_count_among, counts, *span) for span in ((0, 0), (0, 0.45), (0.45, 0.7), (0.7, 1))]


def _count_among(counts: list[int], low: float, high: float, random: Random) -> int:
    return round(float(min(counts) * (max(counts) / min(counts)) ** random.uniform(low, high)))


def _float_like(own: float, low: float, high: float, random: Random) -> float:
    """It keeps its sign. A share stays below 1, and a factor above it."""
    size, shift = abs(own), random.uniform(low, high)
    if size < 1e-3:
        size = min(size * 1000 ** (1 + shift), 0.25)
    elif size < 0.5:
        size = min(size * 12**shift, 0.9)
    elif size < 1:
        size = min(max(1 - (1 - size) * 10**shift, 0.1), 0.999)
    else:
        size = 1 + (size - 1) * 4**shift if size > 1 else 3 ** (shift - 1)
    return math.copysign(float(f"{size:.3g}"), own)
