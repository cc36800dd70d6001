"""Unary, binary and special functions, and activations."""

from typing import Any

import paddle
from paddle.nn import functional

from harness.backends.paddle_ops._adapting import (
    Binding,
    Tensor,
    floating,
    is_integral,
    is_number,
    refuse_if,
    renamed,
    same_names,
    tensor_like,
    unsupported_if,
)


def _binary(function: Binding) -> Binding:
    def binding(x: Tensor, other: Any, **options: Any) -> Tensor:
        return function(tensor_like(x, other), tensor_like(other, x), **options)

    return binding


def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    bounds = [bound for bound in (min, max) if bound is not None]
    refuse_if(not bounds, "a call with neither bound")
    unsupported_if(not all(is_number(bound) or bound.ndim == 0 for bound in bounds), "bounds per element")
    unsupported_if(is_number(min) and is_number(max) and min > max, "a lower bound above the upper one")
    return paddle.clip(x, min, max)


def div(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    x = floating(x) if is_number(other) and rounding_mode is None else x
    return paddle.divide(x, tensor_like(other, x), rounding_mode=rounding_mode)


def power(x: Any, exponent: Any) -> Tensor:
    if not is_number(x) and not is_number(exponent) and is_integral(exponent):
        exponent = exponent.astype(x.dtype)
    return paddle.pow(tensor_like(x, exponent), exponent)


def nan_to_num(x: Tensor, **replacements: float | None) -> Tensor:
    # Paddle's own refusal is an assertion without a message.
    unsupported_if(x.dtype not in (paddle.float32, paddle.float64), str(x.dtype))
    return paddle.nan_to_num(x, **replacements)


OPS = {
    **same_names(paddle, "abs acos acosh angle asin asinh atan atanh ceil conj cos cosh exp expm1"),
    **same_names(paddle, "floor frac imag log log10 log1p log2 neg real reciprocal round rsqrt sgn sign sin"),
    **same_names(paddle, "sinh sqrt square tan trunc digamma erf erfinv i0 i0e i1 i1e lgamma logit"),
    **same_names(functional, "celu elu gelu glu hardsigmoid hardswish leaky_relu mish prelu relu relu6 selu"),
    **same_names(functional, "sigmoid silu softplus softsign tanh tanhshrink softmax log_softmax swiglu"),
    "add": _binary(paddle.add),
    "atan2": _binary(paddle.atan2),
    "clamp": clamp,
    "copysign": lambda x, other: paddle.copysign(floating(x), floating(other)),
    "div": div,
    "dropout": functional.dropout,
    "fmax": _binary(paddle.fmax),
    "fmin": _binary(paddle.fmin),
    "hardshrink": renamed(functional.hardshrink, lambd="threshold"),
    "hardtanh": renamed(functional.hardtanh, min_val="min", max_val="max"),
    "hypot": _binary(paddle.hypot),
    "lerp": lambda x, end, weight: paddle.lerp(x, end, tensor_like(weight, x)),
    "logaddexp": _binary(paddle.logaddexp),
    "logsigmoid": functional.log_sigmoid,
    "maximum": _binary(paddle.maximum),
    "minimum": _binary(paddle.minimum),
    "mul": _binary(paddle.multiply),
    "nan_to_num": nan_to_num,
    "pow": power,
    "remainder": _binary(paddle.remainder),
    "sinc": lambda x: paddle.sinc(floating(x)),
    "softshrink": renamed(functional.softshrink, lambd="threshold"),
    "sub": _binary(paddle.subtract),
    "threshold": functional.thresholded_relu,
}
