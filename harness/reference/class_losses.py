"""Losses over an axis of classes: axis 1, or axis 0 of a single sample."""

from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._losses import reduced, require_same_shape, unreduced, weighted
from harness.reference.softmaxes import log_softmax


class _Targets:
    """Class indices or probabilities, as the share of each class in each sample's loss."""

    def __init__(
        self, x: Array, target: Array, weight: Array | None, ignore_index: int, smoothing: float
    ) -> None:
        if x.ndim == 0 or not 0 <= smoothing <= 1:
            raise ValueError("the input needs an axis of classes, and label_smoothing must be in [0, 1]")
        self.axis = min(1, x.ndim - 1)
        classes = x.shape[self.axis]
        if weight is not None and weight.shape != (classes,):
            raise ValueError(f"weight has shape {weight.shape}, but there are {classes} classes")
        along_classes = (classes,) + (1,) * (x.ndim - self.axis - 1)
        self.weight = None if weight is None else weight.reshape(along_classes)
        self.chosen: Array | None = None
        # What a mean divides by. None is the number of samples.
        self.count: Any = None
        if target.dtype.kind == "f":
            require_same_shape(x, target, "a target of probabilities")
            self.shares = target * (1 - smoothing) + smoothing / classes if smoothing else target
            return
        if target.shape != x.shape[: self.axis] + x.shape[self.axis + 1 :]:
            raise ValueError(f"a target of shape {target.shape} does not fit an input of shape {x.shape}")
        target = np.expand_dims(target, self.axis)
        kept = target != ignore_index
        if (kept & ((target < 0) | (target >= classes))).any():
            raise IndexError(f"a target is outside the {classes} classes")
        self.chosen = kept & (target == np.arange(classes).reshape(along_classes))
        self.shares = self.chosen * (1.0 - smoothing) + kept * (smoothing / max(classes, 1))
        self.count = weighted(self.chosen, self.weight).sum()

    def losses(self, log_probs: Array) -> Array:
        return -weighted(self.shares * self.needed(log_probs), self.weight).sum(self.axis)

    def needed(self, log_probs: Array) -> Array:
        """`log_probs` without the classes that no index asks for, which may well be -inf."""
        return log_probs if self.chosen is None else np.where(self.shares != 0, log_probs, 0.0)

    def gradients(self, g: Array, y: Array, log_probs: Array, reduction: str) -> tuple[Array, Any, Any]:
        """The gradients to the log-probabilities, to the shares and to the weight."""
        each = np.expand_dims(unreduced(g, reduction, log_probs.max(self.axis), self.count), self.axis)
        pulled = -each * self.shares
        to_shares = weighted(-each * log_probs, self.weight) if self.chosen is None else None
        if self.weight is None:
            return pulled, to_shares, None
        to_weight = pulled * self.needed(log_probs)
        if self.chosen is not None and reduction == "mean":
            to_weight = to_weight - each * y * self.chosen
        samples = tuple(axis for axis in range(log_probs.ndim) if axis != self.axis)
        return pulled * self.weight, to_shares, to_weight.sum(samples)


@in_pytorch("input, target, weight, size_average=None, ignore_index, reduce=None, reduction")
@op
def nll_loss(
    x: Array, target: Array, weight: Array | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Array:
    if target.dtype.kind == "f":
        raise TypeError("the target must hold class indices")
    targets = _Targets(x, target, weight, ignore_index, 0.0)
    return reduced(targets.losses(x), reduction, targets.count)


@nll_loss.vjp
def _(
    g: Array, y: Array, x: Array, target: Array, weight: Array | None, *, ignore_index: int, reduction: str
) -> tuple[Any, ...]:
    return _Targets(x, target, weight, ignore_index, 0.0).gradients(g, y, x, reduction)


@in_pytorch("input, target, weight, size_average=None, ignore_index, reduce=None, reduction, label_smoothing")
@op
def cross_entropy(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    targets = _Targets(x, target, weight, ignore_index, label_smoothing)
    return reduced(targets.losses(log_softmax(x, dim=targets.axis)), reduction, targets.count)


@cross_entropy.vjp
def cross_entropy_gradients(
    g: Array,
    y: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> tuple[Any, ...]:
    targets = _Targets(x, target, weight, ignore_index, label_smoothing)
    log_probs = log_softmax(x, dim=targets.axis)
    pulled, to_shares, to_weight = targets.gradients(g, y, log_probs, reduction)
    to_x = pulled - np.exp(log_probs) * pulled.sum(targets.axis, keepdims=True)
    return to_x, None if to_shares is None else to_shares * (1 - label_smoothing), to_weight


def _logits(x: Array, linear_weight: Array, linear_bias: Array | None) -> Array:
    if x.ndim not in (1, 2) or linear_weight.ndim < 2:
        raise ValueError("the input must be [samples, features], and linear_weight [classes, ..., features]")
    if linear_bias is not None and linear_bias.shape != linear_weight.shape[:-1]:
        raise ValueError(f"linear_bias has shape {linear_bias.shape}, not {linear_weight.shape[:-1]}")
    flat = x @ linear_weight.reshape(-1, linear_weight.shape[-1]).T
    logits = flat.reshape(x.shape[:-1] + linear_weight.shape[:-1])
    return logits if linear_bias is None else logits + linear_bias


@in_pytorch(
    "input, linear_weight, target, linear_bias, weight, reduction, ignore_index, label_smoothing, options=..."
)
@op
def linear_cross_entropy(
    x: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Array:
    """`cross_entropy(linear(x, linear_weight, linear_bias), target)`."""
    return cross_entropy(
        _logits(x, linear_weight, linear_bias),
        target,
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


@linear_cross_entropy.vjp
def _(
    g: Array,
    y: Array,
    x: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None,
    weight: Array | None,
    ignore_index: int | None,
    **options: Any,
) -> tuple[Any, ...]:
    logits = _logits(x, linear_weight, linear_bias)
    ignored = -100 if ignore_index is None else ignore_index
    to_logits, to_target, to_weight = cross_entropy_gradients(
        g, y, logits, target, weight, ignore_index=ignored, **options
    )
    matrix = linear_weight.reshape(-1, x.shape[-1])
    rows = to_logits.reshape(-1, len(matrix))
    to_matrix = rows.T @ x.reshape(-1, x.shape[-1])
    return (
        (rows @ matrix).reshape(x.shape),
        to_matrix.reshape(linear_weight.shape),
        to_target,
        to_logits,
        to_weight,
    )
