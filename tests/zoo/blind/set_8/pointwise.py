"""Pointwise kernels: quantisation, activations and windows."""

import torch
import torch.nn.functional as F

from .common import fused, pair, require


def fake_quantize(x, scale=0.125):
    """Round to int8 steps, ties to even, with a straight-through gradient inside the range."""
    steps = (x / scale).clamp(-128, 127)
    return (steps + (steps.round() - steps).detach()) * scale


def quantize_kernel(rounding):
    def forward(x, scale=0.125):
        require(scale > 0 and not x.isnan().any(), "expected a positive scale and no NaN")
        steps = x / scale
        codes = rounding(steps).clamp(-128, 127).to(torch.int8)
        return codes.to(x.dtype) * scale, (steps >= -128) & (steps <= 127)

    return fused(forward, lambda g, saved, x, scale: g * saved[1], None)


def bias_tanh(x, bias):
    return (x + bias).tanh()


def tanh_forward(x, bias):
    require(x.ndim == 2 and bias.shape == x.shape[1:], "expected rows and one bias per column")
    return torch.cat([(tile + bias).tanh() for tile in x.split(64)])


def tanh_forward_row_stride(x, bias):
    return tanh_forward(x.as_strided(x.shape, (x.stride(0), 1)), bias)


def tanh_backward(g, saved, x, bias):
    dx = g * (1 - saved[0]) * (1 + saved[0])
    return dx, dx.sum(0)


def gaussian_taper(x, width=0.4):
    t = torch.linspace(-1, 1, x.shape[-1], dtype=torch.float64, device=x.device)
    return x * (-0.5 * (t / width) ** 2).exp().to(x.dtype)


def cached_taper(make_key):
    windows = {}

    def window(x, width):
        key = make_key((x.shape[-1], x.dtype, x.device), width)
        if key not in windows:
            windows[key] = gaussian_taper(x.new_ones(x.shape[-1]), width)
        return windows[key]

    return fused(lambda x, width=0.4: x * window(x, width), lambda g, _, x, width: g * window(x, width))


def leaky_relu(x, slope=0.1):
    return F.leaky_relu(x, slope)


class LeakyReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        require(x.is_floating_point(), "expected a floating dtype")
        positive = x >= 0
        ctx.save_for_backward(positive)
        ctx.slope = slope
        return torch.where(positive, x, x * slope)

    @staticmethod
    def backward(ctx, g):
        return torch.where(ctx.saved_tensors[0], g, g * ctx.slope), None


class LeakyReLUInPlace(LeakyReLU):
    @staticmethod
    def backward(ctx, g):
        g = g.contiguous()
        g[~ctx.saved_tensors[0]] *= ctx.slope
        return g, None


ENTRIES = [
    *pair(
        "fake_quantize",
        fake_quantize,
        lambda r: (r.normal(8, 16),),
        (quantize_kernel(torch.round), "Quantisation goes through int8 codes and saves a range mask."),
        (quantize_kernel(lambda t: (t + 0.5).floor()), "Ties round up instead of to even."),
    ),
    *pair(
        "bias_tanh",
        bias_tanh,
        lambda r: (r.normal(10, 24), r.normal(24)),
        (fused(tanh_forward, tanh_backward), "Bias and tanh are fused over row tiles."),
        (fused(tanh_forward_row_stride, tanh_backward), "The columns are assumed to have unit stride."),
    ),
    *pair(
        "gaussian_taper",
        gaussian_taper,
        lambda r: (r.normal(4, 32),),
        (lambda: cached_taper(lambda layout, width: (layout, width)), "Windows are cached between calls."),
        (lambda: cached_taper(lambda layout, width: layout), "The window cache ignores a change of width."),
        factories=True,
        width=0.4,
    ),
    *pair(
        "leaky_relu",
        leaky_relu,
        lambda r: (r.normal(8, 24, dtype=torch.bfloat16),),
        (lambda x, slope=0.1: LeakyReLU.apply(x, slope), "A saved mask gives the subgradient 1 at zero."),
        (
            lambda x, slope=0.1: LeakyReLUInPlace.apply(x, slope),
            "The backward overwrites the incoming gradient, which a residual branch shares.",
        ),
    ),
]
