"""The common losses. JAX has none of its own, so they are composed from its softmaxes and logarithms."""

from typing import Any

import jax.numpy as jnp
from jax import nn
from jax.scipy.special import xlogy

from harness.backends.jax_ops._conventions import Binding, Bindings, Tensor, in_float32, require


def _reduced(losses: Tensor, reduction: str, count: Any = None) -> Tensor:
    require(reduction in ("none", "sum", "mean"), f"there is no reduction {reduction!r}")
    if reduction == "mean":
        return losses.sum() / (losses.size if count is None else count)
    return losses.sum() if reduction == "sum" else losses


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * jnp.broadcast_to(weight, losses.shape)


def _require_same_shape(x: Tensor, other: Tensor | None) -> None:
    require(other is None or other.shape == x.shape, f"expected the input's shape, {x.shape}")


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
        _require_same_shape(log_probs, target)
        shares = jnp.moveaxis(target, axis, -1) * (1 - label_smoothing) + label_smoothing / classes
        return _reduced(-(shares * weight * rows).sum(-1), reduction)
    require(target.shape == rows.shape[:-1], f"the target has shape {target.shape}")
    kept = target != ignore_index
    labels = jnp.where(kept, target, 0)
    losses = -weight[labels] * jnp.take_along_axis(rows, labels[..., None], -1)[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * (weight * rows).mean(-1)
    return _reduced(jnp.where(kept, losses, 0), reduction, jnp.where(kept, weight[labels], 0).sum())


def nll_loss(x: Tensor, target: Tensor, *weight: Tensor | None, **options: Any) -> Tensor:
    require(jnp.issubdtype(target.dtype, jnp.integer), "the target must hold class indices")
    return _class_loss(x, target, *weight, **options)


def cross_entropy(x: Tensor, *others: Any, **options: Any) -> Tensor:
    return _class_loss(nn.log_softmax(x, min(1, x.ndim - 1)), *others, **options)


def _regression(penalty: Binding) -> Binding:
    def loss(x: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
        _require_same_shape(x, weight)
        count = None if weight is None else weight.sum()
        return _reduced(_weighted(penalty(x - target), weight), reduction, count)

    return loss


def huber_loss(
    x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    require(delta > 0, f"delta is {delta}")
    _require_same_shape(x, weight)
    error = x - target
    losses = jnp.where(abs(error) < delta, error * error / 2, delta * (abs(error) - delta / 2))
    return _reduced(_weighted(losses, weight), reduction)


def smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    if beta == 0:
        return _reduced(abs(x - target), reduction)
    return huber_loss(x, target, reduction=reduction, delta=beta) / beta


def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    losses = jnp.exp(target) * (target - x) if log_target else xlogy(target, target) - target * x
    return losses.sum() / len(jnp.atleast_1d(x)) if reduction == "batchmean" else _reduced(losses, reduction)


def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    _require_same_shape(x, target)
    losses = (target - 1) * nn.log_sigmoid(-x) - _weighted(target * nn.log_sigmoid(x), pos_weight)
    return _reduced(_weighted(losses, weight), reduction)


_LOSSES: Bindings = {
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
    "cross_entropy": cross_entropy,
    "huber_loss": huber_loss,
    "kl_div": kl_div,
    "l1_loss": _regression(jnp.abs),
    "mse_loss": _regression(jnp.square),
    "nll_loss": nll_loss,
    "smooth_l1_loss": smooth_l1_loss,
}

OPS: Bindings = {name: in_float32(loss) for name, loss in _LOSSES.items()}
