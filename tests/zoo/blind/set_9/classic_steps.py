"""Optimizer steps: each plain reference, then its sound and its faulty rewrite.

A step takes lists of tensors and returns new lists. `step` counts from one.
"""

import math

import torch


def transpose(rows):
    return tuple(list(column) for column in zip(*rows))


def moments(grads, means, squares, beta1=0.9, beta2=0.999):
    return (
        [beta1 * m + (1 - beta1) * g for m, g in zip(means, grads)],
        [beta2 * v + (1 - beta2) * g * g for v, g in zip(squares, grads)],
    )


def foreach_moments(grads, means, squares, beta1=0.9, beta2=0.999):
    squares = torch._foreach_addcmul(torch._foreach_mul(squares, beta2), grads, grads, 1 - beta2)
    return list(torch._foreach_lerp(means, grads, 1 - beta1)), list(squares)


def direction(m, v, step, eps=1e-8):
    return m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + eps)


def adamw(params, grads, means, squares, step, lr=1e-2, eps=1e-8, weight_decay=0.01):
    means, squares = moments(grads, means, squares)
    new = [
        p - lr * (direction(m, v, step, eps) + weight_decay * p) for p, m, v in zip(params, means, squares)
    ]
    return new, means, squares


def foreach_adamw(params, grads, means, squares, step, lr=1e-2, eps=1e-8, weight_decay=0.01):
    means, squares = foreach_moments(grads, means, squares)
    root = math.sqrt(1 - 0.999**step)
    denominators = torch._foreach_add(torch._foreach_sqrt(squares), eps * root)
    decayed = torch._foreach_mul(params, 1 - lr * weight_decay)
    new = torch._foreach_addcdiv(decayed, means, denominators, -lr * root / (1 - 0.9**step))
    return list(new), means, squares


def folded_adamw(params, grads, means, squares, step, lr=1e-2, eps=1e-8, weight_decay=0.01):
    means, squares = foreach_moments(grads, means, squares)
    size = lr * math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    new = [
        p * (1 - lr * weight_decay) - size * m / (v.sqrt() + eps) for p, m, v in zip(params, means, squares)
    ]
    return new, means, squares


def amsgrad(params, grads, means, squares, peaks, step, lr=1e-2):
    means, squares = moments(grads, means, squares)
    peaks = [torch.maximum(peak, v) for peak, v in zip(peaks, squares)]
    return [p - lr * direction(m, v, step) for p, m, v in zip(params, means, peaks)], means, squares, peaks


def foreach_amsgrad(params, grads, means, squares, peaks, step, lr=1e-2):
    means, squares = foreach_moments(grads, means, squares)
    peaks = list(torch._foreach_maximum(peaks, squares))
    denominators = torch._foreach_add(torch._foreach_sqrt(torch._foreach_div(peaks, 1 - 0.999**step)), 1e-8)
    new = torch._foreach_addcdiv(params, means, denominators, -lr / (1 - 0.9**step))
    return list(new), means, squares, peaks


def lean_amsgrad(params, grads, means, squares, peaks, step, lr=1e-2):
    return foreach_amsgrad(params, grads, means, squares, squares, step, lr)


def sgd(params, grads, velocities, lr=0.1, momentum=0.9, weight_decay=0.0, maximize=False):
    grads = [(-g if maximize else g) + weight_decay * p for p, g in zip(params, grads)]
    velocities = [momentum * v + g for v, g in zip(velocities, grads)]
    return [p - lr * (g + momentum * v) for p, g, v in zip(params, grads, velocities)], velocities


def flat_sgd(params, grads, velocities, lr=0.1, momentum=0.9, weight_decay=0.0, maximize=False):
    if len({t.dtype for t in (*params, *grads, *velocities)}) > 1:
        raise TypeError("a flat buffer holds one dtype")
    p, g, v = (torch.cat([t.flatten() for t in group]) for group in (params, grads, velocities))
    g = torch.add(p * weight_decay, g, alpha=-1 if maximize else 1)
    v = g.add(v, alpha=momentum)
    p = p.add(g.add(v, alpha=momentum), alpha=-lr)
    sizes = [t.numel() for t in params]
    return tuple([part.view(t.shape) for part, t in zip(flat.split(sizes), params)] for flat in (p, v))


def foreach_sgd(params, grads, velocities, lr=0.1, momentum=0.9, weight_decay=0.0, maximize=False):
    grads = torch._foreach_add(grads, params, alpha=weight_decay)
    if maximize:
        grads = torch._foreach_neg(grads)
    velocities = torch._foreach_add(grads, velocities, alpha=momentum)
    updates = torch._foreach_add(grads, velocities, alpha=momentum)
    return list(torch._foreach_add(params, updates, alpha=-lr)), list(velocities)


def lamb(params, grads, means, squares, step, lr=1e-2):
    means, squares = moments(grads, means, squares)
    new = []
    for p, m, v in zip(params, means, squares):
        update = direction(m, v, step, 1e-6) + 0.01 * p
        trust = p.norm() / update.norm() if p.norm() > 0 and update.norm() > 0 else 1.0
        new.append(p - lr * trust * update)
    return new, means, squares


def lamb_with(trust, params, grads, means, squares, step, lr):
    means, squares = foreach_moments(grads, means, squares)
    updates = [direction(m, v, step, 1e-6).add(p, alpha=0.01) for p, m, v in zip(params, means, squares)]
    ratios = map(trust, torch._foreach_norm(params), torch._foreach_norm(updates))
    return [torch.addcmul(p, u, r, value=-lr) for p, u, r in zip(params, updates, ratios)], means, squares


def branchless_lamb(params, grads, means, squares, step, lr=1e-2):
    def trust(weight, update):
        return torch.where((weight > 0) & (update > 0), weight / update, 1.0)

    return lamb_with(trust, params, grads, means, squares, step, lr)


def clamped_lamb(params, grads, means, squares, step, lr=1e-2):
    def trust(weight, update):
        return weight / update.clamp_min(1e-12)

    return lamb_with(trust, params, grads, means, squares, step, lr)


def adagrad(params, grads, sums, lr):
    sums = [s + g * g for s, g in zip(sums, grads)]
    return [p - lr * g / (s.sqrt() + 1e-10) for p, g, s in zip(params, grads, sums)], sums


def clipped_adagrad(params, grads, sums, lr=0.1, max_norm=1.0):
    norm = sum(g.square().sum() for g in grads).sqrt()
    return adagrad(params, [g * (max_norm / (norm + 1e-6)).clamp(max=1) for g in grads], sums, lr)


def two_level_adagrad(params, grads, sums, lr=0.1, max_norm=1.0):
    norm = torch.stack(torch._foreach_norm(grads)).norm() + 1e-6
    return adagrad(params, torch._foreach_mul(grads, (max_norm / norm).clamp(max=1)), sums, lr)


def one_pass_adagrad(params, grads, sums, lr=0.1, max_norm=1.0):
    factors = [(max_norm / (norm + 1e-6)).clamp(max=1) for norm in torch._foreach_norm(grads)]
    return adagrad(params, torch._foreach_mul(grads, factors), sums, lr)


RHO_LIMIT = 2 / (1 - 0.999) - 1


def rectifier(step):
    """Return RAdam's variance ratio, or None while the variance is intractable."""
    rho = RHO_LIMIT - 2 * step * 0.999**step / (1 - 0.999**step)
    if rho <= 5:
        return None
    return (rho - 4) * (rho - 2) * RHO_LIMIT / ((RHO_LIMIT - 4) * (RHO_LIMIT - 2) * rho)


def radam(params, grads, means, squares, step, lr=1e-2):
    means, squares = moments(grads, means, squares)
    ratio, new = rectifier(step), []
    for p, m, v in zip(params, means, squares):
        update = m / (1 - 0.9**step)
        if ratio is not None:
            update = update * math.sqrt(ratio) * math.sqrt(1 - 0.999**step) / (v.sqrt() + 1e-8)
        new.append(p - lr * update)
    return new, means, squares


def radam_with(gain, params, grads, means, squares, step, lr):
    means, squares = foreach_moments(grads, means, squares)
    ratio, size = rectifier(step), -lr / (1 - 0.9**step)
    if ratio is None:
        return list(torch._foreach_add(params, means, alpha=size)), means, squares
    denominators = torch._foreach_add(torch._foreach_sqrt(squares), 1e-8)
    return list(torch._foreach_addcdiv(params, means, denominators, size * gain(ratio))), means, squares


def foreach_radam(params, grads, means, squares, step, lr=1e-2):
    return radam_with(lambda r: math.sqrt(r * (1 - 0.999**step)), params, grads, means, squares, step, lr)


def scalar_radam(params, grads, means, squares, step, lr=1e-2):
    return radam_with(math.sqrt, params, grads, means, squares, step, lr)
