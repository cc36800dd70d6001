"""The common losses. JAX has none of its own, so they are composed from its softmaxes and logarithms."""

from typing import Any

import jax.numpy as jnp
from jax import nn
from jax.scipy.special import xlogy

from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, require
from harness.backends.array_ops.layers import reduced, regression, require_same_shape, weighted


def _class_loss(
    log_probs: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    require(0 <= label_smoothing <= 1, f"label_smoothing is {label_smoothing}")
    axis = min(1, log_probs.ndim - 1)
    rows = jnp.moveaxis(log_probs, axis, -1)
    classes = rows.shape[-1]
    weight = jnp.ones(classes, rows.dtype) if weight is None else weight
    require(weight.shape == (classes,), f"the weight has shape {weight.shape}, for {classes} classes")
    if jnp.issubdtype(target.dtype, jnp.floating):
        require_same_shape(log_probs, target)
        shares = jnp.moveaxis(target, axis, -1) * (1 - label_smoothing) + label_smoothing / classes
        return reduced(jnp, -(shares * weight * rows).sum(-1), reduction)
    require(target.shape == rows.shape[:-1], f"the target has shape {target.shape}")
    kept = target != ignore_index
    labels = jnp.where(kept, target, 0)
    losses = -weight[labels] * jnp.take_along_axis(rows, labels[..., None], -1)[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * (weight * rows).mean(-1)
    return reduced(jnp, jnp.where(kept, losses, 0), reduction, count=jnp.where(kept, weight[labels], 0).sum())


def nll_loss(x: Tensor, target: Tensor, *weight: Tensor | None, **options: Any) -> Tensor:
    require(jnp.issubdtype(target.dtype, jnp.integer), "the target must hold class indices")
    return _class_loss(x, target, *weight, **options)


def cross_entropy(x: Tensor, *others: Any, **options: Any) -> Tensor:
    return _class_loss(nn.log_softmax(x, min(1, x.ndim - 1)), *others, **options)


def huber_loss(
    x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    require(delta > 0, f"delta is {delta}")
    require_same_shape(x, weight)
    error = x - target
    losses = jnp.where(abs(error) < delta, error * error / 2, delta * (abs(error) - delta / 2))
    return reduced(jnp, losses, reduction, weight)


def smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    if beta == 0:
        return reduced(jnp, abs(x - target), reduction)
    return huber_loss(x, target, reduction=reduction, delta=beta) / beta


def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    losses = jnp.exp(target) * (target - x) if log_target else xlogy(target, target) - target * x
    if reduction == "batchmean":
        return reduced(jnp, losses, "mean", count=len(jnp.atleast_1d(x)))
    return reduced(jnp, losses, reduction)


def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    require_same_shape(x, target)
    losses = (target - 1) * nn.log_sigmoid(-x) - weighted(jnp, target * nn.log_sigmoid(x), pos_weight)
    return reduced(jnp, losses, reduction, weight)


_LOSSES: Bindings = {
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
    "cross_entropy": cross_entropy,
    "huber_loss": huber_loss,
    "kl_div": kl_div,
    "l1_loss": regression(jnp, lambda x, target: jnp.abs(x - target)),
    "mse_loss": regression(jnp, lambda x, target: jnp.square(x - target)),
    "nll_loss": nll_loss,
    "smooth_l1_loss": smooth_l1_loss,
}

OPS: Bindings = {name: in_float32(loss) for name, loss in _LOSSES.items()}
