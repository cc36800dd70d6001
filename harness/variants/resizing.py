"""The same call at other sizes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.tree import map_leaves
from harness.variants.arguments import unpinned
from harness.variants.contract import Contract, contract_of
from harness.variants.filling import refilled
from harness.variants.integers import Consecutive, Distinct, Partition, Permutation
from harness.variants.traits import Trait, has

AXIS_ARGUMENTS = frozenset(["dim", "dims", "dim0", "dim1", "dim2", "axis", "axes"])
# A group may hold many axes of one tensor, which then grows as a high power of their size.
_MOST_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Group:
    """Axes of one size that change together, each as (position among the arrays, axis)."""

    size: int
    axes: tuple[tuple[int, int], ...]
    # Whether arguments that equal the size, such as `normalized_shape`, change with it.
    in_arguments: bool = False


def equal_axes(call: Call, contract: Contract | None = None) -> list[Group]:
    by_size: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for position, (array, traits) in enumerate(zip(call.arrays, (contract or contract_of(call)).traits)):
        # Offsets are one more than what they count, and follow that.
        if position not in call.pinned and getattr(partition_in(traits), "form", "") != "offsets":
            for axis, size in enumerate(array.shape):
                by_size[size].append((position, axis))
    return [Group(size, tuple(axes)) for size, axes in by_size.items() if size]


def strands(call: Call, group: Group) -> list[tuple[tuple[int, int], ...]]:
    """The group's axes, in sets that stay equal: one axis of tensors of one rank, as in q, k and v."""
    found: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for position, axis in group.axes:
        found[call.arrays[position].ndim, axis].append((position, axis))
    return list(map(tuple, found.values()))


def size_groups(call: Call, contract: Contract | None = None) -> list[Group]:
    """Every set of equal axes, then its likely parts: those that broadcast together, and single strands."""
    groups = equal_axes(call, contract)
    for group in list(groups):
        aligned: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for position, axis in group.axes:
            aligned[axis - call.arrays[position].ndim].append((position, axis))
        parts = [*map(tuple, aligned.values()), *strands(call, group)[:4]]
        groups += [Group(group.size, part) for part in parts]
    return list(dict.fromkeys(groups))


def resized(call: Call, group: Group, size: int, contract: Contract | None = None) -> list[Call]:
    """The ways to give the group another size. The reference has yet to say which of them make sense."""
    # An argument that equals the size more likely stands for it than not.
    choices = (True, False) if names_size(call, group.size) else (False,)
    calls = (with_sizes(call, {replace(group, in_arguments=choice): size}, contract) for choice in choices)
    return list(filter(None, calls))


def names_size(call: Call, size: int) -> bool:
    """Whether an argument equals the size."""
    leaves: list[Any] = []
    map_leaves(lambda leaf, _: leaves.append(leaf), (call.args, _sizing(call.kwargs)))
    return size > 1 and any(type(leaf) is int and leaf == size for leaf in leaves)


def with_sizes(call: Call, sizes: Mapping[Group, int], contract: Contract | None = None) -> Call | None:
    """None if a tensor would grow huge, the contract cannot be kept, or an index would point at nothing."""
    contract = contract or contract_of(call)
    shapes = [list(array.shape) for array in call.arrays]
    for group, size in sizes.items():
        for position, axis in group.axes:
            shapes[position][axis] = size
    if any(_extent(new) > max(_MOST_ELEMENTS, 4 * _extent(x.shape)) for new, x in zip(shapes, call.arrays)):
        return None
    renamed = {group.size: size for group, size in sizes.items() if group.in_arguments}
    arrays, traits = list(call.arrays), list(contract.traits)
    for at, (before, shape) in enumerate(zip(call.arrays, map(tuple, shapes))):
        if partition := partition_in(traits[at]):
            arrays[at] = _divided(before, partition, shape[0], sizes)
            # An argument such as `max_seqlen`.
            longest = [int(partition.lengths(x).max(initial=0)) for x in (before, arrays[at])]
            renamed.setdefault(*longest)
            continue
        if before.shape != shape:
            arrays[at] = refilled(before, shape, traits[at], at, contract.is_related(at))
        if before.dtype.kind in "iu" and arrays[at].size and at not in call.pinned:
            if (folded := _folded(arrays[at], before, traits[at], sizes)) is None:
                return None
            arrays[at], limit = folded
            traits[at] = tuple(
                replace(trait, limit=min(limit, trait.limit)) if isinstance(trait, Distinct) else trait
                for trait in traits[at]
            )
    emptied = {not x.size for x in unpinned(call.with_arrays(arrays)).values() if x.dtype.kind == "i"}
    # Indices without their offsets crash even stock kernels.
    if len(emptied) > 1 and 0 in sizes.values():
        return None
    changed = [at for at, array in enumerate(arrays) if array is not call.arrays[at]]
    sizing = call.args, _sizing(call.kwargs)
    args, kwargs = map_leaves(lambda leaf, _: renamed.get(leaf, leaf) if type(leaf) is int else leaf, sizing)
    call = replace(call, arrays=arrays, args=args, kwargs=call.kwargs | kwargs)
    with np.errstate(all="ignore"):
        return replace(contract, traits=tuple(traits)).restored(call, changed)


def _extent(shape: Sequence[int]) -> int:
    """An empty batch saves nothing where a mask is made for the other axes."""
    return math.prod(max(size, 1) for size in shape)


def partition_in(traits: Sequence[Trait]) -> Partition | None:
    return next((trait for trait in traits if isinstance(trait, Partition)), None)


def _divided(array: Array, partition: Partition, length: int, sizes: Mapping[Group, int]) -> Array:
    lengths, new = partition.lengths(array), {group.size: size for group, size in sizes.items()}
    count = new.get(lengths.size, lengths.size) if partition.form == "offsets" else length
    total = new.get(int(lengths.sum()), int(lengths.sum()))
    if (count, total) == (lengths.size, lengths.sum()):
        return array
    if partition.form == "offsets" and not partition.may_be_empty and lengths.size not in new:
        count = max(1, min(count, total))
    return partition.divided(array, count, total).astype(array.dtype)


def _folded(
    array: Array, before: Array, traits: Sequence[Trait], sizes: Mapping[Group, int]
) -> tuple[Array, int] | None:
    """Indices and lengths brought inside every axis that they fitted, and the limit that they are below.

    An index out of range would not be a clean exception on a GPU, or in a raw kernel.
    """
    highest = int(before.max())
    limit = highest + 1
    for group, size in () if has(traits, Consecutive, Permutation) and array is not before else sizes.items():
        # A value that equals the size is a length, not an index.
        lengths = highest == group.size
        if lengths and size > highest and array.itemsize >= 4 and not has(traits, Distinct):
            array = np.where(array == highest, size, array).astype(array.dtype)
        elif size + lengths <= highest <= group.size and (highest > 1 or group.size <= 2 or not size):
            # What looks like an index may be a length too, and the example then has no 0.
            limit = min(limit, size + lengths)
            lowest = int(before.min() > 0 and (lengths or (limit > 1 and array.ndim == 1 and not traits)))
            if limit <= lowest:
                return None
            folded = lowest + (array - lowest) % (limit - lowest)
            array = np.asarray(np.where(array >= limit, folded, array))
    return array, limit


def _sizing(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key not in AXIS_ARGUMENTS}
