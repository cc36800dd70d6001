"""Strided slice assignment: what its arguments mean, and the torch function."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.helpers.tensors import as_tensor

if TYPE_CHECKING:
    from torch import Tensor

MAX_RANK = 6

Index = tuple[slice | int | None, ...]


def set_value(
    x: Any,
    value: Any,
    axes: Any,
    starts: Any,
    ends: Any,
    steps: Any,
    decrease_axes: Any = (),
    none_axes: Any = (),
) -> "Tensor":
    """A copy of `x` with a slice replaced by `value`; differentiable in both.

    Axis `axes[i]` is sliced `starts[i]:ends[i]:steps[i]`, or, if in `decrease_axes`, indexed by `starts[i]`.
    `none_axes` are the positions of None in the whole index: `x[1, None, ::2]` has `none_axes=[1]`.
    """
    x = as_tensor(x)
    index = slice_index(x.shape, axes, starts, ends, steps, decrease_axes, none_axes)
    ascending, reversed_axes = _ascending(index, x.shape)
    result = x.clone()
    target = result[ascending]
    value = as_tensor(value, x.dtype).to(x.device)
    value = value.reshape(fitted_shape(value.shape, target.shape)).expand_as(target)
    target.copy_(value.flip(reversed_axes) if reversed_axes else value)
    return result


def slice_index(
    shape: Sequence[int],
    axes: Any,
    starts: Any,
    ends: Any,
    steps: Any,
    decrease_axes: Any = (),
    none_axes: Any = (),
) -> Index:
    """The index that set_value's arguments stand for, as it would be written in `x[...]` in NumPy."""
    rank = len(shape)
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"set_value takes ranks 1 to {MAX_RANK}, but x has shape {tuple(shape)}")
    axes, starts, ends, steps = _axes("axes", axes, rank), _ints(starts), _ints(ends), _ints(steps)
    counts = [len(axes), len(starts), len(ends), len(steps)]
    if len(set(counts)) > 1:
        raise ValueError(f"axes, starts, ends and steps must be equally long, but have lengths {counts}")
    if 0 in steps:
        raise ValueError(f"a step cannot be 0, but steps is {steps}")
    slices = [slice(None)] * rank
    for axis, start, end, step in zip(axes, starts, ends, steps):
        slices[axis] = slice(start, end, step)
    index: list[slice | int | None] = list(slices)
    for axis in _axes("decrease_axes", decrease_axes, rank):
        index[axis] = _single_position(slices[axis], axis, shape[axis])
    for position in sorted(_axes("none_axes", none_axes, rank + len(_ints(none_axes)))):
        index.insert(position, None)
    return tuple(index)


def fitted_shape(value_shape: Sequence[int], slice_shape: Sequence[int]) -> tuple[int, ...]:
    """The value's shape without surplus leading axes of size 1, once it is seen to broadcast to the slice."""
    shape = tuple(value_shape)
    while len(shape) > len(slice_shape) and shape[0] == 1:
        shape = shape[1:]
    pairs = zip(reversed(shape), reversed(slice_shape))
    if len(shape) > len(slice_shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"value of shape {tuple(value_shape)} does not broadcast to slice shape {tuple(slice_shape)}"
        )
    return shape


def _ints(given: Any) -> list[Any]:
    """A number or a sequence of them, each an int, a one-element tensor or None, as a list."""
    is_sequence = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    return [None if item is None else _int(item) for item in (given if is_sequence else [given])]


def _int(item: Any) -> int:
    if hasattr(item, "shape"):
        if np.prod(tuple(item.shape)) != 1:
            raise ValueError(f"a bound or step must have one element, not shape {tuple(item.shape)}")
        item = item.item()
    return operator.index(item)


def _axes(name: str, given: Any, rank: int) -> list[int]:
    axes = _ints(given)
    if not all(-rank <= axis < rank for axis in axes):
        raise IndexError(f"{name} {axes} must be from {-rank} to {rank - 1}")
    normalized = [axis % rank for axis in axes]
    if len(set(normalized)) < len(axes):
        raise ValueError(f"{name} {axes} names an axis twice")
    return normalized


def _single_position(part: slice, axis: int, size: int) -> int:
    position = part.start or 0
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for axis {axis}, of size {size}")
    if (count := len(range(size)[part])) > 1:
        raise ValueError(f"axis {axis} is in decrease_axes, but its slice has {count} elements")
    return position


def _ascending(index: Index, shape: Sequence[int]) -> tuple[Index, list[int]]:
    """The same elements under positive steps, which are all that torch has, and the axes thereby reversed."""
    sizes = iter(shape)
    ascending: list[slice | int | None] = []
    reversed_axes = []
    for part in index:
        size = 1 if part is None else next(sizes)
        if isinstance(part, slice):
            taken = range(size)[part]
            if taken.step < 0:
                taken = taken[::-1]
                reversed_axes.append(sum(not isinstance(earlier, int) for earlier in ascending))
            part = slice(taken[0], taken[-1] + 1, min(taken.step, size)) if taken else slice(0, 0)
        ascending.append(part)
    return tuple(ascending), reversed_axes
