"""Optimizer steps for mixed precision, uneven step counts and matrices.

Each plain reference comes before its sound and its faulty rewrite.
"""

import torch

from .classic_steps import direction, foreach_moments, moments, transpose


def master_sgd(params, grads, masters, velocities, lr=1e-2):
    velocities = [0.9 * v + g.to(v.dtype) for v, g in zip(velocities, grads)]
    masters = [w - lr * v for w, v in zip(masters, velocities)]
    return [w.to(p.dtype) for w, p in zip(masters, params)], masters, velocities


def fused_master_sgd(params, grads, masters, velocities, lr=1e-2):
    def update(p, g, w, v):
        v = g.to(v.dtype).add(v, alpha=0.9)
        w = w.add(v, alpha=-lr)
        return w.to(p.dtype), w, v

    return transpose(map(update, params, grads, masters, velocities))


def upcast_master_sgd(params, grads, masters, velocities, lr=1e-2):
    return fused_master_sgd(params, grads, [p.to(w.dtype) for p, w in zip(params, masters)], velocities, lr)


def scaled_rmsprop(params, grads, squares, loss_scale, lr=1e-2):
    """Unscale the gradients, and skip the step if any of them overflowed."""
    if not all(g.isfinite().all() for g in grads):
        return [p.clone() for p in params], [v.clone() for v in squares]
    grads = [g / loss_scale for g in grads]
    squares = [0.99 * v + 0.01 * g * g for v, g in zip(squares, grads)]
    return [p - lr * g / (v.sqrt() + 1e-8) for p, g, v in zip(params, grads, squares)], squares


def masked_rmsprop(p, g, v, finite, loss_scale, lr):
    g = g * (1 / loss_scale)
    new = torch.lerp(v, g * g, 0.01)
    return torch.where(finite, p.addcdiv(g, new.sqrt() + 1e-8, value=-lr), p), torch.where(finite, new, v)


def sync_free_rmsprop(params, grads, squares, loss_scale, lr=1e-2):
    finite = torch.stack([g.isfinite().all() for g in grads]).all()
    return transpose(masked_rmsprop(*group, finite, loss_scale, lr) for group in zip(params, grads, squares))


def per_tensor_rmsprop(params, grads, squares, loss_scale, lr=1e-2):
    return transpose(
        masked_rmsprop(p, g, v, g.isfinite().all(), loss_scale, lr) for p, g, v in zip(params, grads, squares)
    )


def counted_adam(params, grads, means, squares, counts, lr=1e-2):
    """Take an Adam step, where `counts` holds the number of steps that each parameter has taken."""
    means, squares = moments(grads, means, squares)
    counts = [n + 1 for n in counts]
    new = [p - lr * direction(m, v, n.item()) for p, m, v, n in zip(params, means, squares, counts)]
    return new, means, squares, counts


def capturable_adam(params, grads, means, squares, counts, lr=1e-2):
    means, squares = foreach_moments(grads, means, squares)
    counts = list(torch._foreach_add(counts, 1))
    new = [
        p - lr * direction(m, v, n.double()).to(p.dtype) for p, m, v, n in zip(params, means, squares, counts)
    ]
    return new, means, squares, counts


def grouped_adam(params, grads, means, squares, counts, lr=1e-2):
    means, squares = foreach_moments(grads, means, squares)
    counts = list(torch._foreach_add(counts, 1))
    step = counts[0].item()
    return [p - lr * direction(m, v, step) for p, m, v in zip(params, means, squares)], means, squares, counts


def orthogonalise(x):
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x


def orthogonalise_wide(x):
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        x = torch.addmm(x, x @ x.T, x, beta=1.5, alpha=-0.5)
    return x


def muon(params, grads, velocities, lr=0.02):
    velocities = [0.95 * v + g for v, g in zip(velocities, grads)]
    gains = [max(1, p.shape[0] / p.shape[1]) ** 0.5 for p in params]
    return [p - lr * gain * orthogonalise(v) for p, v, gain in zip(params, velocities, gains)], velocities


def small_gram_muon(params, grads, velocities, lr=0.02):
    def update(p, g, v):
        v = g.add(v, alpha=0.95)
        height, width = p.shape
        if height > width:
            return p.add(orthogonalise_wide(v.T).T, alpha=-lr * (height / width) ** 0.5), v
        return p.add(orthogonalise_wide(v), alpha=-lr), v

    return transpose(map(update, params, grads, velocities))


def transposing_muon(params, grads, velocities, lr=0.02):
    def update(p, g, v):
        v = g.add(v, alpha=0.95)
        tall = p.shape[0] > p.shape[1]
        x = orthogonalise_wide(v.T if tall else v)
        gain = max(1, x.shape[0] / x.shape[1]) ** 0.5
        return p.add(x.T if tall else x, alpha=-lr * gain), v

    return transpose(map(update, params, grads, velocities))
