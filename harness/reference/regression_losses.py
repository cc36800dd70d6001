"""Losses on the difference between a prediction and its target."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import Op, in_pytorch, op
from harness.reference._losses import reduced, require_same_shape, unreduced, weighted


def _weighted_average(name: str, penalty: Callable[[Array], Array], slope: Callable[[Array], Array]) -> Op:
    """The loss `penalty(x - target)`, whose weighted mean divides by the sum of the weights."""

    @in_pytorch("input, target, size_average=None, reduce=None, reduction, weight")
    @op(name=name)
    def loss(x: Array, target: Array, *, reduction: str = "mean", weight: Array | None = None) -> Array:
        losses = penalty(x - target)
        require_same_shape(x, weight, "weight")
        return reduced(weighted(losses, weight), reduction, None if weight is None else weight.sum())

    @loss.vjp
    def _(g: Array, y: Array, x: Array, target: Array, *, reduction: str, weight: Any) -> dict[str, Any]:
        error = x - target
        losses, slopes = penalty(error), slope(error)
        to_losses = unreduced(g, reduction, losses, None if weight is None else weight.sum())
        to_x = weighted(to_losses * slopes, weight)
        if weight is None:
            return {"x": to_x, "target": -to_x}
        # A weight that is broadcast counts once in the divisor, however many losses it scales.
        through_divisor = y * weight.size / max(losses.size, 1) if reduction == "mean" else 0.0
        return {"x": to_x, "target": -to_x, "weight": to_losses * (losses - through_divisor)}

    return loss


mse_loss = _weighted_average("mse_loss", lambda error: error**2, lambda error: 2 * error)
l1_loss = _weighted_average("l1_loss", np.abs, np.sign)


def _huber(error: Array, delta: float) -> Array:
    return np.where(np.abs(error) < delta, error**2 / 2, delta * (np.abs(error) - delta / 2))


@in_pytorch("input, target, size_average=None, reduce=None, reduction, beta")
@op
def smooth_l1_loss(x: Array, target: Array, *, reduction: str = "mean", beta: float = 1.0) -> Array:
    if beta < 0:
        raise ValueError(f"beta must not be negative, but is {beta}")
    return reduced(_huber(x - target, beta) / beta if beta else np.abs(x - target), reduction)


@smooth_l1_loss.vjp
def _(g: Array, y: Array, x: Array, target: Array, *, reduction: str, beta: float) -> tuple[Array, Array]:
    error = x - target
    to_x = unreduced(g, reduction, error) * (np.clip(error / beta, -1, 1) if beta else np.sign(error))
    return to_x, -to_x


@op
def huber_loss(
    x: Array, target: Array, *, reduction: str = "mean", delta: float = 1.0, weight: Array | None = None
) -> Array:
    """Unlike that of `mse_loss`, a weighted mean divides by the number of elements."""
    if delta <= 0:
        raise ValueError(f"delta must be positive, but is {delta}")
    require_same_shape(x, weight, "weight")
    return reduced(weighted(_huber(x - target, delta), weight), reduction)


@huber_loss.vjp
def _(
    g: Array, y: Array, x: Array, target: Array, *, reduction: str, delta: float, weight: Any
) -> dict[str, Any]:
    error = x - target
    each = unreduced(g, reduction, error)
    to_x = weighted(each * np.clip(error, -delta, delta), weight)
    return {"x": to_x, "target": -to_x, "weight": None if weight is None else each * _huber(error, delta)}
