"""Vision kernels; images are (batch, channels, height, width)."""

import itertools

import torch
import torch.nn.functional as F

from .common import fused, leaf, pair, require, widen


def avg_pool(x, size=3, padding=0):
    return F.avg_pool2d(x, size, 1, padding, count_include_pad=False)


def box_sum(x, size, padding):
    return F.pad(x, (padding,) * 4).unfold(2, size, 1).sum(-1).unfold(3, size, 1).sum(-1)


def avg_forward(x, size=3, padding=0):
    require(x.ndim == 4 and 0 <= padding <= size // 2, "expected images and at most half a window of padding")
    count = box_sum(x.new_ones(1, 1, *x.shape[2:]), size, padding)
    return box_sum(x, size, padding) / count, count


def avg_backward(g, saved, x, size, padding):
    return box_sum(g / saved[1], size, size - 1 - padding)


def avg_backward_full_window(g, _, x, size, padding):
    return box_sum(g / size**2, size, size - 1 - padding)


def max_pool(x, size=2, stride=2):
    return F.max_pool2d(x, size, stride)


def max_forward(x, size=2, stride=2):
    require(x.ndim == 4, "expected a batch of images")
    out, at = x.unfold(2, size, stride).unfold(3, size, stride).flatten(-2).max(-1)
    row = torch.arange(out.shape[2], device=x.device)[:, None] * stride + at // size
    column = torch.arange(out.shape[3], device=x.device) * stride + at % size
    return out, (row * x.shape[3] + column).flatten(2)


def max_backward(g, saved, x, size, stride):
    return torch.zeros_like(x.flatten(2)).scatter_add_(2, saved[1], g.flatten(2)).reshape(x.shape)


def max_backward_store(g, saved, x, size, stride):
    return torch.zeros_like(x.flatten(2)).scatter_(2, saved[1], g.flatten(2)).reshape(x.shape)


def group_norm(x, groups=2, eps=1e-5):
    h = x.unflatten(1, (groups, -1)).flatten(2)
    return ((h - h.mean(2, True)) / (h.var(2, correction=0, keepdim=True) + eps).sqrt()).reshape(x.shape)


def group_forward(x, groups=2, eps=1e-5):
    h = x.unflatten(1, (groups, -1)).flatten(2)
    h = h - h.mean(2, True)
    h = h - h.mean(2, True)  # Removes the rounding error of the first mean.
    rstd = (h.square().mean(2, True) + eps).rsqrt()
    return (h * rstd).reshape(x.shape), rstd


def group_forward_moments(x, groups=2, eps=1e-5):
    h = x.unflatten(1, (groups, -1)).flatten(2)
    mean = h.mean(2, True)
    rstd = ((h.square().mean(2, True) - mean.square()).clamp_min(0) + eps).rsqrt()
    return ((h - mean) * rstd).reshape(x.shape), rstd


def group_backward(g, saved, x, groups, eps):
    g, y = (t.unflatten(1, (groups, -1)).flatten(2) for t in (g, saved[0]))
    return (saved[1] * (g - g.mean(2, True) - y * (g * y).mean(2, True))).reshape(x.shape)


def overlap_and_areas(a, b):
    require(a.shape[-1] == b.shape[-1] == 4, "expected boxes as (x1, y1, x2, y2)")
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    return sides, (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)


def box_iou(a, b):
    sides, areas = overlap_and_areas(a, b)
    overlap = sides.clamp_min(0).prod(-1)
    return overlap / (areas - overlap)


def box_iou_masked(a, b):
    sides, areas = overlap_and_areas(widen(a), widen(b))
    overlap = torch.where((sides <= 0).any(-1), 0, sides[..., 0] * sides[..., 1])
    return (overlap / (areas - overlap)).to(torch.result_type(a, b))


def box_iou_late_clamp(a, b):
    sides, areas = overlap_and_areas(a, b)
    overlap = (sides[..., 0] * sides[..., 1]).clamp_min(0)
    return overlap / (areas - overlap)


def boxes(r):
    return leaf(torch.cat([r.uniform(0, 0.4, 10, 2), r.uniform(0.6, 1, 10, 2)], 1))


def depthwise(x, weight, dilation=1):
    return F.conv2d(x, weight[:, None], dilation=dilation, groups=x.shape[1])


def taps(weight, shape, dilation):
    for i, j in itertools.product(range(weight.shape[1]), range(weight.shape[2])):
        top, left = i * dilation, j * dilation
        yield weight[:, i, j, None, None], (..., slice(top, top + shape[0]), slice(left, left + shape[1]))


def depthwise_forward(x, weight, dilation=1):
    require(x.ndim == 4 and weight.ndim == 3 and x.shape[1] == len(weight), "expected one filter per channel")
    shape = [n - dilation * (k - 1) for n, k in zip(x.shape[2:], weight.shape[1:])]
    require(dilation > 0 and min(shape) > 0, "the filter does not fit")
    return sum(w * x[window] for w, window in taps(weight, shape, dilation))


def depthwise_grads(g, x, weight, input_dilation, weight_dilation):
    dx = torch.zeros_like(x)
    for w, window in taps(weight, g.shape[2:], input_dilation):
        dx[window] += w * g
    dw = [(g * x[window]).sum((0, 2, 3)) for _, window in taps(weight, g.shape[2:], weight_dilation)]
    return dx, torch.stack(dw, 1).reshape(weight.shape)


ENTRIES = [
    *pair(
        "avg_pool",
        avg_pool,
        lambda r: (r.normal(2, 3, 8, 9),),
        (fused(avg_forward, avg_backward), "Average pooling is a separable box sum."),
        (fused(avg_forward, avg_backward_full_window), "The backward counts padding in its divisor."),
        size=3,
        padding=0,
    ),
    *pair(
        "max_pool",
        max_pool,
        lambda r: (r.normal(2, 3, 8, 10),),
        (fused(max_forward, max_backward), "Max pooling saves flat indices and scatters to them."),
        (fused(max_forward, max_backward_store), "Overlapping windows overwrite each other's gradients."),
        size=2,
        stride=2,
    ),
    *pair(
        "group_norm",
        group_norm,
        lambda r: (r.normal(2, 4, 6, 6),),
        (fused(group_forward, group_backward), "Group norm corrects its mean and reuses its output."),
        (fused(group_forward_moments, group_backward), "The one-pass variance cancels for a large mean."),
    ),
    *pair(
        "box_iou",
        box_iou,
        lambda r: (boxes(r), boxes(r)),
        (box_iou_masked, "IoU masks disjoint boxes and takes the zero subgradient where they touch."),
        (box_iou_late_clamp, "Boxes that are apart on both axes get a positive overlap."),
    ),
    *pair(
        "depthwise",
        depthwise,
        lambda r: (r.normal(2, 3, 9, 10), r.normal(3, 3, 3)),
        (
            fused(depthwise_forward, lambda g, _, x, w, d: depthwise_grads(g, x, w, d, d)),
            "Depthwise convolution accumulates one shifted image per tap.",
        ),
        (
            fused(depthwise_forward, lambda g, _, x, w, d: depthwise_grads(g, x, w, d, 1)),
            "The filter gradient ignores dilation.",
        ),
    ),
]
