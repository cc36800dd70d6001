"""Combinations and batches of permutations, as differentiable torch functions."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from harness.helpers.tensors import as_tensor, take_rows

if TYPE_CHECKING:
    from torch import Tensor


def combinations(x: Any, r: int = 2, with_replacement: bool = False) -> "Tensor":
    """Every choice of `r` elements of the 1-D `x`, one a row, in the order of itertools.

    With `r = 0` the shape is `(0,)`, and with no such row `(0, r)`. Raises TypeError unless `x` is 1-D,
    and ValueError for a negative `r`.
    """
    x = as_tensor(x)
    return take_rows(x, combination_indices(x.shape, r, with_replacement))


def combination_indices(shape: Sequence[int], r: int, with_replacement: bool) -> NDArray[np.int64]:
    """The index for which `x[index]` is the combinations of an `x` of `shape`."""
    if len(shape) != 1:
        raise TypeError(f"combinations takes a 1-D tensor, not one of shape {tuple(shape)}")
    if operator.index(r) < 0:
        raise ValueError(f"r must not be negative, but is {r}")
    if r == 0:
        return np.zeros(0, np.int64)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    # Given the count, NumPy refuses a result too large for memory at once, instead of growing towards it.
    count = math.comb(shape[0] + r - 1 if with_replacement else shape[0], r)
    # itertools sets aside `r` slots even when it has no row to give.
    rows = choose(range(shape[0]), r) if count else ()
    return np.fromiter(itertools.chain.from_iterable(rows), np.int64, count * r).reshape(count, r)


def batch_permute(perm: Any, x: Any) -> "Tensor":
    """`x[perm]`: for `perm` of shape `[..., N]` and `x` of shape `[N, *rest]`, shape `[..., N, *rest]`."""
    perm, x = as_tensor(perm), as_tensor(x)
    if perm.numel() and (perm.is_floating_point() or perm.is_complex()):
        raise TypeError(f"perm must hold integers, not {perm.dtype}")
    check_permutable(perm.shape, x.shape)
    return take_rows(x, perm)


def check_permutable(perm_shape: Sequence[int], shape: Sequence[int]) -> None:
    if not perm_shape or not shape or perm_shape[-1] != shape[0]:
        raise ValueError(
            f"perm and x need shapes [..., N] and [N, ...], not {tuple(perm_shape)} and {tuple(shape)}"
        )
