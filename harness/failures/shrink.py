"""The smallest and plainest inputs on which a check still fails in the same way."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.failures.heatmap import worst_index
from harness.failures.reruns import Budget, Reruns, element_count
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.finding import Finding, Mismatch, Sample
from harness.model.layouts import is_plain
from harness.variants.edits import (
    free_positions,
    in_layout,
    like,
    tensors_of,
    with_cotangents,
    with_values,
)
from harness.variants.resizing import AXIS_ARGUMENTS, Group

BUDGET = Budget(calls=200, elements=1_000_000, seconds=10.0)
# An example above this many elements is cut down before anything else is tried on it.
REDUCED_SIZE = 20_000
# Values are made plainer only where a person would read them.
_READABLE_SIZE = 256
# Even sizes for ops that split an axis, and one past each block for kernels that work in blocks.
_LADDER = (1, 2, 3, 4, 5, 8, 9, 16, *(2**power + 1 for power in range(4, 40)))
# A partial block survives a cut to one of these.
_ODD_SIZES = (1031, 131, 67, 19, 7)


def reduced(reruns: Reruns, finding: Finding) -> Finding:
    """A failing example of a reduced size, with the original's own values, or else the original."""
    call = finding.sample.call
    if element_count(call) <= REDUCED_SIZE or "shapes" in reruns.task.settings.skip:
        return finding
    start = _worst_first(call, finding.mismatches[0]) if finding.mismatches else call
    call = start if reruns.contract.holds(start) else call
    for limit in (REDUCED_SIZE // 2, REDUCED_SIZE // 32):
        smaller = reruns.cut_down(call, limit, _ODD_SIZES)
        if smaller is not call and (found := _smaller(reruns, finding, [smaller])):
            return reruns.in_full(found)
        call = smaller
    return finding


def shrink(reruns: Reruns, finding: Finding) -> Finding:
    """The finding itself if nothing smaller or plainer fails. The dtypes are never changed."""
    waived = reruns.task.settings.skip
    if not all(tensor is None or is_plain(tensor) for tensor in tensors_of(finding.sample)):
        finding = reruns.fails(in_layout(finding.sample, "dense")) or finding
    if "shapes" not in waived:
        finding = _fewer_axes(reruns, _shorter_axes(reruns, finding))
    if "values" not in waived and element_count(finding.sample.call) <= _READABLE_SIZE:
        finding = _plainer_values(reruns, finding)
    return reruns.in_full(finding)


def _smaller(reruns: Reruns, finding: Finding, calls: Iterable[Call]) -> Finding | None:
    return reruns.first_failing(reshaped(reruns, finding.sample, call) for call in calls)


def _shorter_axes(reruns: Reruns, finding: Finding) -> Finding:
    call = finding.sample.call
    # Most bugs show at any size, and need no search.
    tiny = (cut for size in (1, 2) if (cut := reruns.cut_down(call, 0, [size])) is not call)
    finding = _smaller(reruns, finding, tiny) or finding
    settled: set[Group] = set()
    # The axes that have just been cut to their shortest prefix.
    shortest: tuple[tuple[int, int], ...] = ()
    while not reruns.spent:
        call = finding.sample.call
        groups = [group for group in reruns.groups(call) if group.size > 1 and group not in settled]
        if not groups:
            break
        group = max(groups, key=lambda group: (group.size, len(group.axes)))
        settled.add(group)
        found = None if group.axes == shortest else _shortest_prefix(reruns, finding, call, group)
        shortest = group.axes if found else ()
        # The shortest prefix that fails ends in an element that matters, so next that one goes first.
        found = found or _shortest_prefix(reruns, finding, _last_first(call, group), group, bisect=False)
        finding = found or finding
    return finding


def _shortest_prefix(
    reruns: Reruns, finding: Finding, call: Call, group: Group, bisect: bool = True
) -> Finding | None:
    def attempt(size: int) -> Finding | None:
        if not reruns.affords(element_count(call) * size // group.size // 2):
            return None
        return _smaller(reruns, finding, reruns.resized(call, group, size))

    best, passing, failing = None, 0, group.size
    for size in (size for size in _LADDER if size < group.size):
        if best := attempt(size):
            failing = size
            break
        passing = size
    while (best or bisect) and failing - passing > 1 and not reruns.spent:
        # An error that grows with the size has no edge to find, and is slow to judge near its bound.
        if best and failing > _READABLE_SIZE and reruns.is_marginal(best):
            break
        middle = (passing + failing) // 2
        if found := attempt(middle):
            best, failing = found, middle
        else:
            passing = middle
    return best


def _last_first(call: Call, group: Group) -> Call:
    arrays = list(call.arrays)
    for position, axis in group.axes:
        arrays[position] = np.roll(arrays[position], 1, axis)
    return call.with_arrays(arrays)


def _worst_first(call: Call, mismatch: Mismatch) -> Call:
    """The call rotated so that the inputs nearest to the worst error come first, and survive a cut."""
    worst, shape = worst_index(mismatch), np.shape(mismatch.wrong)
    arrays = list(call.arrays)
    for position, array in enumerate(arrays):
        shifts = {}
        for axis in range(-array.ndim, 0):
            same_size = [other for other in range(-len(shape), 0) if shape[other] == array.shape[axis]]
            if same_size and position not in call.pinned:
                shifts[axis] = -worst[axis if axis in same_size else same_size[0]]
        if shifts:
            arrays[position] = np.roll(array, tuple(shifts.values()), tuple(shifts))
    return call.with_arrays(arrays)


def _fewer_axes(reruns: Reruns, finding: Finding) -> Finding:
    while found := _smaller(reruns, finding, _squeezed(finding.sample.call)):
        finding = found
    return finding


def _squeezed(call: Call) -> Iterator[Call]:
    """The call without one axis of size 1 in its inputs of the highest rank, and with `dim` to match."""
    ranks = {
        position: array.ndim for position, array in enumerate(call.arrays) if position not in call.pinned
    }
    rank = max(ranks.values(), default=0)
    highest = [position for position in ranks if ranks[position] == rank]
    for axis in range(rank if rank > 1 else 0):
        if all(call.arrays[position].shape[axis] == 1 for position in highest):
            arrays = [
                array.squeeze(axis).copy() if position in highest else array
                for position, array in enumerate(call.arrays)
            ]
            kwargs = {
                key: _renumbered(value, axis, rank) if key in AXIS_ARGUMENTS else value
                for key, value in call.kwargs.items()
            }
            yield replace(call, arrays=arrays, kwargs=kwargs)


def _renumbered(value: Any, dropped: int, rank: int) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_renumbered(item, dropped, rank) for item in value)
    if type(value) is not int:
        return value
    return value - (value > dropped) if value >= 0 else value + (value + rank < dropped)


def _plainer_values(reruns: Reruns, finding: Finding) -> Finding:
    plainer: list[Callable[[Array], Array]] = [_counting]
    plainer += [partial(_rounded, digits=digits) for digits in (1, 2, 3)]
    for position in free_positions(finding.sample.call):
        samples = (with_values(finding.sample, [position], change) for change in plainer)
        finding = reruns.first_failing(samples) or finding
    if finding.sample.cotangents:
        changes: list[Callable[[Array], Array]] = [np.ones_like, _first_only, *plainer]
        samples = (with_cotangents(finding.sample, change) for change in changes)
        finding = reruns.first_failing(samples) or finding
    return finding


def _counting(values: Array) -> Array:
    return np.arange(1.0, values.size + 1).reshape(values.shape)


def _first_only(values: Array) -> Array:
    return _counting(values) == 1


def _rounded(values: Array, digits: int) -> Array:
    """To significant digits, which makes no new zeros."""
    if np.iscomplexobj(values):
        return _rounded(values.real, digits) + 1j * _rounded(values.imag, digits)
    return np.array([float(f"{value:.{digits}g}") for value in values.flat]).reshape(values.shape)


def reshaped(reruns: Reruns, sample: Sample, call: Call) -> Sample:
    """The sample's check on a call of other shapes, which needs other cotangents."""
    pairs = zip(call.arrays, sample.call.arrays)
    call = call.with_arrays([new if new is old or is_plain(old) else like(new, old) for new, old in pairs])
    fresh = replace(sample, call=call, cotangents=None)
    if all(cotangent is None or is_plain(cotangent) for cotangent in sample.cotangents or ()):
        return fresh
    try:
        with reruns.forward(call) as run:
            shapes = [np.shape(output) for output in run.outputs]
    except Exception:
        return fresh
    rng = np.random.default_rng(0)
    cotangents = [
        None if old is None else like(rng.standard_normal(shape), old)
        for old, shape in zip(sample.cotangents or (), shapes)
    ]
    return replace(fresh, cotangents=cotangents)
