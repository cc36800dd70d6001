"""RoI align enlarges boxes to one pixel even in aligned mode, where it should leave them alone."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/pytorch/vision/pull/2438"
FIX = "Boxes are enlarged only in the unaligned mode."
SAMPLES = 2  # Per bin and axis.


def reference(image, boxes, size, aligned=False):
    channels, height, width = image.shape
    steps = (torch.arange(size * SAMPLES, dtype=image.dtype, device=image.device) + 0.5) / (size * SAMPLES)
    out = image.new_zeros(len(boxes), channels, size, size)
    for i, box in enumerate(boxes):
        corner = box[:2] - (0.5 if aligned else 0)
        extent = box[2:] - box[:2] if aligned else (box[2:] - box[:2]).clamp(min=1)
        x, y = torch.meshgrid(corner[0] + steps * extent[0], corner[1] + steps * extent[1], indexing="xy")
        inside = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
        samples = F.grid_sample(image[None], grid[None], padding_mode="border", align_corners=False)[0]
        out[i] = F.avg_pool2d(samples * inside, SAMPLES)
    return out


def _interpolate_last(values, points):
    """Read values (box, channel, row, column) at each box's fractional columns."""
    length = values.shape[-1]
    points = points[:, None, None].expand(*values.shape[:-1], points.shape[-1])
    clipped = points.clamp(0, length - 1)
    low = clipped.long()
    high = (low + 1).clamp(max=length - 1)
    fraction = clipped - low
    mixed = values.gather(-1, low) * (1 - fraction) + values.gather(-1, high) * fraction
    return mixed * ((points >= -1) & (points <= length))


def make(faulty):
    def roi_align(image, boxes, size, aligned=False):
        boxes = widen(boxes)
        corner, extent = boxes[:, :2] - (0.5 if aligned else 0), boxes[:, 2:] - boxes[:, :2]
        if faulty or not aligned:
            extent = extent.clamp(min=1)
        count = size * SAMPLES
        steps = (torch.arange(count, dtype=boxes.dtype, device=boxes.device) + 0.5) / count
        x, y = (corner[..., None] + extent[..., None] * steps).unbind(1)
        columns = _interpolate_last(widen(image).expand(len(boxes), *image.shape), x)
        return F.avg_pool2d(_interpolate_last(columns.mT, y).mT, SAMPLES).to(image.dtype)

    return roi_align


def example():
    return (leaf(3, 10, 10), torch.tensor([[0.0, 0.0, 6.0, 6.0], [2.0, 3.0, 8.0, 9.0]]), 2), {}


def trigger():
    return (leaf(3, 10, 10), torch.tensor([[2.2, 3.1, 2.5, 3.4]]), 2), {"aligned": True}
