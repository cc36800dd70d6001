"""Unary, binary and special functions."""

from typing import Any

import mlx.core as mx

from harness.backends.array_ops.algebra import scaled
from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, is_whole, require
from harness.backends.mlx_ops._arguments import lacking


def div(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    require(rounding_mode in (None, "floor", "trunc"), f"there is no rounding_mode {rounding_mode!r}")
    if rounding_mode is None:
        return mx.divide(x, other)
    lacking(rounding_mode == "trunc" and is_whole(x), "truncating division of integers")
    return mx.floor_divide(x, other) if rounding_mode == "floor" else mx.trunc(x / other)


def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return mx.clip(x, min, max)


def logit(x: Tensor, *, eps: float | None = None) -> Tensor:
    x = x if eps is None else mx.clip(x, eps, 1 - eps)
    return mx.log(x / (1 - x))


def _ignoring_nan(pick: Any) -> Any:
    def binding(x: Tensor, other: Tensor) -> Tensor:
        return pick(mx.where(mx.isnan(x), other, x), mx.where(mx.isnan(other), x, other))

    return binding


_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh ceil conj cos cosh erf erfinv exp expm1 floor imag log log10 "
    "log1p log2 logaddexp maximum minimum nan_to_num pow real reciprocal remainder round rsqrt sign sin sinh "
    "sqrt square tan trunc"
)

OPS: Bindings = {
    **{name: getattr(mx, name) for name in _SAME_NAME.split()},
    "add": lambda x, other, *, alpha=1: mx.add(x, scaled(other, alpha)),
    "addcdiv": in_float32(lambda x, above, below, *, value=1: x + scaled(above / below, value)),
    "addcmul": in_float32(lambda x, first, second, *, value=1: x + scaled(first * second, value)),
    "clamp": clamp,
    "div": div,
    "fmax": _ignoring_nan(mx.maximum),
    "fmin": _ignoring_nan(mx.minimum),
    "lerp": in_float32(lambda x, end, weight: x + weight * (end - x)),
    "logit": in_float32(logit),
    "mul": mx.multiply,
    "neg": mx.negative,
    "sgn": mx.sign,
    "sub": lambda x, other, *, alpha=1: mx.subtract(x, scaled(other, alpha)),
}
