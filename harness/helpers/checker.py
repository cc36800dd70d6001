"""Assertions about permutations, for torch tensors on any device and for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.helpers.arrangements import check_permutable

# Closeness is torch.allclose's, widened to a step of the half-precision dtypes.
_RELATIVE, _ABSOLUTE = 1e-5, 1e-8
_HALF_STEPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


class Checker:
    """Each method raises AssertionError, under `python -O` too, naming the first offending row."""

    @staticmethod
    def is_permutation(x: Any) -> None:
        """The 1-D `x` holds each of 0..N-1 once."""
        array = _array(x)
        if array.ndim != 1:
            raise AssertionError(f"a permutation is 1-D, but this has shape {array.shape}")
        Checker.are_permutations(array)

    @staticmethod
    def are_permutations(x: Any, dim: int = -1) -> None:
        """Every slice along `dim` holds each of 0..N-1 once."""
        rows = _rows(x, dim)
        identity = np.arange(rows.shape[-1])
        wrong = (np.sort(rows) != identity).any(-1)
        if wrong.any():
            at = _first(wrong)
            raise AssertionError(
                f"{_row_name(at)} is not a permutation of 0..{identity[-1]}: "
                f"{_brief(rows[at])} lacks {np.setdiff1d(identity, rows[at])[0]}"
            )

    @staticmethod
    def contains_identity(x: Any, dim: int = -1) -> None:
        """Some slice along `dim` is 0..N-1 in order."""
        rows = _rows(x, dim)
        identities = _is_identity(rows)
        if not identities.size:
            raise AssertionError("no row is the identity: there are no rows")
        if not identities.any():
            at = _first(~identities)
            raise AssertionError(f"no row is the identity; {_row_name(at)} is {_brief(rows[at])}")

    @staticmethod
    def not_contain_identity(x: Any, dim: int = -1) -> None:
        """No slice along `dim` is 0..N-1 in order."""
        identities = _is_identity(_rows(x, dim))
        if identities.any():
            raise AssertionError(f"{_row_name(_first(identities))} is the identity")

    @staticmethod
    def batch_permute(perm: Any, x: Any, x_permuted: Any) -> None:
        """`x_permuted` is close to `x[perm]`, for `perm` of shape `[..., N]` and `x` of `[N, *rest]`."""
        rows, source, actual = _array(perm), _array(x), _array(x_permuted)
        try:
            check_permutable(rows.shape, source.shape)
        except ValueError as error:
            raise AssertionError(str(error)) from None
        if actual.shape != rows.shape + source.shape[1:]:
            raise AssertionError(f"x_permuted has shape {actual.shape}, not {rows.shape + source.shape[1:]}")
        outside = ~np.isin(rows, np.arange(len(source))).all(-1)
        if outside.any():
            at = _first(outside)
            raise AssertionError(f"{_row_name(at)} of perm leaves 0..{len(source) - 1}: {_brief(rows[at])}")
        expected = source[rows.astype(np.int64)]
        relative = max(_HALF_STEPS.get(_dtype_name(array), _RELATIVE) for array in (x, x_permuted))
        wrong = ~_close(actual, expected, relative)
        if wrong.any():
            at = _first(wrong)
            raise AssertionError(
                f"{_row_name(at[: rows.ndim - 1])} of x_permuted is not x[perm]: "
                f"at {list(at)} it has {actual[at]}, not {expected[at]}"
            )


def _dtype_name(x: Any) -> str:
    return str(getattr(x, "dtype", "")).removeprefix("torch.")


def _array(x: Any) -> NDArray[Any]:
    is_half = _dtype_name(x) in _HALF_STEPS
    if hasattr(x, "__torch_function__"):
        return (x.float() if is_half else x).numpy(force=True)
    return np.asarray(x, np.float32 if is_half else None)


def _rows(x: Any, dim: int) -> NDArray[Any]:
    array = _array(x)
    if not -array.ndim <= dim < array.ndim:
        raise AssertionError(f"shape {array.shape} has no axis {dim}")
    return np.moveaxis(array, dim, -1)


def _is_identity(rows: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((rows == np.arange(rows.shape[-1])).all(-1))


def _close(actual: NDArray[Any], expected: NDArray[Any], relative: float) -> NDArray[np.bool_]:
    if actual.dtype.kind in "biu" and expected.dtype.kind in "biu":
        return actual == expected
    # The absolute term shrinks with the data, or any order of tiny values would pass.
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.isclose(actual, expected, relative, _ABSOLUTE * min(float(scale), 1.0), equal_nan=True)


def _first(flags: Any) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))


def _row_name(at: tuple[int, ...]) -> str:
    return f"row {at if len(at) > 1 else at[0] if at else 0}"


def _brief(row: NDArray[Any]) -> str:
    return np.array2string(row, threshold=16, edgeitems=4, separator=", ", max_line_width=200)
