"""Dtypes by name, and what each one can represent."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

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
    """Its facts are looked up when first needed, as ml_dtypes takes most of a second to import."""

    name: str

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(np if self.name in _OF_NUMPY else import_module("ml_dtypes"), self.name))

    @cached_property
    def inexact(self) -> bool:
        return self.numpy.kind not in "biu"

    @cached_property
    def complex(self) -> bool:
        return self.numpy.kind == "c"

    @cached_property
    def roundoff(self) -> float:
        return self._limit("eps", 0.0) / 2

    @cached_property
    def largest(self) -> float:
        return self._limit("max", float("inf"))

    @cached_property
    def underflow(self) -> float:
        """Absolute error near zero. Only bfloat16 and wider dtypes may flush their subnormals."""
        if self.name == "float16":
            return 2 * self._limit("smallest_subnormal", 0.0)
        return 0.0 if self.quantised else self._limit("smallest_normal", 0.0)

    @cached_property
    def half(self) -> bool:
        return self.roundoff > 1e-6

    @cached_property
    def quantised(self) -> bool:
        """Whether it is an 8-bit float: a format to store values in, and none to compute in."""
        return self.inexact and self.numpy.itemsize == 1

    def _limit(self, name: str, of_integers: float) -> float:
        if not self.inexact:
            return of_integers
        return float(getattr(import_module("ml_dtypes").finfo(self.numpy), name))


_OF_NUMPY = """float64 float32 float16 complex128 complex64
    int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool""".split()
DTYPES = {name: DType(name) for name in (*_OF_NUMPY, "bfloat16", *FLOAT8S)}


@cache
def _by_numpy() -> dict[np.dtype[Any], DType]:
    return {dtype.numpy: dtype for dtype in DTYPES.values()}


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise unknown_name("dtype", name, ALL_DTYPES)
    return DTYPES[name]


def dtype_of(array: Array) -> DType:
    return _by_numpy()[array.dtype]


def counterpart(dtype: DType, *, complex: bool) -> DType:
    """The real or complex dtype of the same precision."""
    if dtype.complex == complex:
        return dtype
    double = dtype.name in ("float64", "complex128")
    return DTYPES[(COMPLEX if complex else WIDE_FLOATS)[0 if double else 1]]


def widen(array: Array, *, copy: bool = False) -> Array:
    """The same values, dense, in float64 or complex128. Integers and booleans keep their dtype."""
    dtype = _by_numpy()[array.dtype]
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
