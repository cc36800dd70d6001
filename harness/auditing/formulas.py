"""NumPy references for the ATen ops that the catalogue has no op for, or only for their first result.

Each takes the schema's arguments by name, and gives what the op returns and then what it overwrites.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from harness.auditing import bindings
from harness.model.dtypes import Array
from harness.reference import catalogue_ops, recurrent

Formula = TypeVar("Formula", bound=Callable[..., Any])
FORMULAS: dict[str, Callable[..., Any]] = {}
# Those that only move or select data, and so must match bit for bit.
EXACT: set[str] = set()
# No op has this argument: it is the dropout mask that fused attention was found to use.
KEPT = "kept"
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def formula(names: str, exact: bool = False) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(names.split(), function))
        EXACT.update(names.split() if exact else ())
        return function

    return register


def forward_of(name: str, *inputs: Any, **options: Any) -> Any:
    return catalogue_ops()[name].forward(*inputs, **options)


def vjp_of(name: str, cotangent: Any, *inputs: Any, **options: Any) -> Any:
    rule = catalogue_ops()[name].vjp_rule
    assert rule is not None
    return rule(cotangent, None, *inputs, **options)


_LOGIC = [f"{kind}_{how}" for kind in ("logical", "bitwise") for how in ("and", "or", "xor", "not")]
for _name in (*COMPARISONS, *_LOGIC, "isnan", "isinf", "nonzero"):
    formula(_name, exact=True)(partial(lambda name, self, **rest: forward_of(name, self, **rest), _name))

formula("signbit", exact=True)(lambda self: np.signbit(self))
formula("clone to_copy lift_fresh_copy", exact=True)(lambda self: self)
formula("copy", exact=True)(lambda self, src: np.broadcast_to(src, self.shape))
formula("fill", exact=True)(lambda self, value: np.full(self.shape, value))
formula("zero zeros_like", exact=True)(lambda self: np.zeros(self.shape))
formula("ones_like", exact=True)(lambda self: np.ones(self.shape))
formula("full_like", exact=True)(lambda self, fill_value: np.full(self.shape, fill_value))
formula("zeros new_zeros", exact=True)(lambda size, self=None: np.zeros(size))
formula("ones new_ones", exact=True)(lambda size, self=None: np.ones(size))
formula("full new_full", exact=True)(lambda size, fill_value, self=None: np.full(size, fill_value))
formula("scalar_tensor", exact=True)(lambda s: np.array(s))
formula("eye", exact=True)(lambda n, m=None: np.eye(n, m))
formula("repeat", exact=True)(lambda self, repeats: np.tile(self, repeats))
formula("floor_divide")(lambda self, other: np.floor_divide(self, other))
formula("rsub")(lambda self, other, alpha=1: other - alpha * self)


def joined(tensors: list[Array]) -> list[Array]:
    """To `cat`, an empty vector goes with tensors of any shape."""
    return [tensor for tensor in tensors if tensor.shape != (0,)] or tensors


formula("cat", exact=True)(lambda tensors, dim: np.concatenate(joined(tensors), dim))


@formula("arange")
def _(end: float, start: float = 0, step: float = 1) -> Array:
    return start + step * np.arange(math.ceil((end - start) / step))


def _truth(reduce: Callable[..., Any], self: Array, dim: Any = None, keepdim: bool = False) -> Array:
    """Unlike the catalogue's, it reduces nothing over an empty list of axes."""
    axes = None if not self.ndim else tuple(dim) if isinstance(dim, list) else dim
    return np.asarray(reduce(self, axes, keepdims=keepdim))


formula("any", exact=True)(partial(_truth, np.any))
formula("all", exact=True)(partial(_truth, np.all))


def _index(indices: list[Array | None]) -> tuple[Any, ...]:
    """To torch, bytes are a mask as booleans are."""
    return tuple(slice(None) if at is None else at != 0 if at.dtype == np.uint8 else at for at in indices)


@formula("index unsafe_index", exact=True)
def _(self: Array, indices: list[Array | None]) -> Array:
    return self[_index(indices)]


@formula("index_put index_put_impl")
def _(self: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    result, at = self.copy(), _index(indices)
    if accumulate:
        np.add.at(result, at, values)
        return result
    result[at] = values
    if not np.array_equal(result[at], np.broadcast_to(values, result[at].shape), equal_nan=True):
        raise NoAnswer("an index is written twice, and either value may stay")
    return result


class NoAnswer(Exception):
    """The op's own definition leaves the result open."""


@formula("embedding_dense_backward")
def _(
    grad_output: Array, indices: Array, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    at = indices.reshape(-1)
    rows = grad_output.reshape(len(at), grad_output.shape[-1]) * (at != padding_idx)[:, None]
    result = np.zeros_like(rows, shape=(num_weights, rows.shape[1]))
    np.add.at(result, at, rows / np.bincount(at)[at, None] if scale_grad_by_freq else rows)
    return result


@formula("histc", exact=True)
def _(self: Array, bins: int, min: float, max: float) -> Array:
    return np.histogram(np.asarray(self), bins, None if min == max else (min, max))[0]


@formula("bincount")
def _(self: Array, weights: Array | None, minlength: int) -> Array:
    return np.bincount(self, weights, minlength)


@formula("grouped_mm")
def _(self: Array, mat2: Array, offs: Array | None, bias: None) -> Array:
    """`offs` ends each group, along the axis that a two-dimensional operand has for them all."""
    if offs is not None and self.ndim == mat2.ndim:
        self, mat2 = self[:, : offs[-1]], mat2[: offs[-1]]
    elif offs is not None and offs[-1] != (len(self) if self.ndim == 2 else mat2.shape[1]):
        raise NoAnswer("what lies past the last group is left unwritten")
    return forward_of("grouped_mm", self, mat2, offs=offs)


@formula("convolution_backward convolution_backward_overrideable")
def _(grad_output: Array, **arguments: Any) -> Any:
    op, kwargs = bindings.convolution(arguments)
    return vjp_of(op.name, grad_output, **kwargs)


def _interpolate_backward(
    mode: str, antialias: bool, grad_output: Array, input_size: list[int], align_corners: bool, **rest: Any
) -> Any:
    """The catalogue knows that a kernel rounds its coordinates, which no float64 kernel would show."""
    x, size = np.zeros_like(grad_output, shape=input_size), rest.pop("output_size")
    factors = list(rest.values()) if all(rest.values()) and x.shape != grad_output.shape else None
    options = {"size": None if factors else size, "scale_factor": factors, "recompute_scale_factor": None}
    return vjp_of(
        "interpolate", grad_output, x, mode=mode, align_corners=align_corners, antialias=antialias, **options
    )


for _name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d", "bilinear2d_aa", "bicubic2d_aa"):
    formula(f"upsample_{_name}_backward")(
        partial(_interpolate_backward, _name.removesuffix("_aa")[:-2], _name.endswith("_aa"))
    )


@formula("grid_sampler_2d_backward grid_sampler_3d_backward")
def _(grad_output: Array, input: Array, grid: Array, align_corners: bool, **rest: Any) -> Any:
    mode = ("bilinear", "nearest", "bicubic")[rest["interpolation_mode"]]
    padding = ("zeros", "border", "reflection")[rest["padding_mode"]]
    return vjp_of(
        "grid_sample", grad_output, input, grid, mode=mode, padding_mode=padding, align_corners=align_corners
    )


def by_channel(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def statistics(input: Array) -> tuple[Array, Array]:
    """The mean and the variance of each channel."""
    axes = (0, *range(2, input.ndim))
    mean = input.mean(axes)
    return mean, ((input - by_channel(mean, input)) ** 2).mean(axes)


def averaged_in(running: list[Any], batch: tuple[Array, Array], momentum: float) -> list[Any]:
    return [old if old is None else (1 - momentum) * old + momentum * new for old, new in zip(running, batch)]


@formula("native_batch_norm native_batch_norm_legit cudnn_batch_norm miopen_batch_norm")
def _(input: Array, weight: Any, bias: Any, training: bool, **rest: Any) -> list[Any]:
    momentum = rest["momentum" if "momentum" in rest else "exponential_average_factor"]
    running = [rest[name] for name in ("running_mean", "running_var") if name in rest]
    (mean, variance), count = statistics(input) if training else running, input.size // input.shape[1]
    inverse_std = 1 / np.sqrt(variance + rest.get("eps", rest.get("epsilon")))
    scale = by_channel(inverse_std if weight is None else inverse_std * weight, input)
    # Kernels fold the mean into the bias, and so round these two products apart.
    output = input * scale - by_channel(mean, input) * scale
    updated = averaged_in(running, (mean, variance * count / max(count - 1, 1)), momentum)
    return [output + (0 if bias is None else by_channel(bias, input)), mean, inverse_std, *updated]


def _lstm_layer(first: int, input: Array, cx: Array, rest: dict[str, Any]) -> Any:
    """MKL-DNN's has one direction. Its two ops number their weights from 0 and from 1."""
    weights: Any = [rest[f"weight{first + at}"] if rest["has_biases"] or at < 2 else None for at in range(4)]
    way = -1 if rest["reverse"] else 1
    return recurrent._unrolled(recurrent._lstm_step, input, [rest["hx_"], cx], weights, way)


formula("mkldnn_rnn_layer")(lambda input, cx_, **rest: _lstm_layer(0, input, cx_, rest)[:2])


@formula("mkldnn_rnn_layer_backward")
def _(input: Array, cx_tmp: Array, **rest: Any) -> list[Any]:
    y, state, pullback = _lstm_layer(1, input, cx_tmp, rest)
    to_y, *to_state = cotangents_of([y, *state], rest)
    to_x, to_state, to_weights = pullback(to_y, to_state)
    return [to_x, to_weights, to_state]


def cotangents_of(results: list[Array], given: dict[str, Any]) -> list[Array]:
    """Those of an RNN's output and final states. One that is missing is zero."""
    cotangents = given["grad_output"], given["grad_hy"], given["grad_cy"]
    return [np.zeros_like(like) if g is None else g for g, like in zip(cotangents, results)]


def _update(rule: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """What the fused optimizers share: a loss scale, a step that is called off, and `maximize`."""

    def reference(
        self: Array, grads: Array, grad_scale: Any, found_inf: Any, maximize: bool, **rest: Any
    ) -> Any:
        if found_inf is not None and found_inf == 1:
            raise NoAnswer("the step was called off, since a gradient overflowed")
        grads = grads if grad_scale is None else grads / grad_scale.reshape(())
        parameter, *state = rule(self, -grads if maximize else grads, **rest)
        return [parameter, grads, *(part for part in state if part is not None)]

    return reference


def _adam(p: Array, g: Array, *, lr: Any, beta1: float, beta2: float, eps: float, **state: Any) -> list[Any]:
    step, peak = state["state_steps"].item(), state["max_exp_avg_sqs"]
    mean = beta1 * state["exp_avgs"] + (1 - beta1) * g
    square = beta2 * state["exp_avg_sqs"] + (1 - beta2) * g * g
    peak = np.maximum(peak, square) if state["amsgrad"] else peak
    size = np.sqrt(peak if state["amsgrad"] else square) / math.sqrt(1 - beta2**step) + eps
    return [p - lr / (1 - beta1**step) * mean / size, mean, square, peak]


@formula("fused_adam")
@_update
def _(p: Array, g: Array, weight_decay: float, **rest: Any) -> list[Any]:
    return _adam(p, g + weight_decay * p, **rest)


@formula("fused_adamw")
@_update
def _(p: Array, g: Array, weight_decay: float, **rest: Any) -> list[Any]:
    return _adam(p * (1 - rest["lr"] * weight_decay), g, **rest)


@formula("fused_sgd")
@_update
def _(p: Array, g: Array, *, weight_decay: float, momentum: float, lr: Any, **rest: Any) -> list[Any]:
    g, velocity = g + weight_decay * p, rest["momentum_buffer_list"]
    if velocity is not None:
        velocity = g if rest["is_first_step"] else momentum * velocity + (1 - rest["dampening"]) * g
        g = g + momentum * velocity if rest["nesterov"] else velocity
    return [p - lr * g, velocity]


@formula("fused_adagrad")
@_update
def _(p: Array, g: Array, *, weight_decay: float, lr: Any, state_steps: Array, **rest: Any) -> list[Any]:
    g = g + weight_decay * p
    total = rest["state_sums"] + g * g
    rate = lr / (1 + (state_steps.item() - 1) * rest["lr_decay"])
    return [p - rate * g / (np.sqrt(total) + rest["eps"]), total, state_steps]


@formula("amp_foreach_non_finite_check_and_unscale")
def _(self: list[Array], found_inf: Array, inv_scale: Array) -> list[Array]:
    overflowed = not all(np.isfinite(grad).all() for grad in self)
    return [*(grad * inv_scale.reshape(()) for grad in self), np.maximum(found_inf, overflowed)]


@formula("amp_update_scale")
def _(self: Array, growth_tracker: Array, found_inf: Array, growth_interval: int, **factors: float) -> Any:
    if found_inf.item():
        return [self * factors["scale_backoff_factor"], 0 * growth_tracker]
    streak, grown = (growth_tracker + 1) % growth_interval, self * factors["scale_growth_factor"]
    return [np.where((streak.item() == 0) & (grown <= np.finfo(np.float32).max), grown, self), streak]
