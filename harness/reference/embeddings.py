"""Looking up rows of a table."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._indexing import in_range, put_back, segment_argmax, summed_at, take_or_zero


@in_pytorch("input, weight, padding_idx, max_norm=None, norm_type=..., scale_grad_by_freq, sparse=...")
@op(exact=True)
def embedding(
    x: Array, weight: Array, *, padding_idx: int | None = None, scale_grad_by_freq: bool = False
) -> Array:
    """Both options change only the gradient, which is then not the derivative."""
    _counted(x, weight, padding_idx)
    return weight[x]


@embedding.vjp
def _(
    g: Array, y: Array, x: Array, weight: Array, *, padding_idx: int | None, scale_grad_by_freq: bool
) -> dict[str, Array]:
    counted = _counted(x, weight, padding_idx)
    return {"weight": _table_gradient(weight, x[counted], g[counted], scale_grad_by_freq)}


class _Bags:
    """The lookups that count, padding left out, and the bag that each belongs to."""

    def __init__(
        self,
        x: Array,
        weight: Array,
        offsets: Array | None,
        include_last_offset: bool,
        padding_idx: int | None,
    ) -> None:
        if x.ndim == 2 and offsets is None:
            edges = np.arange(len(x) + 1) * x.shape[1]
        elif x.ndim == 1 and offsets is not None and offsets.ndim == 1:
            edges = offsets if include_last_offset else np.append(offsets, len(x))
        else:
            raise ValueError("the indices must be 1-D with offsets, or 2-D without")
        if edges[0] != 0 or edges[-1] != x.size or (np.diff(edges) < 0).any():
            raise ValueError(f"the offsets must rise from 0 and cover all {x.size} indices")
        self.count = len(edges) - 1
        self.counted = _counted(x, weight, padding_idx)
        self.rows = x[self.counted]
        self.owners = np.repeat(np.arange(self.count), np.diff(edges))[self.counted.ravel()]
        self.sizes = np.maximum(np.bincount(self.owners, minlength=self.count), 1)[:, None]


@in_pytorch(
    "input, weight, offsets, max_norm=None, norm_type=..., scale_grad_by_freq, "
    "mode, sparse=..., per_sample_weights, include_last_offset, padding_idx"
)
@op
def embedding_bag(
    x: Array,
    weight: Array,
    offsets: Array | None = None,
    *,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    if mode not in ("sum", "mean", "max") or (mode == "max" and scale_grad_by_freq):
        raise ValueError(f"mode must be sum, mean or, without scale_grad_by_freq, max; not {mode!r}")
    bags = _Bags(x, weight, offsets, include_last_offset, padding_idx)
    looked_up = weight[bags.rows]
    if per_sample_weights is not None:
        if mode != "sum" or per_sample_weights.shape != x.shape:
            raise ValueError("per_sample_weights need mode sum and the shape of the indices")
        looked_up = looked_up * per_sample_weights[bags.counted][:, None]
    if mode == "max":
        return take_or_zero(looked_up, segment_argmax(looked_up, bags.owners, bags.count))
    total = summed_at((bags.count, weight.shape[1]), bags.owners, looked_up)
    return total / bags.sizes if mode == "mean" else total


@embedding_bag.vjp
def _(
    g: Array,
    y: Array,
    x: Array,
    weight: Array,
    offsets: Array | None,
    *,
    scale_grad_by_freq: bool,
    mode: str,
    per_sample_weights: Array | None,
    **bagging: Any,
) -> dict[str, Any]:
    bags, to_samples = _Bags(x, weight, offsets, **bagging), None
    looked_up = weight[bags.rows]
    if mode == "max":
        to_rows = put_back(g, segment_argmax(looked_up, bags.owners, bags.count), len(looked_up))
    else:
        to_rows = (g / bags.sizes if mode == "mean" else g)[bags.owners]
    if per_sample_weights is not None:
        to_samples = np.zeros_like(per_sample_weights)
        to_samples[bags.counted] = (to_rows * looked_up).sum(-1)
        to_rows = to_rows * per_sample_weights[bags.counted][:, None]
    to_weight = _table_gradient(weight, bags.rows, to_rows, scale_grad_by_freq)
    return {"weight": to_weight, "per_sample_weights": to_samples}


def _counted(x: Array, weight: Array, padding_idx: int | None) -> Array:
    """Which lookups are not of the padding row, once all are seen to be in the table."""
    if weight.ndim != 2:
        raise ValueError(f"the table must be 2-D, not of shape {weight.shape}")
    padding_row = -1 if padding_idx is None else normalize_axis_index(padding_idx, len(weight))
    return in_range(x, len(weight)) != padding_row


def _table_gradient(weight: Array, rows: Array, to_rows: Array, scale_grad_by_freq: bool) -> Array:
    total = summed_at(weight.shape, rows, to_rows)
    if scale_grad_by_freq:
        return total / np.maximum(np.bincount(rows, minlength=len(weight)), 1)[:, None]
    return total
