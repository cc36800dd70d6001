"""Optimizer steps: each takes parameters, gradients and state, and returns new parameters and state."""

import torch

from .entry import family, widen


def blend(averages, values, beta):
    return [beta * a + (1 - beta) * x for a, x in zip(averages, values)]


def moments(grads, m, v):
    return blend(m, grads, 0.9), blend(v, [g * g for g in grads], 0.999)


def fused_moments(grads, m, v):
    v = torch._foreach_addcmul(torch._foreach_mul(v, 0.999), grads, grads, 0.001)
    return list(torch._foreach_lerp(m, grads, 0.1)), list(v)


def direction(m, v, step):
    return m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)


def adamw(params, grads, m, v, step, lr=0.01, decay=0.01):
    m, v = moments(grads, m, v)
    return [p * (1 - lr * decay) - lr * direction(a, b, step) for p, a, b in zip(params, m, v)], m, v


def folded_adamw(params, grads, m, v, step, lr=0.01, decay=0.01):
    """Folds the bias corrections into the step size and epsilon."""
    m, v = fused_moments(grads, m, v)
    root = (1 - 0.999**step) ** 0.5
    size = lr * root / (1 - 0.9**step)
    return [p * (1 - lr * decay) - size * a / (b.sqrt() + 1e-8 * root) for p, a, b in zip(params, m, v)], m, v


def scalar_adamw(params, grads, m, v, step, lr=0.01, decay=0.01):
    """Folds the bias corrections into the step size but not epsilon, which damps tiny gradients."""
    m, v = fused_moments(grads, m, v)
    size = lr * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
    return [p * (1 - lr * decay) - size * a / (b.sqrt() + 1e-8) for p, a, b in zip(params, m, v)], m, v


def sgd(params, grads, velocity, lr=0.1, momentum=0.9, decay=0.0, maximize=False):
    grads = [(-g if maximize else g) + decay * p for p, g in zip(params, grads)]
    velocity = [momentum * b + g for b, g in zip(velocity, grads)]
    return [p - lr * b for p, b in zip(params, velocity)], velocity


def foreach_sgd(params, grads, velocity, lr=0.1, momentum=0.9, decay=0.0, maximize=False):
    """Runs momentum SGD with multi-tensor ops."""
    grads = torch._foreach_add(torch._foreach_neg(grads) if maximize else grads, params, alpha=decay)
    velocity = list(torch._foreach_add(grads, velocity, alpha=momentum))
    return list(torch._foreach_add(params, velocity, alpha=-lr)), velocity


def signed_sgd(params, grads, velocity, lr=0.1, momentum=0.9, decay=0.0, maximize=False):
    """Negates the weight decay along with the gradient when maximising."""
    grads = torch._foreach_mul(torch._foreach_add(grads, params, alpha=decay), -1 if maximize else 1)
    velocity = list(torch._foreach_add(grads, velocity, alpha=momentum))
    return list(torch._foreach_add(params, velocity, alpha=-lr)), velocity


def amsgrad(params, grads, m, v, peak, step, lr=0.01):
    m, v = moments(grads, m, v)
    peak = [torch.maximum(a, b) for a, b in zip(peak, v)]
    return [p - lr * direction(a, b, step) for p, a, b in zip(params, m, peak)], m, v, peak


def foreach_amsgrad(params, grads, m, v, peak, step, lr=0.01):
    """Updates the moments and their running maximum with multi-tensor ops."""
    m, v = fused_moments(grads, m, v)
    peak = list(torch._foreach_maximum(peak, v))
    return [p.add(direction(a, b, step), alpha=-lr) for p, a, b in zip(params, m, peak)], m, v, peak


def lean_amsgrad(params, grads, m, v, peak, step, lr=0.01):
    """Takes the maximum of the last two second moments instead of all of them."""
    m, new_v = fused_moments(grads, m, v)
    peak = list(torch._foreach_maximum(v, new_v))
    return [p.add(direction(a, b, step), alpha=-lr) for p, a, b in zip(params, m, peak)], m, new_v, peak


def clipped_sgd(params, grads, velocity, lr=0.1, max_norm=5.0):
    scale = (max_norm / (sum(g.square().sum() for g in grads).sqrt() + 1e-6)).clamp(max=1)
    return sgd(params, [g * scale for g in grads], velocity, lr)


def foreach_clipped_sgd(params, grads, velocity, lr=0.1, max_norm=5.0):
    """Finds the global gradient norm from the tensors' norms."""
    scale = (max_norm / (torch.stack(torch._foreach_norm(grads)).norm() + 1e-6)).clamp(max=1)
    return foreach_sgd(params, torch._foreach_mul(grads, scale), velocity, lr)


def streamed_clipped_sgd(params, grads, velocity, lr=0.1, max_norm=5.0):
    """Clips each gradient by its own norm instead of the global one."""
    return foreach_sgd(params, [g * (max_norm / (g.norm() + 1e-6)).clamp(max=1) for g in grads], velocity, lr)


def lars(params, grads, velocity, lr=1.0, trust=0.02):
    scaled = [
        g * trust * p.norm() / g.norm() if p.norm() > 0 and g.norm() > 0 else g for p, g in zip(params, grads)
    ]
    return sgd(params, scaled, velocity, lr)


def branchless_lars(params, grads, velocity, lr=1.0, trust=0.02):
    """Selects the trust ratios of all the tensors without branching."""
    p, g = torch.stack(torch._foreach_norm(params)), torch.stack(torch._foreach_norm(grads))
    ratios = torch.where((p > 0) & (g > 0), trust * p / g.masked_fill(g == 0, 1), 1)
    return foreach_sgd(params, [grad * ratio for grad, ratio in zip(grads, ratios)], velocity, lr)


def batched_lars(params, grads, velocity, lr=1.0, trust=0.02):
    """Gives a zero trust ratio to zero-initialised parameters, so they never move."""
    p, g = torch.stack(torch._foreach_norm(params)), torch.stack(torch._foreach_norm(grads))
    ratios = torch.where(g > 0, trust * p / g.masked_fill(g == 0, 1), 1)
    return foreach_sgd(params, [grad * ratio for grad, ratio in zip(grads, ratios)], velocity, lr)


def sparse_adagrad(table, grad, squares, indices, lr=0.1):
    """Update an embedding table from one gradient row for each looked-up index."""
    dense = torch.zeros_like(table).index_add(0, indices, grad)
    squares = squares + dense * dense
    return table - lr * dense / (squares.sqrt() + 1e-10), squares


def coalesced_adagrad(table, grad, squares, indices, lr=0.1):
    """Sums repeated indices and touches only their rows."""
    indices, inverse = indices.unique(return_inverse=True)
    grad = grad.new_zeros(len(indices), grad.shape[1]).index_add(0, inverse, grad)
    squares = squares.index_add(0, indices, grad * grad)
    return table.index_add(0, indices, grad / (squares[indices].sqrt() + 1e-10), alpha=-lr), squares


def scattered_adagrad(table, grad, squares, indices, lr=0.1):
    """Squares the gradient rows of a repeated index before summing them."""
    squares = squares.index_add(0, indices, grad * grad)
    return table.index_add(0, indices, grad / (squares[indices].sqrt() + 1e-10), alpha=-lr), squares


def mixed_sgd(params, grads, masters, lr=0.01):
    masters = [w - lr * g.to(w.dtype) for w, g in zip(masters, grads)]
    return [w.to(p.dtype) for w, p in zip(masters, params)], masters


def foreach_mixed_sgd(params, grads, masters, lr=0.01):
    """Updates the float32 masters of bfloat16 parameters with one multi-tensor op."""
    masters = list(torch._foreach_add(masters, [widen(g) for g in grads], alpha=-lr))
    return [torch.empty_like(p).copy_(w) for w, p in zip(masters, params)], masters


def upcast_mixed_sgd(params, grads, masters, lr=0.01):
    """Rebuilds the masters from the bfloat16 parameters, so small updates never accumulate."""
    masters = [p.to(w.dtype).add(widen(g), alpha=-lr) for p, g, w in zip(params, grads, masters)]
    return [w.to(p.dtype) for w, p in zip(masters, params)], masters


def scaled_sgd(params, grads, velocity, loss_scale, lr=0.1):
    """Unscale and step, or skip the step and halve the loss scale on overflow."""
    if not all(g.isfinite().all() for g in grads):
        return [p.clone() for p in params], [b.clone() for b in velocity], loss_scale / 2
    return *sgd(params, [g / loss_scale for g in grads], velocity, lr), loss_scale.clone()


def branchless_scaled_sgd(params, grads, velocity, loss_scale, lr=0.1):
    """Selects the old or new state by an overflow flag, without branching."""
    finite = torch.stack([g.isfinite().all() for g in grads]).all()
    stepped = foreach_sgd(params, [g / loss_scale for g in grads], velocity, lr)
    kept = [[a.where(finite, b) for a, b in zip(new, old)] for new, old in zip(stepped, (params, velocity))]
    return *kept, loss_scale.where(finite, loss_scale / 2)


def masked_scaled_sgd(params, grads, velocity, loss_scale, lr=0.1):
    """Zeroes the gradients on overflow but still applies and decays the momentum."""
    finite = torch.stack([g.isfinite().all() for g in grads]).all()
    grads = [(g / loss_scale).where(finite, 0) for g in grads]
    return *foreach_sgd(params, grads, velocity, lr), loss_scale.where(finite, loss_scale / 2)


def counted_adam(params, grads, m, v, steps, lr=0.01):
    m, v = moments(grads, m, v)
    steps = [t + 1 for t in steps]
    return [p - lr * direction(a, b, int(t)) for p, a, b, t in zip(params, m, v, steps)], m, v, steps


def foreach_counted_adam(params, grads, m, v, steps, lr=0.01):
    """Applies each tensor's own bias corrections through lists of scalars."""
    m, v = fused_moments(grads, m, v)
    steps = [t + 1 for t in steps]
    roots = torch._foreach_sqrt(torch._foreach_div(v, [1 - 0.999 ** int(t) for t in steps]))
    sizes = [-lr / (1 - 0.9 ** int(t)) for t in steps]
    return list(torch._foreach_addcdiv(params, m, torch._foreach_add(roots, 1e-8), sizes)), m, v, steps


def grouped_counted_adam(params, grads, m, v, steps, lr=0.01):
    """Uses the first tensor's step count for all, which is wrong for layers unfrozen later."""
    m, v = fused_moments(grads, m, v)
    steps = [t + 1 for t in steps]
    return [p - lr * direction(a, b, int(steps[0])) for p, a, b in zip(params, m, v)], m, v, steps


def newton_schulz(x):
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x


def muon(param, grad, velocity, lr=0.02):
    velocity = 0.95 * velocity + grad
    return param - lr * max(1, param.shape[0] / param.shape[1]) ** 0.5 * newton_schulz(velocity), velocity


def transposed_muon(param, grad, velocity, lr=0.02):
    """Orthogonalises tall matrices through their transposes."""
    velocity = grad.add(velocity, alpha=0.95)
    height, width = param.shape
    update = newton_schulz(velocity.T).T if height > width else newton_schulz(velocity)
    return param.add(update, alpha=-lr * max(1, height / width) ** 0.5), velocity


def wide_muon(param, grad, velocity, lr=0.02):
    """Takes the aspect-ratio scale after transposing, so tall matrices step too little."""
    velocity = grad.add(velocity, alpha=0.95)
    tall = param.shape[0] > param.shape[1]
    update = newton_schulz(velocity.T if tall else velocity)
    update = update * max(1, update.shape[0] / update.shape[1]) ** 0.5
    return param.add(update.T if tall else update, alpha=-lr), velocity


def tensors(scale=1.0, dtype=torch.float32):
    return [scale * torch.randn(shape, dtype=dtype) for shape in ((8, 16), (8,))]


def fresh(states):
    """Parameters, gradients, and the given number of zeroed state lists."""
    params = tensors()
    return params, tensors(0.2), *([torch.zeros_like(p) for p in params] for _ in range(states))


def warm_adam():
    return tensors(), tensors(0.2), tensors(0.05), [t.square() + 1e-4 for t in tensors(0.02)]


def sparse_example():
    return torch.randn(16, 8), torch.randn(4, 8), torch.full((16, 8), 0.1), torch.tensor([3, 11, 0, 7])


def mixed_example():
    params = tensors(dtype=torch.bfloat16)
    return params, tensors(0.2, torch.bfloat16), [p.float() for p in params]


ENTRIES = [
    *family(adamw, lambda: (*warm_adam(), 10), sound=folded_adamw, faulty=scalar_adamw),
    *family(sgd, lambda: (*fresh(1), 0.1, 0.9, 0.01, False), sound=foreach_sgd, faulty=signed_sgd),
    *family(amsgrad, lambda: (*fresh(3), 1), sound=foreach_amsgrad, faulty=lean_amsgrad),
    *family(clipped_sgd, lambda: fresh(1), sound=foreach_clipped_sgd, faulty=streamed_clipped_sgd),
    *family(lars, lambda: fresh(1), sound=branchless_lars, faulty=batched_lars),
    *family(sparse_adagrad, sparse_example, sound=coalesced_adagrad, faulty=scattered_adagrad),
    *family(mixed_sgd, mixed_example, sound=foreach_mixed_sgd, faulty=upcast_mixed_sgd),
    *family(
        scaled_sgd,
        lambda: (tensors(), tensors(200.0), tensors(0.2), torch.tensor(1024.0)),
        sound=branchless_scaled_sgd,
        faulty=masked_scaled_sgd,
    ),
    *family(
        counted_adam,
        lambda: (*warm_adam(), [torch.tensor(9), torch.tensor(9)]),
        sound=foreach_counted_adam,
        faulty=grouped_counted_adam,
    ),
    *family(
        muon,
        lambda: (torch.randn(8, 16), torch.randn(8, 16), torch.zeros(8, 16)),
        sound=transposed_muon,
        faulty=wide_muon,
    ),
]
