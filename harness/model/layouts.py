"""Memory layouts, as NumPy views into one flat buffer."""

import math
from collections.abc import Sequence
from ctypes import addressof, c_char

import numpy as np

from harness.model.blocks import copy_into
from harness.model.dtypes import Array, dtype_of

LAYOUTS = ("dense", "transposed", "stepped", "offset", "stride-0", "channels-last")
_OFFSET = 3
# In bytes. Frameworks allocate so, NumPy does not, and a kernel's vector loads may rely on it.
ALIGNMENT = 64


def view_into(storage: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """A view of the flat `storage`, with strides and offset counted in elements."""
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])


def storage_of(array: Array) -> tuple[Array, tuple[int, ...], int]:
    """The flat buffer, strides and offset from which `view_into` rebuilds `array`."""
    base = array.base
    if not (isinstance(base, np.ndarray) and base.ndim == 1 and base.dtype == array.dtype and array.size):
        return array.reshape(-1), _dense_strides(array.shape), 0
    size = array.itemsize
    offset = (array.ctypes.data - base.ctypes.data) // size
    return base, tuple([stride // size for stride in array.strides]), offset


def is_plain(array: Array) -> bool:
    """Whether the array is dense and fills its buffer."""
    base = array.base
    return array.flags.c_contiguous and (not isinstance(base, np.ndarray) or base.nbytes == array.nbytes)


def aligned_copy(array: Array) -> Array:
    """A dense copy that starts at a multiple of ALIGNMENT."""
    if isinstance(array, np.generic):
        # Arithmetic on an array with no axes gives a scalar.
        array = np.asarray(array)
    if type(array) is not np.ndarray or not array.size:
        return array.copy()
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8).data
    start = -addressof(c_char.from_buffer(memory)) % ALIGNMENT
    return copy_into(np.frombuffer(memory, array.dtype, array.size, start).reshape(array.shape), array)


def copy_with_layout(array: Array) -> Array:
    if is_plain(array):
        return aligned_copy(array)
    storage, strides, offset = storage_of(array)
    return view_into(aligned_copy(storage), array.shape, strides, offset)


def relayout(array: Array, layout: str) -> Array | None:
    """The array in another layout with poison in the gaps, or None if its shape has no such layout.

    Every layout keeps the values but "stride-0", which repeats the first slice along an axis.
    """
    shape = array.shape
    if layout == "dense":
        return array.copy()
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not array.size or not (long_axes or layout == "offset"):
        return None
    strides, offset = list(_dense_strides(shape)), 0
    if layout == "transposed":
        if len(long_axes) < 2:
            return None
        order = list(range(array.ndim))
        inner, outer = long_axes[-1], long_axes[-2]
        order[inner], order[outer] = outer, inner
        strides = _strides_in_order(shape, order)
    elif layout == "channels-last":
        if array.ndim not in (4, 5) or shape[1] == 1:
            return None
        strides = _strides_in_order(shape, [0, *range(2, array.ndim), 1])
    elif layout == "stepped":
        # Rows are padded as well, so that the array is not a dense one with a single wider step.
        strides = list(_dense_strides((*shape[:-1], 2 * shape[-1] + 1)))
        strides[-1] = 2
    elif layout == "offset":
        offset = _OFFSET
    elif layout == "stride-0":
        axis = long_axes[0]
        array = array.take([0], axis)
        strides = list(_dense_strides(array.shape))
        strides[axis] = 0
    # Never shorter than a dense array, so that a kernel which ignores strides reads poison, not other memory.
    extent = max(1 + sum((size - 1) * stride for size, stride in zip(shape, strides)), math.prod(shape))
    storage = np.full(offset + extent, _poison(array), array.dtype)
    view = view_into(storage, shape, strides, offset)
    view[...] = array
    return view


def expanded(array: Array) -> Array:
    """Ones that all share one element, as the cotangent of a sum does."""
    storage = np.full(array.size, _poison(array), array.dtype)
    storage[0] = 1
    return view_into(storage, array.shape, [0] * array.ndim, 0)


def layout_of(array: Array) -> str:
    """The entry of LAYOUTS that best describes the array."""
    if is_plain(array) or not array.size:
        return "dense"
    if array.flags.c_contiguous:
        return "offset"
    steps = [(stride, size) for stride, size in zip(array.strides, array.shape) if size > 1]
    if any(stride == 0 for stride, _ in steps):
        return "stride-0"
    if array.itemsize + sum(stride * (size - 1) for stride, size in steps) > array.nbytes:
        return "stepped"
    channels_last = array.ndim in (4, 5) and np.moveaxis(array, 1, -1).flags.c_contiguous
    return "channels-last" if channels_last else "transposed"


def _poison(array: Array) -> object:
    if dtype_of(array).inexact:
        return np.nan
    # An index stays in range, so that reading a gap gives a wrong number and not a crash.
    return array.max()


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(_strides_in_order(shape, range(len(shape))))


def _strides_in_order(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides
