"""Unary, binary and special functions."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from harness.backends.array_ops.algebra import scaled
from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, is_whole, require
from harness.backends.jax_ops._conventions import floating


def div(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    require(rounding_mode in (None, "floor", "trunc"), f"there is no rounding_mode {rounding_mode!r}")
    if rounding_mode is None:
        return floating(jnp.true_divide)(x, other)
    if rounding_mode == "floor":
        return jnp.floor_divide(x, other)
    if is_whole(x):
        return lax.div(*jnp.broadcast_arrays(x, jnp.asarray(other, x.dtype)))
    return jnp.trunc(x / other)


def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    require(min is not None or max is not None, "clamp needs min or max")
    return jnp.clip(x, min, max)


def logit(x: Tensor, *, eps: float | None = None) -> Tensor:
    return special.logit(x if eps is None else jnp.clip(x, eps, 1 - eps))


_SAME_NAME = (
    "abs ceil conj floor fmax fmin fmod hypot imag logaddexp maximum minimum nan_to_num pow real remainder "
    "round sign square trunc"
)
_SAME_NAME_FLOATING = (
    "acos acosh angle asin asinh atan atan2 atanh copysign cos cosh exp exp2 expm1 log log10 log1p log2 "
    "reciprocal sin sinc sinh sqrt tan"
)
_SPECIAL = "digamma entr erf erfc erfcx erfinv i0 i0e i1 i1e log_ndtr ndtr ndtri xlog1py xlogy"

OPS: Bindings = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: floating(getattr(jnp, name)) for name in _SAME_NAME_FLOATING.split()},
    **{name: floating(getattr(special, name)) for name in _SPECIAL.split()},
    "add": lambda x, other, *, alpha=1: jnp.add(x, scaled(other, alpha)),
    "addcdiv": in_float32(lambda x, above, below, *, value=1: x + scaled(above / below, value)),
    "addcmul": in_float32(lambda x, first, second, *, value=1: x + scaled(first * second, value)),
    "clamp": clamp,
    "div": div,
    "frac": lambda x: jnp.modf(x)[0],
    "lerp": in_float32(lambda x, end, weight: x + weight * (end - x)),
    "lgamma": floating(special.gammaln),
    "logit": floating(logit),
    "mul": jnp.multiply,
    "neg": jnp.negative,
    "rsqrt": floating(lax.rsqrt),
    "sgn": jnp.sign,
    "sub": lambda x, other, *, alpha=1: jnp.subtract(x, scaled(other, alpha)),
}
