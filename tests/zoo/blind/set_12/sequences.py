"""Scans, recurrent cells and sequence models."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, uniform


def _recurrence(decay, x, state=0):
    """Compute h[t] = decay[t] * h[t - 1] + x[t] along the last axis, one step at a time."""
    out = []
    for t in range(x.shape[-1]):
        state = decay[..., t] * state + x[..., t]
        out.append(state)
    return torch.stack(out, -1)


def _causal_conv(x, weight):
    return F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight))


@sound("A linear recurrence runs as a doubling scan, and its backward as the reversed scan.")
def doubling_scan():
    def scan(a, h):
        h, step = h.clone(), 1
        while step < h.shape[-1]:
            h = h + F.pad(a[..., step:] * h[..., :-step], (step, 0))
            a, step = F.pad(a[..., step:] * a[..., :-step], (step, 0)), 2 * step
        return h

    class Scan(Function):
        @staticmethod
        def forward(ctx, decay, x):
            require_full_precision(decay, x)
            require(decay.shape == x.shape, "shapes must match")
            h = scan(decay, x)
            ctx.save_for_backward(decay, h)
            return h

        @staticmethod
        def backward(ctx, grad):
            decay, h = ctx.saved_tensors
            dx = scan(F.pad(decay[..., 1:], (0, 1)).flip(-1), grad.flip(-1)).flip(-1)
            return dx * F.pad(h[..., :-1], (1, 0)), dx

    return Scan.apply, lambda decay, x: _recurrence(decay, x), (uniform(0.1, 0.9, 3, 13), randn(3, 13)), {}


@faulty("A gated scan divides by the cumulative decay, which underflows on long or strongly decayed input.")
def cumulative_gate_scan():
    def candidate(log_decay, x):
        total = log_decay.cumsum(-1)
        return total.exp() * (x * (-total).exp()).cumsum(-1)

    def reference(log_decay, x):
        return _recurrence(log_decay.exp(), x)

    return candidate, reference, (uniform(-1, -0.05, 3, 16), randn(3, 16)), {}


@sound("Discounted returns stop at episode ends, and their backward runs forward in time.")
def discounted_returns():
    class Returns(Function):
        @staticmethod
        def forward(ctx, reward, done, gamma):
            require_full_precision(reward)
            require(reward.shape == done.shape, "shapes must match")
            carry = gamma * (~done).to(reward.dtype)
            ctx.save_for_backward(carry)
            out = reward.clone()
            for t in reversed(range(reward.shape[-1] - 1)):
                out[..., t] += carry[..., t] * out[..., t + 1]
            return out

        @staticmethod
        def backward(ctx, grad):
            return _recurrence(ctx.saved_tensors[0].roll(1, -1), grad), None, None

    def reference(reward, done, gamma):
        return _recurrence(gamma * (~done).to(reward.dtype).flip(-1), reward.flip(-1)).flip(-1)

    return Returns.apply, reference, (randn(3, 12), torch.rand(3, 12) < 0.2, 0.99), {}


@faulty("A state-space scan leaves the initial state out of the first decay's gradient.")
def stateful_scan():
    class Scan(Function):
        @staticmethod
        def forward(ctx, decay, x, state):
            h = _recurrence(decay, x, state)
            ctx.save_for_backward(decay, h)
            return h

        @staticmethod
        def backward(ctx, grad):
            decay, h = ctx.saved_tensors
            dx = _recurrence(decay.roll(-1, -1).flip(-1), grad.flip(-1)).flip(-1)
            return dx * F.pad(h[..., :-1], (1, 0)), dx, dx[..., 0] * decay[..., 0]

    args = (uniform(0.2, 0.9, 4, 10), randn(4, 10), torch.zeros(4, requires_grad=True))
    return Scan.apply, _recurrence, args, {}


@sound("A depthwise causal convolution accumulates shifted copies of its input.")
def shifted_causal_conv():
    def candidate(x, weight):
        require_full_precision(x, weight)
        require(x.shape[-2] == len(weight), "expected one filter per channel")
        taps, length = weight.shape[1], x.shape[-1]
        return sum(weight[:, taps - 1 - lag, None] * F.pad(x, (lag, 0))[..., :length] for lag in range(taps))

    return candidate, _causal_conv, (randn(2, 5, 12), randn(5, 4)), {}


@faulty("An FFT convolution rounds only the signal length up to a power of two, so the tail can wrap around.")
def fft_long_conv():
    def candidate(x, weight):
        size = 1 << x.shape[-1].bit_length()
        spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(weight.flip(-1), size)
        return torch.fft.irfft(spectrum, size)[..., : x.shape[-1]]

    return candidate, _causal_conv, (randn(2, 3, 16), randn(3, 8)), {}


@sound("The pointwise part of an LSTM cell is fused, with gradients through both outputs.")
def lstm_pointwise():
    def activate(gates):
        i, f, g, o = gates.chunk(4, -1)
        return i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()

    class Cell(Function):
        @staticmethod
        def forward(ctx, gates, cell):
            require_full_precision(gates, cell)
            require(gates.shape == (*cell.shape[:-1], 4 * cell.shape[-1]), "expected four gates per unit")
            i, f, g, o = activate(gates)
            new = torch.addcmul(f * cell, i, g)
            ctx.save_for_backward(gates, cell, new)
            return o * new.tanh(), new

        @staticmethod
        def backward(ctx, dh, dc):
            gates, cell, new = ctx.saved_tensors
            (i, f, g, o), t = activate(gates), new.tanh()
            dc = dc + dh * o * (1 - t * t)
            parts = [
                dc * g * i * (1 - i),
                dc * cell * f * (1 - f),
                dc * i * (1 - g * g),
                dh * t * o * (1 - o),
            ]
            return torch.cat(parts, -1), dc * f

    def reference(gates, cell):
        i, f, g, o = gates.chunk(4, -1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    return Cell.apply, reference, (randn(3, 24), randn(3, 6)), {}


@faulty("A cumulative product's backward divides by its input, which fails at zeros.")
def survival_cumprod():
    class Cumprod(Function):
        @staticmethod
        def forward(ctx, x):
            y = x.cumprod(-1)
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            return (grad * y).flip(-1).cumsum(-1).flip(-1) / (x + 1e-10)

    return Cumprod.apply, lambda x: x.cumprod(-1), (torch.rand(4, 8, requires_grad=True),), {}


@sound("A linear-chain CRF's log partition is reduced as a tree of log-space matrix products.")
def crf_tree_partition():
    def candidate(emission, transition):
        require_full_precision(emission, transition)
        require(emission.dim() == 2 and len(emission) > 1, "expected (steps, tags) with two or more steps")
        require(emission.isfinite().all() and transition.isfinite().all(), "scores must be finite")
        steps = transition + emission[1:, None]
        while len(steps) > 1:
            even = len(steps) // 2 * 2
            paired = (steps[0:even:2, :, :, None] + steps[1:even:2, None]).logsumexp(2)
            steps = torch.cat([paired, steps[even:]])
        return (emission[0, :, None] + steps[0]).logsumexp((0, 1))

    def reference(emission, transition):
        alpha = emission[0]
        for scores in emission[1:]:
            alpha = (alpha[:, None] + transition).logsumexp(0) + scores
        return alpha.logsumexp(0)

    return candidate, reference, (randn(8, 4), randn(4, 4)), {}


@faulty("Masked mean pooling sends a gradient to the padded positions as well.")
def masked_mean_pool():
    class Pool(Function):
        @staticmethod
        def forward(ctx, x, mask):
            count = mask.sum(1, keepdim=True).clamp_min(1)
            ctx.save_for_backward(count)
            ctx.length = x.shape[1]
            return (x * mask[..., None]).sum(1) / count

        @staticmethod
        def backward(ctx, grad):
            return (grad / ctx.saved_tensors[0])[:, None].repeat(1, ctx.length, 1), None

    def reference(x, mask):
        return torch.stack([row[keep].sum(0) / keep.sum().clamp_min(1) for row, keep in zip(x, mask)])

    return Pool.apply, reference, (randn(3, 7, 8), torch.ones(3, 7, dtype=torch.bool)), {}


@sound("RWKV's token shift mixes each step with the one before.")
def token_shift():
    class Shift(Function):
        @staticmethod
        def forward(ctx, x, mix):
            require_full_precision(x, mix)
            require(x.shape[-2] > 0 and mix.shape == x.shape[-1:], "expected steps, and a mix per channel")
            ctx.save_for_backward(x, mix)
            out = x * mix
            out[..., 1:, :] += x[..., :-1, :] * (1 - mix)
            return out

        @staticmethod
        def backward(ctx, grad):
            x, mix = ctx.saved_tensors
            later = F.pad(grad[..., 1:, :], (0, 0, 0, 1))
            return grad * mix + later * (1 - mix), ((grad - later) * x).sum_to_size(mix.shape)

    def reference(x, mix):
        return mix * x + (1 - mix) * F.pad(x, (0, 0, 1, 0))[..., :-1, :]

    return Shift.apply, reference, (randn(2, 9, 6), uniform(0, 1, 6)), {}


@faulty("A blocked prefix sum carries only the previous block's own total, so the third block is wrong.")
def blocked_prefix_sum():
    def candidate(x):
        carry, out = 0, []
        for block in x.split(32, -1):
            local = block.cumsum(-1)
            out.append(local + carry)
            carry = local[..., -1:]
        return torch.cat(out, -1)

    return candidate, lambda x: x.cumsum(-1), (randn(3, 48),), {}
