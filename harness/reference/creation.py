"""Ops that make a tensor, or overwrite all of one. A `dtype` is given by its name, such as "float32"."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from harness.model.dtypes import ALL_DTYPES, Array, dtype_named
from harness.model.op import Op, in_pytorch, op
from harness.reference import _indexing
from harness.reference._indexing import movement
from harness.reference._pointwise import ORDERED
from harness.reference._randomness import FALSE_ALARM, require_independent

PLACED = "dtype, layout=None, device=..., pin_memory=..."


def _in_dtype(values: Array, dtype: Any) -> Array:
    """Floating values stay wide, as every reference's do."""
    wanted = dtype_named(str(dtype).removeprefix("torch."))
    return values.astype(complex if wanted.complex else float if wanted.inexact else wanted.numpy)


@in_pytorch(f"size, fill_value, {PLACED}")
@movement
def full(*, size: Sequence[int], fill_value: Any, dtype: Any) -> Array:
    return _in_dtype(np.full(size, fill_value), dtype)


@in_pytorch("input, fill_value, dtype=None, layout=None, device=..., pin_memory=..., memory_format=...")
@movement
def full_like(x: Array, *, fill_value: Any) -> Array:
    return np.full(x.shape, fill_value, x.dtype)


@in_pytorch(f"start, end, step, {PLACED}", f"end, {PLACED}")
@op(dtypes=ORDERED)
def arange(*, start: float = 0, end: float, step: float = 1, dtype: Any) -> Array:
    if not step or (end - start) * step < 0:
        raise ValueError(f"steps of {step} do not lead from {start} to {end}")
    return _in_dtype(start + step * np.arange(math.ceil((end - start) / step)), dtype)


@movement
def fill(x: Array, *, value: Any) -> Array:
    return np.broadcast_to(_indexing.fill_value(value, x), x.shape, subok=True)


@fill.vjp
def _(g: Array, y: Array, x: Array, *, value: Any) -> dict[str, Array]:
    return {"value": g}


@in_pytorch("input, src, non_blocking=...")
@op(dtypes=ALL_DTYPES, exact=True)
def copy(x: Array, src: Array) -> Array:
    """`src` in the shape and dtype of `x`, which is what `x.copy_(src)` leaves there."""
    return np.broadcast_to(src, x.shape, subok=True).astype(x.dtype)


@copy.vjp
def _(g: Array, y: Array, x: Array, src: Array) -> dict[str, Array]:
    return {"src": g}


@in_pytorch(f"size, generator=..., {PLACED}")
@op(random=True)
def rand(*, size: Sequence[int], dtype: Any) -> Array:
    return np.random.default_rng(0).random(size)


@in_pytorch(f"size, generator=..., {PLACED}")
@op(random=True)
def randn(*, size: Sequence[int], dtype: Any) -> Array:
    return np.random.default_rng(0).standard_normal(size)


def _judge_by_distribution(
    sampler: Op, low: float, high: float, share_below: Callable[[Array], Array]
) -> None:
    @sampler.properties
    def _(actual: Array, *, size: Sequence[int], dtype: Any) -> None:
        if not (inside := np.isfinite(actual) & (low <= actual) & (actual < high)).all():
            raise AssertionError(f"{actual[~inside][0]} is not a finite number in [{low}, {high})")
        if not actual.size:
            return
        ordered = np.sort(actual, None)
        gaps = np.abs(share_below(ordered) - (np.arange(actual.size) + 0.5) / actual.size)
        # The Dvoretzky-Kiefer-Wolfowitz inequality, and one step of bfloat16.
        if gaps.max() > math.sqrt(math.log(1 / FALSE_ALARM) / (2 * actual.size)) + 2**-7:
            at = gaps.argmax()
            found, due = at / actual.size, share_below(ordered[at])
            raise AssertionError(f"{found:.1%} of the values are below {ordered[at]:.3g}, not {due:.1%}")
        require_independent(share_below(actual) < 0.5, inside, 0.5, "on one side of the median")

    sampler.follow(lambda actual, **_: actual)


_judge_by_distribution(rand, 0, 1, lambda values: values)
_judge_by_distribution(randn, -math.inf, math.inf, ndtr)
