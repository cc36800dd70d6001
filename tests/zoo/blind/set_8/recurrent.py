"""Recurrences from reinforcement learning and state-space models."""

import torch
import torch.nn.functional as F

from .common import fused, pair, require, reverse_scan, scan, widen


def advantages(rewards, values, done, gamma=0.99, trace=0.95):
    """Generalised advantage estimates; values has one more step than rewards."""
    running, out = 0, []
    for t in reversed(range(rewards.shape[-1])):
        future = gamma * (values[..., t + 1] + trace * running)
        running = rewards[..., t] - values[..., t] + torch.where(done[..., t], 0, future)
        out.append(running)
    return torch.stack(out[::-1], -1)


def advantages_kernel(trace_mask):
    def forward(rewards, values, done, gamma=0.99, trace=0.95):
        require(done.dtype == torch.bool and done.shape == rewards.shape, "expected one flag per reward")
        require(values.shape == (*rewards.shape[:-1], rewards.shape[-1] + 1), "expected a bootstrap value")
        require(values.isfinite().all() and rewards.isfinite().all(), "expected finite inputs")
        alive = (~done).to(rewards.dtype)
        decay = gamma * trace * trace_mask(alive)
        return reverse_scan(decay, rewards + gamma * alive * values[..., 1:] - values[..., :-1]), alive, decay

    def backward(g, saved, rewards, values, done, gamma, trace):
        _, alive, decay = saved
        d = scan(decay.roll(1, -1), g)
        return d, F.pad(gamma * alive * d, (1, 0)) - F.pad(d, (0, 1))

    return fused(forward, backward)


def gated_recurrence(gate, x):
    """All states of h = gate * h + x, and the last state."""
    state, states = 0, []
    for a, b in zip(gate.unbind(-1), x.unbind(-1)):
        state = a * state + b
        states.append(state)
    return torch.stack(states, -1), state


class GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, x):
        require(gate.shape == x.shape and gate.dtype == x.dtype, "gate and x must match")
        require((gate.abs() <= 1).all(), "gates must be in [-1, 1]")
        ctx.save_for_backward(gate, x)
        states = scan(widen(gate), widen(x)).to(x.dtype, copy=True)
        return states, states[..., -1].clone()

    @staticmethod
    def backward(ctx, g, g_last):
        gate, x = map(widen, ctx.saved_tensors)
        g = widen(g) + F.pad(g_last[..., None], (x.shape[-1] - 1, 0))
        dx = reverse_scan(gate.roll(-1, -1), g)
        return dx * F.pad(scan(gate, x)[..., :-1], (1, 0)), dx


class GatedScanDetachedState(GatedScan):
    @staticmethod
    def backward(ctx, g, g_last):
        return GatedScan.backward(ctx, g, torch.zeros_like(g_last))


ENTRIES = [
    *pair(
        "advantages",
        advantages,
        lambda r: (r.normal(3, 12), r.normal(3, 13), (torch.arange(12) == 11).repeat(3, 1)),
        (advantages_kernel(lambda alive: alive), "Advantages come from a parallel scan of TD errors."),
        (advantages_kernel(torch.ones_like), "The trace runs on across the end of an episode."),
    ),
    *pair(
        "gated_recurrence",
        gated_recurrence,
        lambda r: (r.uniform(0.2, 0.95, 4, 12), r.normal(4, 12)),
        (lambda gate, x: GatedScan.apply(gate, x), "The parallel scan recomputes states in its backward."),
        (lambda gate, x: GatedScanDetachedState.apply(gate, x), "The last state's gradient is dropped."),
    ),
]
