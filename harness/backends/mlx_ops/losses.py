"""Losses, on `mlx.nn.losses`. PyTorch's weights and reductions are added to its loss for each element."""

from functools import partial

import mlx.core as mx
from mlx.nn import losses

from harness.backends.array_ops.arguments import Binding, Bindings, Tensor, is_whole, require
from harness.backends.array_ops.layers import reduced, regression, require_same_shape
from harness.backends.mlx_ops._arguments import lacking


def _class_loss(
    loss: Binding,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    rows = mx.moveaxis(x, min(1, x.ndim - 1), -1)
    weight = mx.ones(rows.shape[-1], x.dtype) if weight is None else weight
    require(weight.shape == rows.shape[-1:], f"the weight has shape {weight.shape}")
    require(target.shape == rows.shape[:-1] and is_whole(target), "the target must hold a class for each row")
    kept = target != ignore_index
    labels = mx.where(kept, target, 0)
    shares = mx.where(kept, weight[labels], 0)
    count = shares.astype(mx.result_type(x, mx.float32)).sum()
    return reduced(mx, mx.where(kept, loss(rows, labels), 0), reduction, shares, count)


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    soft = not is_whole(target)
    lacking(weight is not None and (soft or label_smoothing), "class weights for soft or smoothed labels")
    lacking(label_smoothing == 1, "label smoothing of 1")
    loss = partial(losses.cross_entropy, label_smoothing=label_smoothing)
    if soft:
        require_same_shape(x, target)
        axis = min(1, x.ndim - 1)
        # MLX takes each row of the target to sum to 1. PyTorch's op has a term for what it does not.
        wide = mx.result_type(x, mx.float32)
        excess = (1 - label_smoothing) * (target.astype(wide).sum(axis) - 1)
        shifted = x.astype(wide) - mx.stop_gradient(x.max(axis, keepdims=True))
        by_row = loss(shifted, target, axis=axis) + excess * mx.logsumexp(shifted, axis)
        return reduced(mx, by_row, reduction).astype(x.dtype)
    return _class_loss(loss, x, target, weight, ignore_index=ignore_index, reduction=reduction)


def huber_loss(
    x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    require(delta > 0, f"delta is {delta}")
    require_same_shape(x, weight)
    return reduced(mx, losses.huber_loss(x, target, delta), reduction, weight)


def smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    require(beta >= 0, f"beta is {beta}")
    pair = mx.broadcast_arrays(x, target)
    by_element = losses.smooth_l1_loss(*pair, beta, "none") if beta else losses.l1_loss(*pair, "none")
    return reduced(mx, by_element, reduction)


def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    lacking(pos_weight is not None, "weight for the positive class")
    return reduced(mx, losses.binary_cross_entropy(x, target, reduction="none"), reduction, weight)


def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    lacking(not log_target, "divergence from a target that is no logarithm")
    by_element = losses.kl_div_loss(x[..., None], target[..., None])
    if reduction == "batchmean":
        return reduced(mx, by_element, "mean", count=len(mx.atleast_1d(x)))
    return reduced(mx, by_element, reduction)


def margin_ranking_loss(
    x1: Tensor, x2: Tensor, target: Tensor, *, margin: float = 0, reduction: str = "mean"
) -> Tensor:
    require(x1.ndim == x2.ndim == target.ndim, "the tensors differ in rank")
    return reduced(mx, losses.margin_ranking_loss(*mx.broadcast_arrays(x1, x2, target), margin), reduction)


OPS: Bindings = {
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
    "cross_entropy": cross_entropy,
    "huber_loss": huber_loss,
    "kl_div": kl_div,
    "l1_loss": regression(mx, partial(losses.l1_loss, reduction="none")),
    "margin_ranking_loss": margin_ranking_loss,
    "mse_loss": regression(mx, partial(losses.mse_loss, reduction="none")),
    "nll_loss": partial(_class_loss, losses.nll_loss),
    "smooth_l1_loss": smooth_l1_loss,
}
