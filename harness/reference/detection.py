"""Object detection. A box is (left, top, right, bottom)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._composing import pulled_back, require_axes
from harness.reference._indexing import in_range, summed_at
from harness.reference._losses import reduced, require_same_shape, unreduced
from harness.reference.grids import grid_sample


def _bin_weights(low: Array, high: Array, size: int, bins: int, samples: int, aligned: bool) -> Array:
    """Along one axis, the weight of each pixel in each bin, as [box, bin, pixel]."""
    start, extent = (low - 0.5, high - low) if aligned else (low, np.maximum(high - low, 1))
    fractions = (np.arange(bins * samples) + 0.5).reshape(bins, samples, 1) / (bins * samples)
    places = start[:, None, None, None] + extent[:, None, None, None] * fractions
    weights = np.maximum(1 - abs(places.clip(0, size - 1) - np.arange(size)), 0)
    return np.where((places < -1) | (places > size), 0, weights).sum(2) / samples


def _bins(
    x: Array,
    boxes: Array,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> list[Array]:
    """The weights of the rows and of the columns, as [box, 1, bin, pixel]."""
    if min(*output_size, sampling_ratio, *x.shape[2:]) < 1:
        raise ValueError("output_size, sampling_ratio and the image's size must be positive")
    left, top, right, bottom = boxes.T * spatial_scale
    axes = zip((top, left), (bottom, right), x.shape[2:], output_size, strict=True)
    return [_bin_weights(*axis, sampling_ratio, aligned)[:, None] for axis in axes]


@op
def roi_align(
    x: Array,
    boxes: Array,
    batch_index: Array,
    *,
    output_size: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 2,
    aligned: bool = False,
) -> Array:
    """Each bin of each box is the mean of `sampling_ratio` squared bilinear samples. Boxes take no gradient.

    A sample more than a pixel outside the image is 0. Unless `aligned`, a box is at least a pixel wide.
    """
    require_axes(x=(x, "batch channels height width"), boxes=(boxes, "n 4"), batch_index=(batch_index, "n"))
    rows, columns = _bins(x, boxes, output_size, spatial_scale, sampling_ratio, aligned)
    return rows @ x[in_range(batch_index, len(x))] @ columns.mT


@roi_align.vjp
def _(g: Array, y: Array, x: Array, boxes: Array, batch_index: Array, **options: Any) -> Array:
    rows, columns = _bins(x, boxes, **options)
    return summed_at(x.shape, batch_index, rows.mT @ g @ columns)


def _area(sides: Array) -> Array:
    return sides[..., 0] * sides[..., 1]


def _sides(boxes1: Array, boxes2: Array) -> tuple[Array, ...]:
    """Those of each pair's two boxes, of their intersection, and of the smallest box around both."""
    require_axes(boxes1=(boxes1, "n 4"), boxes2=(boxes2, "m 4"))
    (low1, high1), (low2, high2) = np.split(boxes1[:, None], 2, -1), np.split(boxes2[None], 2, -1)
    common = np.maximum(np.minimum(high1, high2) - np.maximum(low1, low2), 0)
    return high1 - low1, high2 - low2, common, np.maximum(high1, high2) - np.minimum(low1, low2)


@op
def box_iou(boxes1: Array, boxes2: Array, *, generalized: bool = False) -> Array:
    """Intersection over union of each pair. `generalized` takes off the empty share of a box around both."""
    first, second, common, hull = map(_area, _sides(boxes1, boxes2))
    union = first + second - common
    return common / union - (hull - union) / hull if generalized else common / union


@box_iou.vjp
def _(g: Array, y: Array, boxes1: Array, boxes2: Array, *, generalized: bool) -> tuple[Array, Array]:
    def to_corners(to_area: Array, sides: Array) -> Array:
        to_sides = to_area[..., None] * sides[..., ::-1]
        return np.concatenate([-to_sides, to_sides], -1)

    sides = _sides(boxes1, boxes2)
    first, second, common, hull = map(_area, sides)
    union = first + second - common
    to_union = -g * common / union**2 + (g / hull if generalized else 0)
    to_common = to_corners((g / union - to_union) * (common > 0), sides[2])
    to_hull = to_corners(-g * union / hull**2, sides[3]) if generalized else 0
    # 1 where the first box's edge is the inner one, and a half at a tie.
    inner = (1 + np.sign(np.asarray(boxes1)[:, None] - np.asarray(boxes2)) * [1, 1, -1, -1]) / 2
    return (
        (to_corners(to_union, sides[0]) + inner * to_common + (1 - inner) * to_hull).sum(1),
        (to_corners(to_union, sides[1]) + (1 - inner) * to_common + inner * to_hull).sum(0),
    )


def _focal_terms(x: Array, target: Array, alpha: float) -> tuple[Any, Array, Array]:
    """The class's weight, the probability of a miss, and the cross entropy."""
    require_same_shape(x, target, "target")
    weight = alpha * target + (1 - alpha) * (1 - target) if alpha >= 0 else 1
    miss = np.maximum(target * expit(-x) + (1 - target) * expit(x), np.finfo(float).tiny)
    return weight, miss, -(target * log_expit(x) + (1 - target) * log_expit(-x))


@op
def sigmoid_focal_loss(
    x: Array, target: Array, *, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Array:
    """Binary cross entropy, times the probability of a miss to the power `gamma`. `target` takes no gradient.

    Positives weigh `alpha` and negatives `1 - alpha`, unless `alpha` is negative.
    """
    weight, miss, entropy = _focal_terms(x, target, alpha)
    return reduced(weight * miss**gamma * entropy, reduction)


@sigmoid_focal_loss.vjp
def _(g: Array, y: Array, x: Array, target: Array, *, alpha: float, gamma: float, reduction: str) -> Array:
    (weight, miss, entropy), p = _focal_terms(x, target, alpha), expit(x)
    through_miss = gamma * miss ** (gamma - 1) * (1 - 2 * target) * p * (1 - p) * entropy if gamma else 0
    return unreduced(g, reduction, x) * weight * (miss**gamma * (p - target) + through_miss)


def _levels(value: Array, locations: Array, weights: Array, shapes: Any) -> Iterator[tuple[Array, ...]]:
    """Each level's images, grid and weights, with the batch and the heads on one axis."""
    sizes = [height * width for height, width in shapes]
    require_axes(
        value=(value, f"batch {sum(sizes)} heads width"),
        locations=(locations, f"batch queries heads {len(sizes)} points 2"),
        weights=(weights, f"batch queries heads {len(sizes)} points"),
    )
    (batch, queries, heads, _, points), width = weights.shape, value.shape[-1]
    for level, pixels in enumerate(np.split(value, np.cumsum(sizes)[:-1], 1)):
        yield (
            np.moveaxis(pixels, 1, -1).reshape(batch * heads, width, *shapes[level]),
            2 * locations[:, :, :, level].swapaxes(1, 2).reshape(batch * heads, queries, points, 2) - 1,
            weights[:, :, :, level].swapaxes(1, 2).reshape(batch * heads, 1, queries, points),
        )


@op
def deformable_attention(
    value: Array, locations: Array, weights: Array, *, shapes: Sequence[Sequence[int]]
) -> Array:
    """Deformable DETR's weighted sum of bilinear samples from images of several `shapes`.

    value is [batch, pixels of all levels, heads, width], and weights [batch, queries, heads, levels, points].
    Each has a location (x, y), from 0 to 1 inside the image. The result is [batch, queries, heads, width].
    """
    levels = _levels(value, locations, weights, shapes)
    total = np.stack([(grid_sample(images, grid) * shares).sum(-1) for images, grid, shares in levels]).sum(0)
    return np.moveaxis(total.reshape(len(value), *value.shape[2:], weights.shape[1]), -1, 1)


@deformable_attention.vjp
def _(
    g: Array, y: Array, value: Array, locations: Array, weights: Array, *, shapes: Any
) -> tuple[Array, ...]:
    def by_query(gradient: Array) -> Array:
        return gradient.reshape(batch, heads, *gradient.shape[1:]).swapaxes(1, 2)

    batch, queries, heads, width = g.shape
    g = np.moveaxis(g, 1, -1).reshape(batch * heads, width, queries, 1)
    to_value, to_locations, to_weights = [], [], []
    for (images, grid, shares), (rows, columns) in zip(_levels(value, locations, weights, shapes), shapes):
        to_images, to_grid = pulled_back(grid_sample, g * shares, images, grid)
        to_value.append(np.moveaxis(to_images.reshape(batch, heads, width, rows * columns), -1, 1))
        to_locations.append(by_query(2 * to_grid))
        to_weights.append(by_query((g * grid_sample(images, grid)).sum(1)))
    return np.concatenate(to_value, 1), np.stack(to_locations, 3), np.stack(to_weights, 3)
