"""Dtypes by name, and what each one can represent."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from harness.model.blocks import dense_copy
from harness.model.errors import unknown_name

Array = NDArray[Any]

WIDE_FLOATS = ("float64", "float32")
HALVES = ("float16", "bfloat16")
FLOATS = WIDE_FLOATS + HALVES
FLOAT8S = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
COMPLEX = ("complex128", "complex64")
INTEGERS = ("int64", "int32")
BOOL = ("bool",)
ALL_DTYPES = FLOATS + COMPLEX + INTEGERS + BOOL
FLOAT32_ROUNDOFF = 2.0**-24
# The reference rounds too, so float64 is given a few steps.
FLOAT64_ROUNDOFF = 4 * 2.0**-53


@dataclass(frozen=True)
class DType:
    name: str
    numpy: np.dtype[Any]
    inexact: bool = False
    complex: bool = False
    roundoff: float = 0.0
    largest: float = float("inf")
    # Absolute error near zero. Only bfloat16 and wider dtypes may flush their subnormals.
    underflow: float = 0.0

    @property
    def half(self) -> bool:
        return self.roundoff > 1e-6

    @property
    def quantised(self) -> bool:
        """Whether it is an 8-bit float: a format to store values in, and none to compute in."""
        return self.inexact and self.numpy.itemsize == 1


def _describe(scalar: Any) -> DType:
    numpy = np.dtype(scalar)
    if numpy.kind in "biu":
        return DType(numpy.name, numpy)
    info = ml_dtypes.finfo(numpy)
    underflow = 2 * float(info.smallest_subnormal) if numpy == np.float16 else float(info.smallest_normal)
    if numpy.itemsize == 1:
        underflow = 0.0
    return DType(numpy.name, numpy, True, numpy.kind == "c", float(info.eps) / 2, float(info.max), underflow)


_NUMPY_NAMES = (
    "float64 float32 float16 complex128 complex64 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool"
)
_SCALARS = [*_NUMPY_NAMES.split(), *(getattr(ml_dtypes, name) for name in ("bfloat16", *FLOAT8S))]
DTYPES = {dtype.name: dtype for dtype in map(_describe, _SCALARS)}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise unknown_name("dtype", name, ALL_DTYPES)
    return DTYPES[name]


def dtype_of(array: Array) -> DType:
    return _BY_NUMPY[array.dtype]


def counterpart(dtype: DType, *, complex: bool) -> DType:
    """The real or complex dtype of the same precision."""
    if dtype.complex == complex:
        return dtype
    double = dtype.name in ("float64", "complex128")
    return DTYPES[(COMPLEX if complex else WIDE_FLOATS)[0 if double else 1]]


def widen(array: Array, *, copy: bool = False) -> Array:
    """The same values, dense, in float64 or complex128. Integers and booleans keep their dtype."""
    dtype = _BY_NUMPY[array.dtype]
    wide = np.complex128 if dtype.complex else np.float64 if dtype.inexact else array.dtype
    if copy or wide != array.dtype:
        return dense_copy(array, wide)
    return array.astype(wide, order="C", copy=False)


def as_array(value: Any) -> Array:
    """`np.asarray`, but an array that lives on a device stays there."""
    return value if hasattr(value, "tensor") else np.asarray(value)


def map_present(change: Callable[[Array], Array], arrays: Iterable[Array | None]) -> list[Array | None]:
    """For cotangents and gradients, any of which may be None."""
    return [None if array is None else change(array) for array in arrays]


def round_to(values: Any, dtype: DType) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return as_array(values).astype(dtype.numpy, order="C")
