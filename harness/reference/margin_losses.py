"""Losses that are zero once a margin is met."""

from typing import Any

import numpy as np

from harness.model.dtypes import WIDE_FLOATS, Array
from harness.model.op import in_pytorch, op
from harness.reference._composing import require_axes
from harness.reference._indexing import in_range
from harness.reference._losses import reduced, unreduced
from harness.reference.distances import distance_gradients, pairwise_distance

# Added to each squared length in cosine_embedding_loss, as PyTorch does.
SQUARED_LENGTH_EPS = 1e-12


def _similar(target: Array) -> Array:
    # The margin leaves room for the rounding noise from which bounds are derived.
    if (np.abs(np.abs(target) - 1) > 0.05).any():
        raise ValueError("each target must be 1 or -1")
    return target > 0


def _require_same_rank(*arrays: Array) -> None:
    if len({array.ndim for array in arrays}) > 1:
        raise ValueError(f"the inputs differ in rank: {[array.shape for array in arrays]}")


@in_pytorch("input1:x1, input2:x2, target, margin, size_average=None, reduce=None, reduction")
@op
def margin_ranking_loss(
    x1: Array, x2: Array, target: Array, *, margin: float = 0, reduction: str = "mean"
) -> Array:
    _require_same_rank(x1, x2, target)
    return reduced(np.maximum(margin - target * (x1 - x2), 0), reduction)


@margin_ranking_loss.vjp
def _(
    g: Array, y: Array, x1: Array, x2: Array, target: Array, *, margin: float, reduction: str
) -> tuple[Array, ...]:
    shortfall = margin - target * (x1 - x2)
    each = np.where(shortfall >= 0, unreduced(g, reduction, shortfall), 0.0)
    return -each * target, each * target, each * (x2 - x1)


@in_pytorch("input, target, margin, size_average=None, reduce=None, reduction")
@op
def hinge_embedding_loss(x: Array, target: Array, *, margin: float = 1.0, reduction: str = "mean") -> Array:
    return reduced(np.where(_similar(target), x, np.maximum(margin - x, 0)), reduction)


@hinge_embedding_loss.vjp
def _(g: Array, y: Array, x: Array, target: Array, *, margin: float, reduction: str) -> Array:
    slope = np.where(_similar(target), 1.0, np.where(x <= margin, -1.0, 0.0))
    return unreduced(g, reduction, slope) * slope


def _cosine(x1: Array, x2: Array) -> tuple[Array, Array, Array]:
    """The cosine, and both squared lengths."""
    square1, square2 = ((x * x).sum(-1) + SQUARED_LENGTH_EPS for x in (x1, x2))
    return (x1 * x2).sum(-1) / np.sqrt(square1 * square2), square1, square2


@in_pytorch("input1:x1, input2:x2, target, margin, size_average=None, reduce=None, reduction")
@op
def cosine_embedding_loss(
    x1: Array, x2: Array, target: Array, *, margin: float = 0, reduction: str = "mean"
) -> Array:
    if target.ndim > 1 or not x1.ndim == x2.ndim == target.ndim + 1 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError("the inputs must be [samples, features] and the target [samples], or both unbatched")
    cosine = _cosine(x1, x2)[0]
    return reduced(np.where(_similar(target), 1 - cosine, np.maximum(cosine - margin, 0)), reduction)


@cosine_embedding_loss.vjp
def _(
    g: Array, y: Array, x1: Array, x2: Array, target: Array, *, margin: float, reduction: str
) -> tuple[Array, ...]:
    cosine, square1, square2 = _cosine(x1, x2)
    slope = np.where(_similar(target), -1.0, np.where(cosine >= margin, 1.0, 0.0))
    each = unreduced(g, reduction, slope) * slope
    across = (each / np.sqrt(square1 * square2))[..., None]
    return (
        across * x2 - (each * cosine / square1)[..., None] * x1,
        across * x1 - (each * cosine / square2)[..., None] * x2,
    )


def _triplet_distances(
    anchor: Array, positive: Array, negative: Array, swap: bool, **metric: Any
) -> list[Array]:
    """From anchor to positive, from anchor to negative, and the rival to the latter that `swap` brings."""
    near, far = pairwise_distance(anchor, positive, **metric), pairwise_distance(anchor, negative, **metric)
    return [near, far, pairwise_distance(positive, negative, **metric) if swap else far]


@in_pytorch("anchor, positive, negative, margin, p, eps, swap, size_average=None, reduce=None, reduction")
@op
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Array:
    _require_same_rank(anchor, positive, negative)
    if margin <= 0:
        raise ValueError(f"margin must be positive, but is {margin}")
    near, far, rival = _triplet_distances(anchor, positive, negative, swap, p=p, eps=eps)
    return reduced(np.maximum(margin + near - np.minimum(far, rival), 0), reduction)


@triplet_margin_loss.vjp
def _(
    g: Array,
    y: Array,
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: float,
    swap: bool,
    reduction: str,
    **metric: Any,
) -> tuple[Array, ...]:
    near, far, rival = _triplet_distances(anchor, positive, negative, swap, **metric)
    shortfall = margin + near - np.minimum(far, rival)
    each = np.where(shortfall >= 0, unreduced(g, reduction, shortfall), 0.0)
    pull, _ = distance_gradients(each, near, anchor, positive, **metric)
    push, _ = distance_gradients(np.where(rival < far, 0.0, each), far, anchor, negative, **metric)
    if not swap:
        return pull - push, -pull, push
    swapped, _ = distance_gradients(np.where(rival < far, each, 0.0), rival, positive, negative, **metric)
    return pull - push, -pull - swapped, push + swapped


def _shortfalls(x: Array, target: Array, margin: float, weight: Array | None) -> tuple[Array, Array, Any]:
    """By how much each other class is within the margin; the target's place; and each sample's factor."""
    if x.ndim not in (1, 2) or target.shape != x.shape[:-1] or not x.shape[-1]:
        raise ValueError(f"a target of shape {target.shape} does not fit an input of shape {x.shape}")
    require_axes(weight=(weight, str(x.shape[-1])))
    target = in_range(target, x.shape[-1])[..., None]
    chosen = target == np.arange(x.shape[-1])
    shortfalls = np.where(chosen, 0, np.maximum(margin - np.take_along_axis(x, target, -1) + x, 0))
    return shortfalls, chosen, (1 if weight is None else weight[target]) / x.shape[-1]


@in_pytorch("input, target, p, margin, weight, size_average=None, reduce=None, reduction")
@op(dtypes=WIDE_FLOATS)
def multi_margin_loss(
    x: Array,
    target: Array,
    *,
    p: int = 1,
    margin: float = 1.0,
    weight: Array | None = None,
    reduction: str = "mean",
) -> Array:
    """`weight` takes no gradient."""
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    shortfalls, _, factor = _shortfalls(x, target, margin, weight)
    return reduced((factor * shortfalls**p).sum(-1), reduction)


@multi_margin_loss.vjp
def _(
    g: Array, y: Array, x: Array, target: Array, *, p: int, margin: float, weight: Any, reduction: str
) -> Array:
    shortfalls, chosen, factor = _shortfalls(x, target, margin, weight)
    pushes = (
        unreduced(g, reduction, target)[..., None] * factor * (shortfalls > 0 if p == 1 else 2 * shortfalls)
    )
    return pushes - chosen * pushes.sum(-1, keepdims=True)
