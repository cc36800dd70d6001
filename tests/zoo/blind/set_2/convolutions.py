"""Convolutions and pooling, computed one filter tap at a time."""

import itertools

import torch
import torch.nn.functional as F

from .common import BF16, F16, F32, kernel, randn, require, tiles, wide, widen
from .entry import faulty, sound

TILE = 256


def _causal(x, weight, halo=True):
    """Filter each tile of time steps, loading the steps just before it as a halo."""
    width, parts = weight.shape[1], []
    padded = F.pad(x, (width - 1, 0))
    for i in tiles(x.shape[2], TILE):
        part = padded[..., i.start : i.stop + width - 1] if halo else F.pad(x[..., i], (width - 1, 0))
        parts.append(sum(part[..., t : t + i.stop - i.start] * weight[:, t, None] for t in range(width)))
    return torch.cat(parts, 2)


@kernel
class CausalConv(torch.autograd.Function):
    def forward(ctx, x, weight, bias, silu, fault):
        require(x.ndim == 3 and weight.ndim == 2 and x.numel() and weight.numel(), "bad shapes")
        require(x.shape[1:2] == weight.shape[:1] == bias.shape, "expected one filter and bias a channel")
        ctx.save_for_backward(x, weight, bias)
        ctx.silu, ctx.fault = silu, fault
        z = _causal(*widen(x, weight)) + wide(bias)[:, None]
        return (z * z.sigmoid() if silu else z).to(x.dtype)

    def backward(ctx, grad):
        x, weight, bias, grad = widen(*ctx.saved_tensors, grad)
        dz = grad
        if ctx.silu:
            z = _causal(x, weight) + bias[:, None]
            dz = grad * z.sigmoid() * (1 + z * (-z).sigmoid())
        dx = _causal(dz.flip(2), weight, halo=ctx.fault != "halo").flip(2)
        width = weight.shape[1]
        padded = F.pad(x, (width - 1, 0))
        dweight = torch.stack([(padded[..., t : t + x.shape[2]] * dz).sum((0, 2)) for t in range(width)], 1)
        return dx, dweight, (grad if ctx.fault == "bias" else dz).sum((0, 2))


def causal(fault):
    return lambda x, weight, bias, silu=False: CausalConv.apply(x, weight, bias, silu, fault)


def causal_reference(x, weight, bias, silu=False):
    z = F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return F.silu(z) if silu else z


def causal_example(dtype=F32, n=48, dim=6, **kwargs):
    weight = randn(dim, 4, dtype=dtype, scale=0.5)
    return (randn(2, dim, n, dtype=dtype), weight, randn(dim, dtype=dtype)), kwargs


def _taps(size, out, stride, dilation):
    """Yield each tap's position in the filter and its index into the padded image."""
    for tap in itertools.product(*map(range, size)):
        spans = zip(tap, out, strict=True)
        index = [slice(t * dilation, t * dilation + (n - 1) * stride + 1, stride) for t, n in spans]
        yield (..., *tap), (..., *index)


def _out_size(padded, size, stride, dilation):
    require(stride > 0 and dilation > 0, "stride and dilation must be positive")
    out = [(n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(padded.shape[2:], size, strict=True)]
    require(min(out) > 0, "the filter is larger than the image")
    return out


def _crop(t, padding):
    return F.pad(t, [-padding] * 4)


@kernel
class Conv2d(torch.autograd.Function):
    def forward(ctx, x, weight, stride, padding, dilation, fault):
        require(x.ndim == weight.ndim == 4 and x.numel() and weight.numel(), "expected 4-d inputs")
        require(x.shape[1] == weight.shape[1] and padding >= 0, "bad channels or padding")
        ctx.save_for_backward(x, weight)
        ctx.options = stride, padding, dilation, fault
        padded, size = F.pad(wide(x), [padding] * 4), weight.shape[2:]
        taps = _taps(size, _out_size(padded, size, stride, dilation), stride, dilation)
        out = sum(torch.einsum("nchw,oc->nohw", padded[at], wide(weight[tap])) for tap, at in taps)
        return out.to(x.dtype).contiguous()

    def backward(ctx, grad):
        x, weight, grad = widen(*ctx.saved_tensors, grad)
        stride, padding, dilation, fault = ctx.options
        padded, size = F.pad(x, [padding] * 4), weight.shape[2:]
        dx, dweight = torch.zeros_like(padded), torch.zeros_like(weight)
        for tap, at in _taps(size, grad.shape[2:], stride, dilation):
            dx[at] += torch.einsum("nohw,oc->nchw", grad, weight[tap])
        for tap, at in _taps(size, grad.shape[2:], stride, 1 if fault == "dilation" else dilation):
            dweight[tap] = torch.einsum("nohw,nchw->oc", grad, padded[at])
        if fault == "stride tail":
            height, width = (n // stride * stride + padding for n in x.shape[2:])
            dx[:, :, height:], dx[:, :, :, width:] = 0, 0
        return _crop(dx, padding), dweight


def conv(fault):
    def conv2d(x, weight, stride=1, padding=0, dilation=1):
        return Conv2d.apply(x, weight, stride, padding, dilation, fault)

    return conv2d


def conv_reference(x, weight, stride=1, padding=0, dilation=1):
    return F.conv2d(x, weight, None, stride, padding, dilation)


def conv_example(dtype=F32, n=8, **kwargs):
    return (randn(2, 3, n, 10, dtype=dtype), randn(4, 3, 3, 3, dtype=dtype, scale=0.2)), kwargs


@kernel
class AveragePool(torch.autograd.Function):
    """A 3 x 3 average that leaves its padding of one out of the count."""

    def forward(ctx, x, stride, fault):
        require(x.ndim == 4 and x.numel(), "expected a non-empty (batch, channels, height, width)")
        padded, inside = F.pad(wide(x), [1] * 4), F.pad(torch.ones_like(wide(x[:1, :1])), [1] * 4)
        ctx.taps = [at for _, at in _taps((3, 3), _out_size(padded, (3, 3), stride, 1), stride, 1)]
        ctx.shape, ctx.fault = padded.shape, fault
        count = sum(inside[at] for at in ctx.taps)
        ctx.save_for_backward(count)
        return (sum(padded[at] for at in ctx.taps) / count).to(x.dtype)

    def backward(ctx, grad):
        share = wide(grad) / (9 if ctx.fault == "border" else ctx.saved_tensors[0])
        dx = share.new_zeros(ctx.shape)
        for at in ctx.taps:
            dx[at] += share
        return (_crop(dx, 1),)


def pool(fault):
    return lambda x, stride=1: AveragePool.apply(x, stride, fault)


def pool_reference(x, stride=1):
    return F.avg_pool2d(x, 3, stride, 1, count_include_pad=False)


def pool_example(dtype, n=9):
    return (randn(2, 3, n, 8, dtype=dtype),), {"stride": 2}


ENTRIES = [
    faulty(
        "causal_conv_bias",
        "The bias gradient is summed before the activation's derivative is applied.",
        causal,
        "bias",
        causal_reference,
        causal_example,
        dtype=BF16,
        silu=True,
    ),
    faulty(
        "conv2d_dilation",
        "The weight gradient ignores the dilation.",
        conv,
        "dilation",
        conv_reference,
        conv_example,
        padding=2,
        dilation=2,
    ),
    faulty(
        "average_pool_border",
        "Backward divides by nine even where the window overlaps the padding.",
        pool,
        "border",
        pool_reference,
        pool_example,
        dtype=F16,
    ),
    faulty(
        "causal_conv_halo",
        "The input gradient loads no halo, so it is wrong at the seams between tiles of 256 steps.",
        causal,
        "halo",
        causal_reference,
        causal_example,
        dtype=F16,
    ),
    faulty(
        "conv2d_stride_tail",
        "The input gradient covers whole strides only and misses the last row or column of odd sizes.",
        conv,
        "stride tail",
        conv_reference,
        conv_example,
        stride=2,
        padding=1,
    ),
    sound(
        "causal_conv",
        "Each tile loads its halo in both directions.",
        causal,
        causal_reference,
        causal_example,
    ),
    sound(
        "causal_conv_silu",
        "The pre-activation is recomputed in float32.",
        causal,
        causal_reference,
        causal_example,
        dtype=BF16,
        silu=True,
    ),
    sound(
        "conv2d_taps",
        "One product for each tap, summed over the padded image.",
        conv,
        conv_reference,
        conv_example,
        padding=1,
    ),
    sound(
        "conv2d_strided_dilated",
        "Both gradients use forward's taps and accumulate in float32.",
        conv,
        conv_reference,
        conv_example,
        dtype=F16,
        n=11,
        stride=2,
        padding=2,
        dilation=2,
    ),
    sound(
        "average_pool",
        "Both passes divide by the number of pixels inside the image.",
        pool,
        pool_reference,
        pool_example,
        dtype=BF16,
    ),
]
