"""What the losses share: their `reduction` argument and their optional weights."""

from typing import Any

import numpy as np

from harness.model.dtypes import Array


def reduced(losses: Array, reduction: str, count: Any = None) -> Array:
    """`losses` under `reduction`. A mean divides by `count`, which defaults to their number."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean":
        return losses.sum() / (losses.size if count is None else count)
    raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")


def unreduced(g: Array, reduction: str, like: Array, count: Any = None) -> Array:
    """The cotangent of each loss, in the shape of `like`, given that of `reduced`'s result."""
    if reduction == "mean":
        g = g / (like.size if count is None else count)
    return np.broadcast_to(g, like.shape, subok=True)


def weighted(values: Array, weight: Array | None) -> Array:
    return values if weight is None else values * weight


def require_same_shape(x: Array, other: Array | None, name: str) -> None:
    if other is not None and other.shape != x.shape:
        raise ValueError(f"{name} has shape {other.shape}, but the input has {x.shape}")
