"""NumPy references for the ATen ops inside common layers, and for their backwards.

A backward is judged on the statistics or indices that it was given. These ops have CPU kernels, so a formula
may decline a call by raising one of REFUSALS, and the op's next reference takes it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from harness.auditing import formulas
from harness.auditing.formulas import Formula, by_channel, forward_of, vjp_of
from harness.model.dtypes import Array
from harness.model.op import unbroadcast
from harness.reference import catalogue_ops
from harness.reference._indexing import axis_of, on_axis, written
from harness.reference.softmaxes import softmax_gradient

NAMES: set[str] = set()
REFUSALS = (ValueError, IndexError)
_REDUCTIONS = ("none", "mean", "sum")


def formula(names: str, exact: bool = False) -> Callable[[Formula], Formula]:
    NAMES.update(names.split())
    return formulas.formula(names, exact)


def _backward(name: str, grad_output: Array, self: Array, **options: Any) -> Any:
    rule = catalogue_ops()[name].vjp_rule
    assert rule is not None
    return rule(grad_output, forward_of(name, self, **options), self, **options)


for _name in ("gelu", "glu", "mish", "silu", "softplus"):
    formula(f"{_name}_backward")(partial(_backward, _name))

formula("sigmoid_backward")(lambda grad_output, output: grad_output * np.conj(output * (1 - output)))
formula("tanh_backward")(lambda grad_output, output: grad_output * np.conj(1 - output * output))
formula("threshold_backward", exact=True)(
    lambda grad_output, self, threshold: np.where(self <= threshold, 0, grad_output)
)
formula("leaky_relu_backward")(
    lambda grad_output, self, negative_slope, **_: grad_output * np.where(self > 0, 1, negative_slope)
)
formula("prelu_kernel")(lambda self, weight: np.where(self > 0, self, weight * self))


@formula("elu")
def _(self: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * np.where(self > 0, self, alpha * np.expm1(np.minimum(self, 0) * input_scale))


@formula("prelu_kernel_backward")
def _(grad_output: Array, self: Array, weight: Array) -> list[Array]:
    return [np.where(self > 0, grad_output, weight * grad_output), np.where(self > 0, 0, self * grad_output)]


@formula("safe_softmax")
def _(self: Array, dim: int) -> Array:
    return np.where((self == -np.inf).all(dim, keepdims=True), 0, forward_of("softmax", self, dim=dim))


formula("softmax_backward_data")(
    lambda grad_output, output, dim, **_: softmax_gradient(grad_output, output, dim)
)
formula("log_softmax_backward_data")(
    lambda grad_output, output, dim, **_: grad_output - np.exp(output) * grad_output.sum(dim, keepdims=True)
)


@formula("select_backward", exact=True)
def _(grad_output: Array, input_sizes: list[int], dim: int, index: int | slice) -> Array:
    zeros = np.zeros_like(grad_output, shape=input_sizes)
    return written(zeros, on_axis(axis_of(zeros, dim), index), grad_output)


@formula("slice_backward", exact=True)
def _(start: int, end: int, step: int, **rest: Any) -> Array:
    return formulas.FORMULAS["select_backward"](index=slice(start, end, step), **rest)


def _moments(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array]:
    """The mean and the inverse standard deviation."""
    if not x.size:
        raise ValueError("an empty tensor has no statistics")
    mean = x.mean(axes, keepdims=True)
    return mean, 1 / np.sqrt(((x - mean) ** 2).mean(axes, keepdims=True) + eps)


def _through_moments(g: Array, unit: Array, axes: tuple[int, ...]) -> Array:
    """The gradient through a standardization, but for its scale."""
    count = math.prod(g.shape[axis] for axis in axes)
    return g - (g.sum(axes, keepdims=True) + unit * (g * unit).sum(axes, keepdims=True)) / count


def _affine(unit: Array, weight: Array | None, bias: Array | None) -> Array:
    scaled = unit if weight is None else unit * weight
    return scaled if bias is None else scaled + bias


def _channels(values: Array | None, like: Array) -> Array | None:
    return None if values is None else by_channel(values, like)


@formula("native_layer_norm")
def _(input: Array, normalized_shape: list[int], weight: Any, bias: Any, eps: float) -> list[Array]:
    mean, rstd = _moments(input, tuple(range(-len(normalized_shape), 0)), eps)
    return [_affine((input - mean) * rstd, weight, bias), mean, rstd]


@formula("native_layer_norm_backward")
def _(grad_out: Array, input: Array, normalized_shape: list[int], weight: Any, **saved: Any) -> list[Array]:
    rank, shape = len(normalized_shape), tuple(normalized_shape)
    mean, rstd = (saved[name].reshape(input.shape[:-rank] + (1,) * rank) for name in ("mean", "rstd"))
    unit = (input - mean) * rstd
    to_input = rstd * _through_moments(_affine(grad_out, weight, None), unit, tuple(range(-rank, 0)))
    return [to_input, unbroadcast(grad_out * unit, shape), unbroadcast(grad_out, shape)]


@formula("native_group_norm")
def _(input: Array, weight: Any, bias: Any, N: int, group: int, eps: float, **_: int) -> list[Array]:
    mean, rstd = _moments(grouped := input.reshape(N, group, -1), (2,), eps)
    # Kernels fold the mean into the bias, and so round these two products apart.
    unit = (grouped * rstd - mean * rstd).reshape(input.shape)
    return [_affine(unit, _channels(weight, input), _channels(bias, input)), mean[..., 0], rstd[..., 0]]


@formula("native_group_norm_backward")
def _(grad_out: Array, input: Array, mean: Array, rstd: Array, weight: Any, **sizes: Any) -> list[Array]:
    shape = sizes["N"], sizes["group"], sizes["C"] // sizes["group"], sizes["HxW"]
    g, x = grad_out.reshape(shape), input.reshape(shape)
    mean, rstd = (values.reshape(*shape[:2], 1, 1) for values in (mean, rstd))
    unit, to_unit = x * rstd - mean * rstd, g if weight is None else g * weight.reshape(*shape[1:3], 1)
    to_input = rstd * _through_moments(to_unit, unit, (2, 3))
    return [to_input.reshape(input.shape), (g * unit).sum((0, 3)).ravel(), g.sum((0, 3)).ravel()]


@formula("native_batch_norm_legit_no_training")
def _(**arguments: Any) -> Array:
    return formulas.FORMULAS["native_batch_norm"](training=False, **arguments)[0]


@formula("native_batch_norm_backward")
def _(grad_out: Array, input: Array, weight: Any, train: bool, eps: float, **saved: Any) -> list[Array]:
    mean = by_channel(saved["save_mean" if train else "running_mean"], input)
    rstd = by_channel(saved["save_invstd"] if train else 1 / np.sqrt(saved["running_var"] + eps), input)
    unit, axes = (input - mean) * rstd, (0, *range(2, input.ndim))
    to_unit = _through_moments(grad_out, unit, axes) if train else grad_out
    return [
        _affine(to_unit * rstd, _channels(weight, input), None),
        (grad_out * unit).sum(axes),
        grad_out.sum(axes),
    ]


def _slice_sums(x: Array, dim: int) -> Array:
    return x.sum(tuple(axis for axis in range(x.ndim) if axis != axis_of(x, dim)), keepdims=True)


@formula("weight_norm_interface")
def _(v: Array, g: Array, dim: int) -> list[Array]:
    norms = np.sqrt(_slice_sums(v * v, dim))
    return [v * (g.reshape(norms.shape) / norms), norms.reshape(g.shape)]


@formula("weight_norm_interface_backward")
def _(grad_w: Array, saved_v: Array, saved_g: Array, saved_norms: Array, dim: int) -> list[Array]:
    along = _slice_sums(grad_w * saved_v, dim)
    gain, norms = saved_g.reshape(along.shape), saved_norms.reshape(along.shape)
    return [gain / norms * (grad_w - saved_v * along / norms**2), (along / norms).reshape(saved_g.shape)]


@formula("mse_loss_backward")
def _(grad_output: Array, self: Array, target: Array, reduction: int) -> Array:
    return 2 * (self - target) * grad_output / (self.size if _REDUCTIONS[reduction] == "mean" else 1)


def _class_weights(target: Array, weight: Array | None, ignore_index: int) -> tuple[Array, Array]:
    """Each sample's class and weight, which are 0 if it is ignored."""
    classes = np.where(kept := target != ignore_index, target, 0)
    return classes, kept * (1.0 if weight is None else weight[classes])


@formula("nll_loss_forward nll_loss2d_forward")
def _(self: Array, target: Array, weight: Any, reduction: int, ignore_index: int) -> list[Array]:
    options = {"ignore_index": ignore_index, "reduction": _REDUCTIONS[reduction]}
    loss = forward_of("nll_loss", self, target, weight, **options)
    return [loss, _class_weights(target, weight, ignore_index)[1].sum()]


@formula("nll_loss_backward nll_loss2d_backward")
def _(
    grad_output: Array, self: Array, target: Array, reduction: int, total_weight: Array, **rest: Any
) -> Array:
    (classes, weights), axis = _class_weights(target, **rest), min(1, self.ndim - 1)
    each = -grad_output * weights / (total_weight if _REDUCTIONS[reduction] == "mean" else 1)
    each, result = np.where(target == rest["ignore_index"], 0, each), np.zeros_like(self)
    np.put_along_axis(result, np.expand_dims(classes, axis), np.expand_dims(each, axis), axis)
    return result


_ALIGNED = ("log_probs", "targets", "input_lengths", "target_lengths")


@formula("ctc_loss")
def _(blank: int, **rest: Any) -> Array:
    return forward_of("ctc_loss", *map(rest.get, _ALIGNED), blank=blank, reduction="none")


@formula("ctc_loss_backward")
def _(grad: Array, blank: int, zero_infinity: bool, **rest: Any) -> Array:
    if not zero_infinity and np.isinf(rest["neg_log_likelihood"]).any():
        raise ValueError("a target is too long for its input")
    options = {"blank": blank, "reduction": "none", "zero_infinity": zero_infinity}
    return vjp_of("ctc_loss", grad, *map(rest.get, _ALIGNED), **options)


@formula("embedding_bag embedding_bag_forward_only")
def _(weight: Array, indices: Array, offsets: Array, mode: int, padding_idx: int, **rest: Any) -> Array:
    options = {"mode": ("sum", "mean", "max")[mode], "padding_idx": None if padding_idx < 0 else padding_idx}
    return forward_of("embedding_bag", indices, weight, offsets, **options, **rest)


formula("cdist_forward")(lambda x1, x2, p, compute_mode: forward_of("cdist", x1, x2, p=p))
formula("pdist_forward")(lambda self, p: forward_of("pdist", self, p=p))
