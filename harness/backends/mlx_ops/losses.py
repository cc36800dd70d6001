"""Losses, on `mlx.nn.losses`. PyTorch's weights and reductions are added to its loss for each element."""

from typing import Any

import mlx.core as mx
from mlx.nn import losses

from harness.backends.mlx_ops._arguments import Binding, Bindings, Tensor, is_whole, lacking, require


def _reduced(each: Tensor, reduction: str, weight: Tensor | None = None, count: Any = None) -> Tensor:
    require(reduction in ("none", "sum", "mean"), f"there is no reduction {reduction!r}")
    each = each if weight is None else each * mx.broadcast_to(weight, each.shape)
    if reduction == "none":
        return each
    total = each.astype(mx.result_type(each, mx.float32)).sum()
    return (total if reduction == "sum" else total / (each.size if count is None else count)).astype(
        each.dtype
    )


def _require_same_shape(x: Tensor, other: Tensor | None) -> None:
    require(other is None or other.shape == x.shape, f"expected the input's shape, {x.shape}")


def _class_loss(
    loss: Binding, x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
) -> Tensor:
    rows = mx.moveaxis(x, min(1, x.ndim - 1), -1)
    weight = mx.ones(rows.shape[-1], x.dtype) if weight is None else weight
    require(weight.shape == rows.shape[-1:], f"the weight has shape {weight.shape}")
    require(target.shape == rows.shape[:-1] and is_whole(target), "the target must hold a class for each row")
    kept = target != ignore_index
    labels = mx.where(kept, target, 0)
    shares = mx.where(kept, weight[labels], 0)
    count = shares.astype(mx.result_type(x, mx.float32)).sum()
    return _reduced(mx.where(kept, loss(rows, labels), 0), reduction, shares, count)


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
    options: dict[str, Any] = {"label_smoothing": label_smoothing}
    if soft:
        _require_same_shape(x, target)
        axis = min(1, x.ndim - 1)
        # MLX takes each row of the target to sum to 1. PyTorch's op has a term for what it does not.
        wide = mx.result_type(x, mx.float32)
        excess = (1 - label_smoothing) * (target.astype(wide).sum(axis) - 1)
        shifted = x.astype(wide) - mx.stop_gradient(x.max(axis, keepdims=True))
        each = losses.cross_entropy(shifted, target, axis=axis, **options) + excess * mx.logsumexp(
            shifted, axis
        )
        return _reduced(each, reduction).astype(x.dtype)
    return _class_loss(
        lambda *pair: losses.cross_entropy(*pair, **options), x, target, weight, ignore_index, reduction
    )


def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return _class_loss(losses.nll_loss, x, target, weight, ignore_index, reduction)


def _regression(loss: Binding) -> Binding:
    def binding(
        x: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
    ) -> Tensor:
        _require_same_shape(x, weight)
        count = None if weight is None else weight.sum()
        return _reduced(loss(*mx.broadcast_arrays(x, target), reduction="none"), reduction, weight, count)

    return binding


def huber_loss(
    x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    require(delta > 0, f"delta is {delta}")
    _require_same_shape(x, weight)
    return _reduced(losses.huber_loss(x, target, delta), reduction, weight)


def smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    require(beta >= 0, f"beta is {beta}")
    pair = mx.broadcast_arrays(x, target)
    each = losses.smooth_l1_loss(*pair, beta, "none") if beta else losses.l1_loss(*pair, "none")
    return _reduced(each, reduction)


def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    lacking(pos_weight is not None, "weight for the positive class")
    return _reduced(losses.binary_cross_entropy(x, target, reduction="none"), reduction, weight)


def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    lacking(not log_target, "divergence from a target that is no logarithm")
    each = losses.kl_div_loss(x[..., None], target[..., None])
    if reduction == "batchmean":
        return _reduced(each, "mean", count=len(mx.atleast_1d(x)))
    return _reduced(each, reduction)


def margin_ranking_loss(
    x1: Tensor, x2: Tensor, target: Tensor, *, margin: float = 0, reduction: str = "mean"
) -> Tensor:
    require(x1.ndim == x2.ndim == target.ndim, "the tensors differ in rank")
    return _reduced(losses.margin_ranking_loss(*mx.broadcast_arrays(x1, x2, target), margin), reduction)


OPS: Bindings = {
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
    "cross_entropy": cross_entropy,
    "huber_loss": huber_loss,
    "kl_div": kl_div,
    "l1_loss": _regression(losses.l1_loss),
    "margin_ranking_loss": margin_ranking_loss,
    "mse_loss": _regression(losses.mse_loss),
    "nll_loss": nll_loss,
    "smooth_l1_loss": smooth_l1_loss,
}
