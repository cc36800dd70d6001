"""JAX's primitives in float64: in NumPy, which needs no compiling, or else by JAX itself on the CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from harness.model.dtypes import Array, dtype_of, round_to, widen


def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


def _reduction(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # With its axes kept, the judge knows a row's maximum for that of a softmax.
    return lambda x, *, axes, **_: function(x, tuple(axes), keepdims=True, **options).squeeze(tuple(axes))


def _extreme(function: Callable[..., Any], identity: float) -> Callable[..., Any]:
    return lambda x, **params: _reduction(function, **({} if x.size else {"initial": identity}))(x, **params)


def _scan(function: Callable[..., Any]) -> Callable[..., Any]:
    def scan(x: Array, *, axis: int, reverse: bool) -> Any:
        return np.flip(function(np.flip(x, axis), axis), axis) if reverse else function(x, axis)

    return scan


def _broadcast(x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    free_a = [axis for axis in range(a.ndim) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*summed_b, *batch_b)]

    def matrices(x: Array, *groups: Sequence[int]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    shape = [*(a.shape[axis] for axis in (*batch_a, *free_a)), *(b.shape[axis] for axis in free_b)]
    return (matrices(a, batch_a, free_a, summed_a) @ matrices(b, batch_b, summed_b, free_b)).reshape(shape)


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), whole - size) for start, whole, size in zip(starts, x.shape, sizes)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def _update_slice(x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window(x, starts, update.shape)] = update
    return result


def _pad(x: Array, value: Array, *, padding_config: Any) -> Array:
    shape, inner, outer = [], [], []
    for size, (low, high, gap) in zip(x.shape, padding_config):
        spread = max(size * (gap + 1) - gap, 0)
        shape.append(max(low, 0) + spread + max(high, 0))
        inner.append(slice(max(low, 0), max(low, 0) + spread, gap + 1))
        outer.append(slice(-min(low, 0), shape[-1] + min(high, 0)))
    result = np.full(shape, value)
    result[tuple(inner)] = x
    return result[tuple(outer)]


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    """A cast to a narrower floating dtype is left to the judge, unless it quantises."""
    x = x if jnp.issubdtype(new_dtype, jnp.complexfloating) or new_dtype == np.bool_ else x.real
    if not is_inexact(new_dtype):
        return x.astype(new_dtype)
    wanted = dtype_of(np.empty(0, new_dtype))
    if wanted.quantised:
        return widen(round_to(x, wanted))
    return x.astype(np.complex128 if wanted.complex else np.float64)


def _iota(*, shape: Sequence[int], dimension: int, **_: Any) -> Array:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


def _select(which: Array, *cases: Array) -> Array:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which.astype(int), cases)


def _reshape(x: Array, *, new_sizes: Sequence[int], dimensions: Any, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


_SAME_NAME = (
    "abs acos acosh add asin asinh atan atan2 atanh cbrt ceil conj cos cosh exp exp2 expm1 floor imag log "
    "log1p pow real sign sin sinh sqrt square tan tanh"
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("copy", "name", "sharding_constraint", "stop_gradient"), lambda x: x),
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": _divide,
    "eq": np.equal,
    "erf": special.erf,
    "erf_inv": special.erfinv,
    "erfc": special.erfc,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "logistic": special.expit,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "rsqrt": lambda x: x**-0.5,
    "select_n": _select,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
# Each takes the operands, and the primitive's parameters by keyword.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "argmax": lambda x, *, axes, **_: np.argmax(x, axes[0]),
    "argmin": lambda x, *, axes, **_: np.argmin(x, axes[0]),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "convert_element_type": _convert,
    "cumprod": _scan(np.cumprod),
    "cumsum": _scan(np.cumsum),
    "dot_general": _dot,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "integer_pow": lambda x, *, y: np.power(x, y),
    "iota": _iota,
    "pad": _pad,
    "reduce_and": _reduction(np.all),
    "reduce_max": _extreme(np.max, -np.inf),
    "reduce_min": _extreme(np.min, np.inf),
    "reduce_or": _reduction(np.any),
    "reduce_prod": _reduction(np.prod),
    "reduce_sum": _reduction(np.sum),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
# Their results depend on the bits of their own dtype.
_OF_BITS = frozenset(["bitcast_convert_type", "nextafter", "reduce_precision"])


def by_jax(equation: Any, operands: Sequence[Any]) -> Any:
    """NotImplementedError for a kernel or a callback, whose inside cannot be widened."""
    name, params = equation.primitive.name, dict(equation.params)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        if name in _OF_BITS:
            own = [np.asarray(x).astype(var.aval.dtype) for x, var in zip(operands, equation.invars)]
            return equation.primitive.bind(*own, **params)
        if name.startswith("scatter") and (name != "scatter" or params["update_jaxpr"] is None):
            options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
            return getattr(lax, name.replace("-", "_"))(*operands, params["dimension_numbers"], **options)
        is_opaque = any(word in name for word in ("callback", "ffi", "custom"))
        if is_opaque or any("jaxpr" in key for key in params):
            raise NotImplementedError(f"{name} cannot be run in float64")
        if "preferred_element_type" in params:
            params["preferred_element_type"] = None
        return equation.primitive.bind(*operands, **params)
