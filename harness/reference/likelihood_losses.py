"""Losses that are a negative log-likelihood or a divergence."""

from typing import Any

import numpy as np
from scipy.special import expit, log_expit, xlogy

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._losses import reduced, require_same_shape, unreduced, weighted

LOWEST_LOG = -100.0


def _batch_reduction(x: Array, reduction: str) -> tuple[str, int | None]:
    """`reduction` and a mean's divisor, with "batchmean" written as a mean over the first axis alone."""
    return ("mean", len(x) if x.ndim else 1) if reduction == "batchmean" else (reduction, None)


@in_pytorch("input, target, size_average=None, reduce=None, reduction, log_target")
@op
def kl_div(x: Array, target: Array, *, reduction: str = "mean", log_target: bool = False) -> Array:
    losses = np.exp(target) * (target - x) if log_target else xlogy(target, target) - target * x
    return reduced(losses, *_batch_reduction(x, reduction))


@kl_div.vjp
def _(
    g: Array, y: Array, x: Array, target: Array, *, reduction: str, log_target: bool
) -> tuple[Array, Array]:
    slope = np.exp(target) * (target - x + 1) if log_target else np.log(target) - x + 1
    reduction, count = _batch_reduction(x, reduction)
    each = unreduced(g, reduction, slope, count)
    return -each * (np.exp(target) if log_target else target), each * slope


def _clamped_logs(x: Array) -> tuple[Array, Array]:
    x = np.clip(x, 0, 1)
    return np.maximum(np.log(x), LOWEST_LOG), np.maximum(np.log1p(-x), LOWEST_LOG)


def _binary_losses(target: Array, log_yes: Array, log_no: Array) -> Array:
    return (target - 1) * log_no - target * log_yes


@in_pytorch("input, target, weight, size_average=None, reduce=None, reduction")
@op
def binary_cross_entropy(
    x: Array, target: Array, weight: Array | None = None, *, reduction: str = "mean"
) -> Array:
    """Each logarithm is clamped at -100."""
    require_same_shape(x, target, "target")
    # The margin leaves room for the rounding noise from which bounds are derived.
    if any(((tensor < 0) | (tensor > 1.05)).any() for tensor in (x, target)):
        raise ValueError("the input and the target must be probabilities")
    return reduced(weighted(_binary_losses(target, *_clamped_logs(x)), weight), reduction)


@binary_cross_entropy.vjp
def _(g: Array, y: Array, x: Array, target: Array, weight: Any, *, reduction: str) -> tuple[Any, ...]:
    log_yes, log_no = _clamped_logs(x)
    each = unreduced(g, reduction, x)
    scaled = weighted(each, weight)
    to_weight = None if weight is None else each * _binary_losses(target, log_yes, log_no)
    return scaled * (x - target) / (x * (1 - x)), scaled * (log_no - log_yes), to_weight


def _logit_losses(x: Array, target: Array, pos_weight: Array | None) -> Array:
    # The form that kernels use, with one logarithm, so that the bound allows for its cancellation.
    both = 1.0 if pos_weight is None else 1 + (pos_weight - 1) * target
    return (1 - target) * x - both * log_expit(x)


def _logit_gradients(each: Array, x: Array, target: Array, weight: Any, pos_weight: Any) -> dict[str, Any]:
    scaled, positive = weighted(each, weight), weighted(target, pos_weight)
    return {
        "x": scaled * ((1 - target + positive) * expit(x) - positive),
        "target": scaled * (log_expit(-x) - weighted(log_expit(x), pos_weight)),
        "weight": None if weight is None else each * _logit_losses(x, target, pos_weight),
        "pos_weight": None if pos_weight is None else -scaled * target * log_expit(x),
    }


@in_pytorch("input, target, weight, size_average=None, reduce=None, reduction, pos_weight")
@op
def binary_cross_entropy_with_logits(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Array:
    require_same_shape(x, target, "target")
    return reduced(weighted(_logit_losses(x, target, pos_weight), weight), reduction)


@binary_cross_entropy_with_logits.vjp
def _(
    g: Array, y: Array, x: Array, target: Array, weight: Any, *, reduction: str, pos_weight: Any
) -> dict[str, Any]:
    return _logit_gradients(unreduced(g, reduction, x), x, target, weight, pos_weight)


@in_pytorch("input, target, weight, size_average=None, reduce=None, reduction")
@op
def multilabel_soft_margin_loss(
    x: Array, target: Array, weight: Array | None = None, *, reduction: str = "mean"
) -> Array:
    losses = weighted(_logit_losses(x, target, None), weight)
    return reduced(losses.sum(-1) / x.shape[-1], reduction)


@multilabel_soft_margin_loss.vjp
def _(g: Array, y: Array, x: Array, target: Array, weight: Any, *, reduction: str) -> dict[str, Any]:
    each = unreduced(g, reduction, (x * target).sum(-1))[..., None] / x.shape[-1]
    return _logit_gradients(each, x, target, weight, None)


@in_pytorch("input, target, size_average=None, reduce=None, reduction")
@op
def soft_margin_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    return reduced(-log_expit(x * np.broadcast_to(target, x.shape, subok=True)), reduction)


@soft_margin_loss.vjp
def _(g: Array, y: Array, x: Array, target: Array, *, reduction: str) -> tuple[Array, Array]:
    to_product = -unreduced(g, reduction, x) * expit(-x * target)
    return to_product * target, to_product * x


@in_pytorch("input, target, log_input, full, size_average=None, eps, reduce=None, reduction")
@op
def poisson_nll_loss(
    x: Array,
    target: Array,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Array:
    losses = np.exp(x) - target * x if log_input else x - target * np.log(x + eps)
    if full:
        count = np.maximum(target, 1)
        stirling = count * np.log(count) - count + np.log(2 * np.pi * count) / 2
        losses = losses + np.where(target > 1, stirling, 0.0)
    return reduced(losses, reduction)


@poisson_nll_loss.vjp
def _(
    g: Array, y: Array, x: Array, target: Array, *, log_input: bool, full: bool, eps: float, reduction: str
) -> tuple[Array, Array]:
    to_x = np.exp(x) - target if log_input else 1 - target / (x + eps)
    to_target = -x if log_input else -np.log(x + eps)
    if full:
        count = np.maximum(target, 1)
        to_target = to_target + np.where(target > 1, np.log(count) + 0.5 / count, 0.0)
    each = unreduced(g, reduction, to_x)
    return each * to_x, each * to_target


def _variance(x: Array, var: Array | float, eps: float) -> Array:
    """`var`, clamped, in a shape that broadcasts against `x`."""
    var = np.full_like(x, var) if isinstance(var, int | float) else var
    if (var < 0).any():
        raise ValueError("var has negative entries")
    if var.shape != x.shape and var.shape == x.shape[:-1]:
        var = var[..., None]
    shared = [size for size, wanted in zip(var.shape, x.shape) if size != wanted]
    if var.ndim != x.ndim or shared not in ([], [1]):
        raise ValueError(f"var of shape {var.shape} does not fit an input of shape {x.shape}")
    return np.maximum(var, eps)


@op
def gaussian_nll_loss(
    x: Array,
    target: Array,
    var: Array | float,
    *,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """`var` is clamped at `eps`, and its gradient passes straight through the clamp."""
    variance = _variance(x, var, eps)
    losses = (np.log(variance) + (x - target) ** 2 / variance) / 2
    return reduced(losses + np.log(2 * np.pi) / 2 if full else losses, reduction)


@gaussian_nll_loss.vjp
def _(
    g: Array, y: Array, x: Array, target: Array, var: Any, *, full: bool, eps: float, reduction: str
) -> tuple[Array, ...]:
    variance = _variance(x, var, eps)
    pull = (x - target) / variance
    each = unreduced(g, reduction, pull)
    to_var = each * (1 / variance - pull**2) / 2
    return each * pull, -each * pull, to_var.sum(-1) if np.ndim(var) == x.ndim - 1 else to_var
