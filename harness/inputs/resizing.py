"""The same call at other sizes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.judge.noise import pattern
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.tree import map_leaves

_AXIS_ARGUMENTS = frozenset(["dim", "dims", "dim0", "dim1", "dim2", "axis", "axes"])


@dataclass(frozen=True)
class Group:
    """Axes of one size that change together, each as (position among the arrays, axis)."""

    size: int
    axes: tuple[tuple[int, int], ...]
    # Whether arguments that equal the size, such as `normalized_shape`, change with it.
    in_arguments: bool = False


def equal_axes(call: Call) -> list[Group]:
    by_size: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for position, array in enumerate(call.arrays):
        if position not in call.pinned and not _holds_offsets(array, call):
            for axis, size in enumerate(array.shape):
                by_size[size].append((position, axis))
    return [Group(size, tuple(axes)) for size, axes in by_size.items() if size]


def size_groups(call: Call) -> list[Group]:
    """Every set of equal axes, then its likely parts: those that broadcast together, and single axes."""
    groups = equal_axes(call)
    for group in list(groups):
        aligned: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for position, axis in group.axes:
            aligned[axis - call.arrays[position].ndim].append((position, axis))
        parts = [*map(tuple, aligned.values()), *((each,) for each in group.axes[:4])]
        groups += [Group(group.size, part) for part in parts]
    return list(dict.fromkeys(groups))


def resized(call: Call, group: Group, size: int) -> list[Call]:
    """The ways to give the group another size. The reference has yet to say which of them make sense."""
    # An argument that equals the size more likely stands for it than not.
    forms = [replace(group, in_arguments=True), replace(group, in_arguments=False)]
    calls = (with_sizes(call, {each: size}) for each in forms[not names_size(call, group.size) :])
    return [each for each in calls if each is not None]


def names_size(call: Call, size: int) -> bool:
    found: list[bool] = []
    map_leaves(
        lambda leaf, _: found.append(type(leaf) is int and leaf == size), (call.args, _sizing(call.kwargs))
    )
    return size > 1 and any(found)


def with_sizes(call: Call, sizes: Mapping[Group, int]) -> Call | None:
    """None if an index would be left with nothing to point at."""
    shapes = [list(array.shape) for array in call.arrays]
    for group, size in sizes.items():
        for position, axis in group.axes:
            shapes[position][axis] = size
    arrays = [_refilled(array, tuple(shape)) for array, shape in zip(call.arrays, shapes)]
    for position, (array, before) in enumerate(zip(arrays, call.arrays)):
        if array.dtype.kind in "iu" and array.size and position not in call.pinned:
            # An index out of range would not be a clean exception on a GPU, or in a raw kernel.
            highest = int(before.max())
            for group, size in sizes.items():
                if group.size == highest and _holds_offsets(before, call):
                    array = (array * size // group.size).astype(array.dtype)
                elif highest <= group.size and size <= int(array.max()) and size < group.size:
                    if not size:
                        return None
                    array = np.where(array >= size, array % size, array)
            arrays[position] = np.asarray(array)
    renamed = {group.size: size for group, size in sizes.items() if group.in_arguments}
    if not renamed:
        return call.with_arrays(arrays)
    args, kwargs = _renumbered((call.args, _sizing(call.kwargs)), renamed)
    return replace(call, arrays=arrays, args=args, kwargs=call.kwargs | kwargs)


def _sizing(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key not in _AXIS_ARGUMENTS}


def _renumbered(arguments: Any, renamed: Mapping[int, int]) -> Any:
    return map_leaves(lambda leaf, _: renamed.get(leaf, leaf) if type(leaf) is int else leaf, arguments)


def _holds_offsets(array: Array, call: Call) -> bool:
    """Whether it looks like the cumulative lengths of packed sequences."""
    if array.dtype.kind not in "iu" or array.ndim != 1 or array.size < 2 or array[0] != 0:
        return False
    return bool((array[1:] >= array[:-1]).all()) and any(
        array[-1] in each.shape[:2] for each in call.arrays if each is not array
    )


def _refilled(array: Array, shape: Sequence[int]) -> Array:
    """What fits is kept. New values follow the distribution of the old, so they stay in the op's domain."""
    if array.shape == shape:
        return array
    kept = tuple(slice(min(old, new)) for old, new in zip(array.shape, shape))
    if all(new <= old for old, new in zip(array.shape, shape)):
        return array[kept].copy()
    dtype, pool = dtype_of(array), np.sort(widen(array.ravel()[:: array.size // 1024 + 1]))
    if not pool.size:
        return np.zeros(shape, array.dtype)
    ranks = (pattern(tuple(shape), array.size) + 1) / 2
    # Values in between make no ties that the example did not have.
    if (
        dtype.inexact
        and pool.size > 1
        and np.isfinite(pool).all()
        and np.unique(pool).size > max(2, pool.size // 4)
    ):
        ranks *= pool.size - 1
        below = ranks.astype(np.intp)
        grown = pool[below] + (ranks - below) * np.diff(pool)[below]
    else:
        grown = pool[(ranks * pool.size).astype(np.intp)]
    grown = round_to(grown, dtype)
    grown[kept] = array[kept]
    return grown
