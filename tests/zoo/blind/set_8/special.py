"""Special functions."""

import math

import torch

from .common import fused, pair, require


def log1mexp(x):
    """log(1 - exp(x)) for negative x."""
    near = x > -0.5
    a, b = torch.where(near, x, -1), torch.where(near, -1, x)
    return torch.where(near, (-a.expm1()).log(), (-b.exp()).log1p())


def log1mexp_forward(x):
    require((x < 0).all(), "x must be negative")
    return torch.where(x > -math.log(2), (-x.expm1()).log(), (-x.exp()).log1p())


def sinc(x):
    t = math.pi * x
    near = t.abs() < 0.25
    a, b = torch.where(near, t, 0), torch.where(near, 1, t)
    series = sum((-1) ** k * a ** (2 * k) * (1 / math.factorial(2 * k + 1)) for k in range(7))
    return torch.where(near, series, b.sin() / b)


def sinc_backward(g, saved, x):
    t = math.pi * x
    series = sum((-1) ** k * 2 * k / math.factorial(2 * k + 1) * t ** (2 * k - 1) for k in range(1, 9))
    return g * torch.where(t.abs() < 0.5, math.pi * series, (t.cos() - saved[0]) / x)


def sinc_backward_short_series(g, saved, x):
    t = math.pi * x
    return g * torch.where(t.abs() < 0.02, -math.pi * t / 6, (t.cos() - saved[0]) / x)


def softplus(x, beta=1.0):
    return torch.logaddexp(beta * x, torch.zeros_like(x)) / beta


def softplus_forward(x, beta=1.0):
    require(beta > 0, "beta must be positive")
    return x.clamp_min(0) + (-beta * x.abs()).exp().log1p() / beta


def softplus_forward_threshold(x, beta=1.0):
    return torch.where(x > 20, x, softplus_forward(x, beta))


def softplus_backward(g, _, x, beta):
    return g * (beta * x).sigmoid()


def normal_cdf(x):
    return torch.erfc(-x / math.sqrt(2)) / 2


def cdf_forward(x):
    tail = 0.5 * torch.erfc(x.abs() * math.sqrt(0.5))
    return torch.where(x < 0, tail, 1 - tail)


def cdf_backward(g, _, x):
    return g * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)


def cdf_backward_single_constant(g, _, x):
    return g * (-0.5 * x * x).exp() * torch.tensor(2 * math.pi, dtype=torch.float32).rsqrt()


ENTRIES = [
    *pair(
        "log1mexp",
        log1mexp,
        lambda r: (r.uniform(-4, -0.3, 60),),
        (fused(log1mexp_forward, lambda g, _, x: g * x.exp() / x.expm1()), "The slope uses expm1."),
        (
            fused(log1mexp_forward, lambda g, _, x: g * x.exp() / (x.exp() - 1)),
            "The gradient's denominator cancels near zero.",
        ),
    ),
    *pair(
        "sinc",
        sinc,
        lambda r: (r.uniform(-4, 4, 50),),
        (fused(lambda x: x.sinc(), sinc_backward, torch.float64), "The slope is a series near zero."),
        (
            fused(lambda x: x.sinc(), sinc_backward_short_series, torch.float64),
            "The series for the slope near zero is half of what it should be.",
        ),
    ),
    *pair(
        "softplus",
        softplus,
        lambda r: (r.normal(5, 20),),
        (fused(softplus_forward, softplus_backward), "Softplus is a ReLU plus a bounded correction."),
        (fused(softplus_forward_threshold, softplus_backward), "The linear cutoff ignores a small beta."),
        beta=1.0,
    ),
    *pair(
        "normal_cdf",
        normal_cdf,
        lambda r: (r.normal(64, dtype=torch.float64),),
        (fused(cdf_forward, cdf_backward, torch.float64), "The normal CDF reflects its lower tail."),
        (fused(cdf_forward, cdf_backward_single_constant), "A float32 constant limits float64 gradients."),
    ),
]
