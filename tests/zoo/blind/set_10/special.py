"""Special functions and probability densities."""

import math

import torch
import torch.nn.functional as F

from .core import custom, leaf, pair, require, wide


@pair(
    lambda x: torch.special.log_ndtr(x),
    lambda r, n: (r.uniform(-2, 2, 4 * n),),
    "The log of the normal CDF through erfcx on the left and erfc on the right.",
    "The backward divides the density by 1 + erf, which cancels in the left tail.",
)
def log_ndtr(faulty):
    def forward(x):
        t = x.double() / math.sqrt(2)
        left = (torch.special.erfcx(-t) / 2).log() - t * t
        return torch.where(x < 0, left, torch.log1p(-t.erfc() / 2)).to(x.dtype), x

    def backward(g, x):
        if faulty:
            return g * math.sqrt(2 / math.pi) * (-x * x / 2).exp() / (1 + (x / math.sqrt(2)).erf() + 1e-12)
        return g * math.sqrt(2 / math.pi) / torch.special.erfcx(-x.double() / math.sqrt(2))

    return custom(forward, backward)


def softplus_ref(x, beta=1.0):
    return -F.logsigmoid(-beta * x) / beta


@pair(
    softplus_ref,
    lambda r, n: (r.normal(4 * n), 1.0),
    "Softplus with a linear branch beyond float64's precision.",
    "The linear branch tests x and not beta * x, so it starts too early for a small beta.",
)
def softplus(faulty):
    def forward(x, beta=1.0):
        z = beta * wide(x)
        curve = (z.relu() + torch.log1p((-z.abs()).exp())) / beta
        return torch.where(x > 20 if faulty else z > 40, x, curve.to(x.dtype)), z

    return custom(forward, lambda g, z: g * z.sigmoid())


def poisson_ref(rate, count):
    return count * rate.log() - rate - torch.lgamma(count.to(rate.dtype) + 1)


@pair(
    poisson_ref,
    lambda r, n: (leaf(r.uniform(0.5, 4, 3 * n).double()), r.index(2, 3 * n)),
    "The Poisson log-probability in float64.",
    "The integer counts' log-factorial is taken in float32, which spoils a float64 result.",
)
def poisson_log_prob(faulty):
    def forward(rate, count):
        require((rate > 0).all() and not count.is_floating_point(), "expected positive rates, whole counts")
        factorial = torch.lgamma(count + 1 if faulty else count.double() + 1)
        return (torch.xlogy(count, rate.double()) - factorial - rate).to(rate.dtype), rate, count

    return custom(forward, lambda g, rate, count: g * ((count - rate.double()) / rate))


def chebyshev_ref(x, degree):
    previous, current = x, x * 0 + 1
    for _ in range(degree):
        previous, current = current, 2 * x * current - previous
    return current


@pair(
    chebyshev_ref,
    lambda r, n: (r.uniform(-0.9, 0.9, 3 * n), 4),
    "Chebyshev polynomials and slopes from the recurrence of the second kind.",
    "The trigonometric slope is guarded to zero at the end points, where it is the degree squared.",
)
def chebyshev(faulty):
    def forward(x, degree):
        require(degree >= 0, "degree must not be negative")
        z = x.double()
        previous, current = torch.zeros_like(z), torch.ones_like(z)
        for _ in range(degree):
            previous, current = current, 2 * z * current - previous
        return (current - z * previous).to(x.dtype), z, previous, degree

    def backward(g, z, second_kind, degree):
        if faulty:
            inside = (degree * z.acos()).sin() / (1 - z * z).sqrt().clamp_min(1e-6)
            second_kind = torch.where(z.abs() <= 1, inside, second_kind)
        return g * degree * second_kind

    return custom(forward, backward)


@pair(
    lambda x: torch.logsumexp(x, -1),
    lambda r, n: (r.normal(3, 3 * n),),
    "Log-sum-exp that merges the results of its tiles.",
    "A tile that is wholly masked with -inf turns its row into NaN.",
)
def logsumexp(faulty):
    def reduce(x):
        peak = x.amax(-1, keepdim=True)
        peak = peak if faulty else peak.nan_to_num(0, 0, 0)
        return peak + (x - peak).exp().sum(-1, keepdim=True).log()

    def forward(x):
        out = reduce(torch.cat([reduce(tile) for tile in wide(x).split(8, -1)], -1))
        return out[..., 0].to(x.dtype, copy=True), x

    return custom(forward, lambda g, x: g[..., None] * wide(x).softmax(-1))
