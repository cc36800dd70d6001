"""Losses."""

from typing import Any

from paddle.nn import functional

from harness.backends.paddle_ops._adapting import (
    Binding,
    Tensor,
    broadcasting,
    refuse_if,
    renamed,
    same_names,
    unsupported_if,
)


def cross_entropy(x: Tensor, target: Tensor, weight: Tensor = None, **options: Any) -> Tensor:
    soft = target.dtype == x.dtype
    smoothed = options.get("label_smoothing", 0) > 0
    # Paddle's formula weights such a sample as a whole, which is another loss.
    unsupported_if(weight is not None and (soft or smoothed), "class weights on a soft or smoothed target")
    # Its classes lie along the last axis.
    if x.ndim > 2:
        x, target = x.moveaxis(1, -1), target.moveaxis(1, -1) if soft else target
    loss = functional.cross_entropy(x, target, weight, soft_label=soft, **options)
    return loss.squeeze(-1) if loss.ndim == x.ndim else loss


def nll_loss(x: Tensor, target: Tensor, weight: Tensor = None, **options: Any) -> Tensor:
    if x.ndim == 1:
        return functional.nll_loss(x.unsqueeze(0), target.reshape([1]), weight, **options).reshape([])
    return functional.nll_loss(x, target, weight, **options)


def smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    return functional.smooth_l1_loss(x, target, reduction, beta, is_huber=False)


def cosine_embedding_loss(x1: Tensor, x2: Tensor, target: Tensor, **options: Any) -> Tensor:
    if target.ndim == 0:
        return functional.cosine_embedding_loss(x1, x2, target.unsqueeze(0), **options).reshape([])
    return functional.cosine_embedding_loss(x1, x2, target, **options)


def gaussian_nll_loss(x: Tensor, target: Tensor, var: Tensor, *, eps: float = 1e-6, **options: Any) -> Tensor:
    shared_inside = var.ndim == x.ndim and 1 in var.shape[:-1] and var.shape[:-1] != x.shape[:-1]
    unsupported_if(shared_inside, "a variance shared along any axis but the last")
    return functional.gaussian_nll_loss(x, target, var, epsilon=eps, **options)


def _of_one_rank(function: Binding) -> Binding:
    def binding(*tensors: Tensor, **options: Any) -> Tensor:
        refuse_if(len({tensor.ndim for tensor in tensors}) > 1, "tensors of different ranks")
        return function(*tensors, **options)

    return binding


def _unweighted(function: Binding) -> Binding:
    def binding(x: Tensor, target: Tensor, *, weight: Tensor = None, **options: Any) -> Tensor:
        unsupported_if(weight is not None, "weights")
        return function(x, target, **options)

    return binding


OPS = {
    **same_names(functional, "binary_cross_entropy binary_cross_entropy_with_logits"),
    **same_names(functional, "hinge_embedding_loss soft_margin_loss"),
    "cosine_embedding_loss": cosine_embedding_loss,
    "cross_entropy": cross_entropy,
    "gaussian_nll_loss": gaussian_nll_loss,
    "huber_loss": _unweighted(broadcasting(functional.smooth_l1_loss)),
    "kl_div": broadcasting(functional.kl_div),
    "l1_loss": _unweighted(functional.l1_loss),
    "margin_ranking_loss": _of_one_rank(functional.margin_ranking_loss),
    "mse_loss": _unweighted(functional.mse_loss),
    "multilabel_soft_margin_loss": functional.multi_label_soft_margin_loss,
    "nll_loss": nll_loss,
    "poisson_nll_loss": broadcasting(renamed(functional.poisson_nll_loss, eps="epsilon")),
    "smooth_l1_loss": broadcasting(smooth_l1_loss),
    "triplet_margin_loss": _of_one_rank(broadcasting(renamed(functional.triplet_margin_loss, eps="epsilon"))),
}
