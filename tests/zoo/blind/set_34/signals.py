"""Convolutions and audio processing."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param


class Im2ColConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, stride, padding, dilation):
        _, _, height, width = x.shape
        ctx.geometry = weight.shape[2:], dilation, padding, stride
        ctx.save_for_backward(x, weight)
        out_h, out_w = (
            (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for size, taps in zip((height, width), weight.shape[2:], strict=True)
        )
        return (weight.flatten(1) @ F.unfold(x, *ctx.geometry)).unflatten(2, (out_h, out_w)).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad, dx, dweight = grad.flatten(2), None, None
        if ctx.needs_input_grad[0]:
            dx = F.fold(weight.flatten(1).T @ grad, x.shape[2:], *ctx.geometry)
        if ctx.needs_input_grad[1]:
            dweight = (grad @ F.unfold(x, *ctx.geometry).mT).sum(0).reshape(weight.shape)
        return dx, dweight, None, None, None


def im2col_conv(x, weight, stride=1, padding=0, dilation=1):
    return Im2ColConv.apply(x, weight, stride, padding, dilation)


def im2col_conv_reference(x, weight, stride=1, padding=0, dilation=1):
    return F.conv2d(x, weight, None, stride, padding, dilation)


def build_im2col_conv():
    return (
        im2col_conv,
        im2col_conv_reference,
        (param(2, 3, 7, 6), param(4, 3, 3, 3)),
        {"stride": 2, "padding": 1},
    )


class CausalDepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, dilation):
        taps, length = weight.shape[1], x.shape[-1]
        padded = F.pad(x, ((taps - 1) * dilation, 0))
        ctx.save_for_backward(padded, weight)
        ctx.dilation = dilation
        return sum(padded.narrow(-1, k * dilation, length) * weight[:, k, None] for k in range(taps))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        padded, weight = ctx.saved_tensors
        dx, dweight, length = torch.zeros_like(padded), torch.empty_like(weight), grad.shape[-1]
        for k in range(weight.shape[1]):
            dx.narrow(-1, k * ctx.dilation, length).addcmul_(grad, weight[:, k, None])
            dweight[:, k] = (grad * padded.narrow(-1, k, length)).sum((0, 2))
        return dx[..., -length:], dweight, None


def causal_depthwise_conv(x, weight, dilation=1):
    return CausalDepthwiseConv.apply(x, weight, dilation)


def causal_depthwise_conv_reference(x, weight, dilation=1):
    padded = F.pad(x, ((weight.shape[1] - 1) * dilation, 0))
    return F.conv1d(padded, weight[:, None], dilation=dilation, groups=len(weight))


def build_causal_depthwise_conv():
    return causal_depthwise_conv, causal_depthwise_conv_reference, (param(2, 4, 10), param(4, 3)), {}


def winograd_conv(x, weight):
    length = x.shape[-1] - 2
    d0, d1, d2, d3 = F.pad(x, (0, length % 2)).unfold(-1, 4, 2).unbind(-1)
    g0, g1, g2 = weight.unbind(-1)
    m0, m3 = g0 @ (d0 - d2), g2 @ (d1 - d3)
    m1, m2 = (g0 + g1 + g2) / 2 @ (d1 + d2), (g0 - g1 + g2) / 2 @ (d2 - d1)
    return torch.stack([m0 + m1 + m2, m1 - m2 - m3], -1).flatten(-2)[..., :length]


def winograd_conv_reference(x, weight):
    return F.conv1d(x, weight)


def build_winograd_conv():
    return winograd_conv, winograd_conv_reference, (param(2, 3, 11), param(4, 3, 3)), {}


class FftLongConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, taps):
        ctx.size = 1 << max(x.shape[-1], taps.shape[-1]).bit_length()
        ctx.taps = taps.shape[-1]
        spectrum, response = torch.fft.rfft(x, ctx.size), torch.fft.rfft(taps, ctx.size)
        ctx.save_for_backward(spectrum, response)
        return torch.fft.irfft(spectrum * response, ctx.size)[..., : x.shape[-1]].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        spectrum, response = ctx.saved_tensors
        upstream = torch.fft.rfft(grad, ctx.size)
        dx = torch.fft.irfft(upstream * response.conj(), ctx.size)[..., : grad.shape[-1]]
        return dx, torch.fft.irfft(upstream * spectrum.conj(), ctx.size)[..., : ctx.taps]


def fft_long_conv(x, taps):
    return FftLongConv.apply(x, taps)


def fft_long_conv_reference(x, taps):
    return F.conv1d(F.pad(x, (taps.shape[-1] - 1, 0)), taps.flip(-1)[:, None], groups=len(taps))


def build_fft_long_conv():
    return fft_long_conv, fft_long_conv_reference, (param(2, 3, 16), param(3, 8)), {}


class OverlapAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, frames, window, hop):
        count, size = frames.shape[-2:]
        index = torch.arange((count - 1) * hop + size, device=frames.device).unfold(0, size, hop)
        ctx.save_for_backward(frames, window)
        ctx.hop = hop
        out = frames.new_zeros(*frames.shape[:-2], (count - 1) * hop + size)
        return out.index_add_(-1, index.flatten(), (frames * window).flatten(-2))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        frames, window = ctx.saved_tensors
        framed = grad.unfold(-1, frames.shape[-1], ctx.hop)
        return framed * window, framed * frames, None


def overlap_add(frames, window, hop):
    return OverlapAdd.apply(frames, window, hop)


def overlap_add_reference(frames, window, hop):
    parts = (frames * window).unbind(-2)
    return sum(F.pad(part, (i * hop, (len(parts) - 1 - i) * hop)) for i, part in enumerate(parts))


def build_overlap_add():
    return overlap_add, overlap_add_reference, (param(2, 5, 8), torch.hann_window(8), 3), {}
