"""Reinforcement learning, quantisation, rendering and losses."""

import torch
import torch.nn.functional as F

from .core import custom, pair, require, wide


def returns_ref(reward, done, gamma=0.9):
    outputs, future = [], 0
    for t in reversed(range(len(reward))):
        future = reward[t] + gamma * (future * ~done[t])
        outputs.append(future)
    return torch.stack(outputs[::-1])


def rollout(r, n):
    return r.normal(n, 3), (torch.arange(n) == n - 1)[:, None].repeat(1, 3)


@pair(
    returns_ref,
    rollout,
    "Discounted returns by a doubling scan.",
    "The backward ignores episode ends, so gradients leak across them.",
)
def discounted_returns(faulty):
    def forward(reward, done, gamma=0.9):
        require(done.dtype == torch.bool and done.shape == reward.shape, "expected one flag per reward")
        out = wide(reward).clone()
        discount = gamma * (~done).to(out.dtype)
        decay = discount.clone()
        for level in range((len(out) - 1).bit_length()):
            k = 1 << level
            out[:-k] = out[:-k] + decay[:-k] * out[k:]
            decay[:-k] = decay[:-k] * decay[k:]
        return out.to(reward.dtype), discount, gamma

    def backward(g, discount, gamma):
        grad = wide(g).clone()
        for t in range(1, len(grad)):
            grad[t] += (gamma if faulty else discount[t - 1]) * grad[t - 1]
        return grad

    return custom(forward, backward)


def dequantise_ref(codes, scale, zero_point=0):
    return (codes.to(scale.dtype) - zero_point) * scale[:, None]


@pair(
    dequantise_ref,
    lambda r, n: ((r.index(256, 4, 2 * n) - 128).to(torch.int8), r.uniform(0.01, 0.1, 4), 0),
    "Per-row int8 dequantisation with the zero point removed in int32.",
    "Subtracts the zero point in int8, which wraps around.",
)
def dequantise(faulty):
    def forward(codes, scale, zero_point=0):
        require(codes.dtype == torch.int8 and codes.ndim == 2, "codes must be an int8 matrix")
        centred = (codes if faulty else codes.int()) - zero_point
        return centred.to(scale.dtype) * scale[:, None], centred

    return custom(forward, lambda g, centred: (None, (wide(g) * centred).sum(1)))


@pair(
    lambda alpha: (1 - alpha).cumprod(-1),
    lambda r, n: (r.uniform(0.05, 0.6, 3, n),),
    "Ray transmittance with a division-free backward.",
    "The backward divides by a guarded 1 - alpha, so opaque samples get no gradient.",
)
def transmittance(faulty):
    def forward(alpha):
        clear = 1 - wide(alpha)
        return clear.cumprod(-1).to(alpha.dtype), clear

    def backward(g, clear):
        out = clear.cumprod(-1)
        if faulty:
            return -(g * out).flip(-1).cumsum(-1).flip(-1) / (clear + 1e-10)
        tail = wide(g).clone()
        for i in reversed(range(g.shape[-1] - 1)):
            tail[..., i] += clear[..., i + 1] * tail[..., i + 1]
        return -tail * F.pad(out[..., :-1], (1, 0), value=1)

    return custom(forward, backward)


def bce_ref(logit, target):
    return -target * F.logsigmoid(logit) - (1 - target) * F.logsigmoid(-logit)


@pair(
    bce_ref,
    lambda r, n: (r.normal(n, 4), r.index(2, n, 4).float()),
    "Binary cross-entropy on logits, with gradients for both arguments.",
    "The logits' gradient selects on the label, which is wrong for smoothed labels.",
)
def binary_cross_entropy(faulty):
    def forward(logit, target):
        z, t = wide(logit), wide(target)
        out = torch.where(z > 0, z * (1 - t), -z * t) + torch.log1p((-z.abs()).exp())
        return out.to(logit.dtype), z, t

    def backward(g, z, t):
        t = (t > 0.5).to(z.dtype) if faulty else t
        return g * ((1 - t) * z.sigmoid() - t * (-z).sigmoid()), -wide(g) * z

    return custom(forward, backward)
