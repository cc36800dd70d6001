"""The ops of object detection, composed from what PyTorch has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness.backends.torch_ops._widening import fused


@fused
def roi_align(
    x: Tensor,
    boxes: Tensor,
    batch_index: Tensor,
    *,
    output_size: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 2,
    aligned: bool = False,
) -> Tensor:
    low, high = (boxes.detach() * spatial_scale).chunk(2, 1)
    start, extent = (low - 0.5, high - low) if aligned else (low, (high - low).clamp(min=1))
    y = x.index_select(0, batch_index)
    # The width is resampled first. Each pass ends by swapping the two axes.
    for axis, bins in enumerate(reversed(output_size)):
        count, size = bins * sampling_ratio, y.shape[-1]
        fractions = (torch.arange(count, dtype=x.dtype, device=x.device) + 0.5) / count
        places = (start[:, axis, None] + extent[:, axis, None] * fractions)[:, None, None]
        inside, places = (places >= -1) & (places <= size), places.clamp(0, size - 1)
        left, right = (y.take_along_dim(at.long(), -1) for at in (places.floor(), places.ceil()))
        y = (left.lerp(right, places.frac()) * inside).unflatten(-1, (bins, sampling_ratio)).mean(-1).mT
    return y


@fused
def box_iou(boxes1: Tensor, boxes2: Tensor, *, generalized: bool = False) -> Tensor:
    def area(sides: Tensor) -> Tensor:
        width, height = sides.unbind(-1)
        return width * height

    (low1, high1), (low2, high2) = boxes1[:, None].split(2, -1), boxes2.split(2, -1)
    common = area((high1.minimum(high2) - low1.maximum(low2)).relu())
    union, hull = (
        area(high1 - low1) + area(high2 - low2) - common,
        area(high1.maximum(high2) - low1.minimum(low2)),
    )
    return common / union - (hull - union) / hull if generalized else common / union


@fused
def sigmoid_focal_loss(
    x: Tensor, target: Tensor, *, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Tensor:
    # A gamma below 1 has an infinite slope at a miss that underflows to 0.
    miss = (target * (-x).sigmoid() + (1 - target) * x.sigmoid()).clamp(min=torch.finfo(x.dtype).tiny)
    losses = functional.binary_cross_entropy_with_logits(x, target, reduction="none") * miss**gamma
    losses = losses * (alpha * target + (1 - alpha) * (1 - target)) if alpha >= 0 else losses
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


@fused
def deformable_attention(
    value: Tensor, locations: Tensor, weights: Tensor, *, shapes: Sequence[Sequence[int]]
) -> Tensor:
    levels = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in shapes], -1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [
        functional.grid_sample(pixels.unflatten(-1, shape), grid, align_corners=False)
        for pixels, shape, grid in zip(levels, shapes, grids, strict=True)
    ]
    total = (torch.stack(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum((3, 4))
    return total.unflatten(0, (len(value), value.shape[2])).permute(0, 3, 1, 2)


OPS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel for kernel in (roi_align, box_iou, sigmoid_focal_loss, deformable_attention)
}
