"""NumPy's functions in terms of torch's, by name, for DeviceArray.

Each of FUNCTIONS takes the DeviceArray that NumPy asked, and then NumPy's own arguments.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness.model.dtypes import DTYPES

TORCH_DTYPES = {dtype.numpy: getattr(torch, name) for name, dtype in DTYPES.items() if hasattr(torch, name)}
REDUCTIONS = ("sum", "max", "min", "any", "all", "mean")
_SAME_NAME = """add subtract multiply negative absolute sign sqrt square minimum maximum fmin fmax copysign
    less less_equal greater greater_equal not_equal isfinite isnan isinf logical_and logical_or logical_not
    bitwise_and bitwise_or exp floor hypot matmul"""
UFUNCS: dict[str, Callable[..., torch.Tensor]] = {
    name: getattr(torch, name) for name in _SAME_NAME.split()
} | {
    "divide": torch.true_divide,
    "equal": torch.eq,
    "invert": torch.bitwise_not,
    "power": torch.pow,
    "rint": torch.round,
    "conjugate": torch.conj_physical,
}


def _filled(value: Any) -> Callable[..., torch.Tensor]:
    def like(_: Any, array: Any, dtype: Any = None, shape: Any = None) -> Any:
        wanted = TORCH_DTYPES[np.dtype(array.dtype if dtype is None else dtype)]
        return array.tensor.new_full(array.shape if shape is None else shape, value, dtype=wanted)

    return like


def _reduction(name: str) -> Callable[..., Any]:
    return lambda _, array, *args, **options: getattr(array, name)(*args, **options)


def _resized(_: Any, array: Any, shape: tuple[int, ...]) -> Any:
    size = int(np.prod(shape))
    return array.tensor.reshape(-1).repeat(-(-size // array.size))[:size].reshape(shape)


def _count_nonzero(_: Any, array: Any, axis: int | None = None) -> Any:
    return int(array.tensor.count_nonzero()) if axis is None else array.tensor.count_nonzero(axis)


def _sorted(_: Any, array: Any, axis: int | None = -1) -> Any:
    return (array.tensor.reshape(-1).sort() if axis is None else array.tensor.sort(axis)).values


def _diff(home: Any, array: Any, *, prepend: Any = ()) -> Any:
    tensor, before = home.alike(array, prepend) if len(prepend) else (array.tensor, None)
    return tensor.diff(prepend=before)


def _linspace(home: Any, start: Any, stop: Any, count: int, *, axis: int) -> Any:
    start, stop = (operand[..., None] for operand in home.alike(start, stop))
    shares = torch.linspace(0, 1, count, dtype=start.dtype, device=start.device)
    return torch.lerp(start, stop, shares).movedim(-1, axis)


def _isclose(home: Any, first: Any, second: Any, rtol: float, atol: float) -> Any:
    first, second = home.alike(first, second)
    return torch.isclose(first, second, rtol, float(atol))


def _cholesky(_: Any, array: Any) -> Any:
    factor, failed = torch.linalg.cholesky_ex(array.tensor)
    if failed.any():
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return factor


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in REDUCTIONS},
    "ndim": lambda _, array: array.ndim,
    "shape": lambda _, array: array.shape,
    "ravel": lambda _, array: array.ravel(),
    "real": lambda _, array: array.real,
    "where": lambda home, at, yes, no: torch.where(home.beside(at, torch.bool), *home.alike(yes, no)),
    "resize": _resized,
    "zeros_like": _filled(0),
    "empty_like": _filled(0),
    "ones_like": _filled(1),
    "count_nonzero": _count_nonzero,
    "flatnonzero": lambda _, array: array.tensor.reshape(-1).nonzero().reshape(-1).cpu().numpy(),
    "clip": lambda home, *values: torch.clamp(*home.alike(*values)),
    "round": lambda _, array: array.tensor.round(),
    "array_equal": lambda home, *pair: torch.equal(*home.alike(*pair)),
    "isclose": _isclose,
    "isin": lambda home, array, values: torch.isin(*home.alike(array, values)),
    "vdot": lambda home, *pair: torch.vdot(*(operand.reshape(-1) for operand in home.alike(*pair))).item(),
    "nan_to_num": lambda _, array, **options: torch.nan_to_num(array.tensor, **options),
    "broadcast_to": lambda _, array, shape: array.tensor.broadcast_to(shape),
    "diagonal": lambda _, array, offset, first, second: array.tensor.diagonal(offset, first, second),
    "sort": _sorted,
    "diff": _diff,
    "linspace": _linspace,
    "cholesky": _cholesky,
    "det": lambda _, array: torch.linalg.det(array.tensor),
    "flip": lambda _, array, axis=None: array.tensor.flip([*range(array.ndim)] if axis is None else [axis]),
    "take": lambda home, array, at, axis: home.beside(array).index_select(axis, home.beside(at, torch.int64)),
    "concatenate": lambda home, parts, *, dtype: torch.cat(
        [home.beside(part, TORCH_DTYPES[np.dtype(dtype)]) for part in parts]
    ),
}
