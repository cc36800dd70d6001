"""Chunked scans along dimension 1 of (batch, length, dim)."""

import torch

from .common import BF16, F16, F32, kernel, leaf, randn, require, tiles, wide, widen
from .entry import faulty, sound

CHUNK = 32


def _doubling(a, x):
    """Hillis-Steele scan of h[t] = a[t] h[t-1] + x[t]; also returns the running product of a."""
    step = 1
    while step < a.shape[1]:
        x = torch.cat([x[:, :step], x[:, step:] + a[:, step:] * x[:, :-step]], 1)
        a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
        step *= 2
    return a, x


def _scan(a, x, state, fault):
    parts = []
    for i in tiles(x.shape[1], CHUNK):
        if fault == "division":
            decay = a[:, i].cumprod(1)
            local = decay * (x[:, i] / decay).cumsum(1)
        else:
            decay, local = _doubling(a[:, i], x[:, i])
        parts.append(local + decay * state[:, None])
        state = (local if fault == "carry" and i.start else parts[-1])[:, -1]
    return torch.cat(parts, 1)


@kernel
class Recurrence(torch.autograd.Function):
    def forward(ctx, a, x, initial, fault):
        require(x.ndim == 3 and x.numel() and a.shape == x.shape, "expected (batch, length, dim) twice")
        require(initial.shape == x.shape[::2], "expected an initial state of (batch, dim)")
        require((a.abs() <= 1).all(), "decays must lie in [-1, 1]")
        ctx.save_for_backward(a, x, initial)
        ctx.fault = fault
        return _scan(*widen(a, x, initial), fault).to(x.dtype)

    def backward(ctx, grad):
        a, x, initial, grad = widen(*ctx.saved_tensors, grad)
        h = _scan(a, x, initial, ctx.fault)
        following = torch.cat([a[:, 1:], torch.ones_like(a[:, :1])], 1)
        dx = _scan(following.flip(1), grad.flip(1), torch.zeros_like(initial), ctx.fault).flip(1)
        previous = torch.cat([initial[:, None], h[:, :-1]], 1)
        if ctx.fault == "chunk start":
            previous[:, CHUNK::CHUNK] = 0
        return dx * previous, dx, dx[:, 0] if ctx.fault == "initial state" else dx[:, 0] * a[:, 0]


def recurrence(fault):
    return lambda a, x, initial: Recurrence.apply(a, x, initial, fault)


def recurrence_reference(a, x, initial):
    states = [initial]
    for decay, value in zip(a.unbind(1), x.unbind(1), strict=True):
        states.append(decay * states[-1] + value)
    return torch.stack(states[1:], 1)


def recurrence_example(dtype=F32, n=64, dim=8, low=0.8, high=0.99):
    a = leaf(torch.empty(2, n, dim).uniform_(low, high), dtype)
    return (a, randn(2, n, dim, dtype=dtype), randn(2, dim, dtype=dtype)), {}


def _retention(q, k, v, decay, fault=None):
    """out[t] = sum over s <= t of decay^(t-s) (q[t].k[s]) v[s], with a state between chunks."""
    state, parts = q.new_zeros(len(q), k.shape[2], v.shape[2]), []
    for i in tiles(q.shape[1], CHUNK):
        size = i.stop - i.start
        t = torch.arange(size, dtype=q.dtype, device=q.device)[:, None]
        within = (q[:, i] @ k[:, i].mT * decay ** (t - t.T).clamp(min=0)).tril() @ v[:, i]
        parts.append(within + decay ** (t if fault == "state age" else t + 1) * (q[:, i] @ state))
        state = decay**size * state + (k[:, i] * decay ** (size - 1 - t)).mT @ v[:, i]
    return torch.cat(parts, 1)


@kernel
class Retention(torch.autograd.Function):
    def forward(ctx, q, k, v, decay, fault):
        require(q.ndim == v.ndim == 3 and q.numel() and v.numel(), "expected (batch, length, dim)")
        require(q.shape == k.shape and q.shape[:2] == v.shape[:2], "shapes do not match")
        require(0 < decay <= 1, "decay must lie in (0, 1]")
        ctx.save_for_backward(q, k, v)
        ctx.decay, ctx.fault = decay, fault
        return _retention(*widen(q, k, v), decay).to(q.dtype)

    def backward(ctx, grad):
        q, k, v, grad = widen(*ctx.saved_tensors, grad)
        dq = _retention(grad, v, k, ctx.decay)
        q, k, v, grad = (t.flip(1) for t in (q, k, v, grad))
        dk, dv = _retention(v, grad, q, ctx.decay, ctx.fault), _retention(k, q, grad, ctx.decay, ctx.fault)
        return dq, dk.flip(1), dv.flip(1)


def retention(fault):
    return lambda q, k, v, decay=1.0: Retention.apply(q, k, v, decay, fault)


def retention_reference(q, k, v, decay=1.0):
    t = torch.arange(q.shape[1], dtype=torch.float64, device=q.device)
    return (q @ k.mT * (decay ** (t[:, None] - t).abs()).to(q.dtype)).tril() @ v


def retention_example(dtype=F32, n=80, dim=8, decay=0.95):
    return tuple(randn(2, n, dim, dtype=dtype, scale=0.5) for _ in "qkv"), {"decay": decay}


def _prefix_sum(x):
    carry, parts = 0, []
    for part in x.split(128, 1):
        parts.append(part.cumsum(1) + carry)
        carry = parts[-1][:, -1:]
    return torch.cat(parts, 1)


@kernel
class Cumsum(torch.autograd.Function):
    def forward(ctx, x):
        require(x.ndim >= 2, "expected (batch, length, ...)")
        return _prefix_sum(wide(x)).to(x.dtype)

    def backward(ctx, grad):
        return (_prefix_sum(wide(grad).flip(1)).flip(1),)


def cumsum(_):
    return lambda x: Cumsum.apply(x)


def cumsum_reference(x):
    return x.cumsum(1)


def cumsum_example(dtype=BF16, n=200):
    return (randn(2, n, 4, dtype=dtype),), {}


ENTRIES = [
    faulty(
        "recurrence_initial_state",
        "The initial state's gradient omits the first decay.",
        recurrence,
        "initial state",
        recurrence_reference,
        recurrence_example,
        dtype=F16,
        n=40,
    ),
    faulty(
        "recurrence_chunk_start",
        "The decay's gradient takes the state before each later chunk to be zero.",
        recurrence,
        "chunk start",
        recurrence_reference,
        recurrence_example,
        dtype=BF16,
    ),
    faulty(
        "retention_state_age",
        "In the reverse pass the carried state decays by one step too few.",
        retention,
        "state age",
        retention_reference,
        retention_example,
    ),
    faulty(
        "recurrence_carry",
        "A chunk passes on only its own sum, so older state is lost from the third chunk on.",
        recurrence,
        "carry",
        recurrence_reference,
        recurrence_example,
    ),
    faulty(
        "recurrence_division",
        "Inputs are divided by the running product of decays, which underflows for small decays.",
        recurrence,
        "division",
        recurrence_reference,
        recurrence_example,
        n=48,
    ),
    sound(
        "recurrence_doubling",
        "A division-free scan in each chunk, with the full state carried on.",
        recurrence,
        recurrence_reference,
        recurrence_example,
        n=75,
    ),
    sound(
        "recurrence_half",
        "States are carried and recomputed in float32.",
        recurrence,
        recurrence_reference,
        recurrence_example,
        dtype=BF16,
        n=40,
    ),
    sound(
        "retention_chunked",
        "The chunked form uses only non-negative powers of the decay.",
        retention,
        retention_reference,
        retention_example,
    ),
    sound(
        "linear_attention",
        "The running key-value state stays in float32.",
        retention,
        retention_reference,
        retention_example,
        dtype=F16,
        n=50,
        decay=1.0,
    ),
    sound(
        "cumsum_chunked",
        "The carry between chunks stays in float32 in both directions.",
        cumsum,
        cumsum_reference,
        cumsum_example,
    ),
]
