"""In-place optimizer steps. Steps count from one, and gradients are left unchanged."""

import torch


@torch.no_grad()
def adamw(param, grad, mean, square, peak, step, lr=0.01, decay=0.1, amsgrad=False):
    mean.copy_(0.9 * mean + 0.1 * grad)
    square.copy_(0.99 * square + 0.01 * grad**2)
    if amsgrad:
        peak.copy_(torch.maximum(peak, square))
    second = (peak if amsgrad else square) / (1 - 0.99**step)
    param.copy_(param * (1 - lr * decay) - lr * mean / (1 - 0.9**step) / (second.sqrt() + 1e-8))


@torch.no_grad()
def adamw_folded(param, grad, mean, square, peak, step, lr=0.01, decay=0.1, amsgrad=False):
    root = (1 - 0.99**step) ** 0.5
    mean.lerp_(grad, 0.1)
    square.mul_(0.99).addcmul_(grad, grad, value=0.01)
    second = torch.maximum(peak, square, out=peak) if amsgrad else square
    param.mul_(1 - lr * decay).addcdiv_(mean, second.sqrt() + 1e-8 * root, value=-lr * root / (1 - 0.9**step))


@torch.no_grad()
def adamw_scaled(param, grad, mean, square, peak, step, lr=0.01, decay=0.1, amsgrad=False):
    root = (1 - 0.99**step) ** 0.5
    mean.lerp_(grad, 0.1)
    square.lerp_(grad * grad, 0.01)
    second = peak.clamp_(min=square) if amsgrad else square
    param.mul_(1 - lr * decay).addcdiv_(mean, (second + 1e-8).sqrt(), value=-lr * root / (1 - 0.9**step))


@torch.no_grad()
def sgd(param, grad, velocity, lr=0.1, momentum=0.9, decay=0.0, nesterov=False):
    grad = grad + decay * param
    velocity.copy_(momentum * velocity + grad)
    param.copy_(param - lr * (grad + momentum * velocity if nesterov else velocity))


@torch.no_grad()
def sgd_accumulated(param, grad, velocity, lr=0.1, momentum=0.9, decay=0.0, nesterov=False):
    velocity.mul_(momentum).add_(grad).add_(param, alpha=decay)
    if nesterov:
        param.sub_(grad, alpha=lr)
    param.sub_(velocity, alpha=lr * momentum if nesterov else lr)


@torch.no_grad()
def sgd_expanded(param, grad, velocity, lr=0.1, momentum=0.9, decay=0.0, nesterov=False):
    total = torch.add(grad, param, alpha=decay)
    old, new = (momentum**2, 1 + momentum) if nesterov else (momentum, 1)
    param.sub_(torch.add(total * new, velocity, alpha=old), alpha=lr)
    velocity.mul_(momentum).add_(total)


@torch.no_grad()
def rmsprop(param, grad, square, lr=0.01, alpha=0.9, decay=0.0):
    grad = grad + decay * param
    square.copy_(alpha * square + (1 - alpha) * grad**2)
    param.copy_(param - lr * grad / (square.sqrt() + 1e-8))


@torch.no_grad()
def rmsprop_scratch(param, grad, square, lr=0.01, alpha=0.9, decay=0.0):
    scratch = grad.add(param, alpha=decay)
    square.mul_(alpha).addcmul_(scratch, scratch, value=1 - alpha)
    param.sub_(scratch.div_(square.sqrt().add_(1e-8)), alpha=lr)


@torch.no_grad()
def rmsprop_lean(param, grad, square, lr=0.01, alpha=0.9, decay=0.0):
    if decay:
        grad.add_(param, alpha=decay)
    square.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
    param.addcdiv_(grad, square.sqrt().add_(1e-8), value=-lr)


@torch.no_grad()
def sparse_adagrad(table, rows, grads, total, lr=0.1):
    dense = torch.zeros_like(table).index_add(0, rows, grads)
    total.add_(dense**2)
    table.sub_(lr * dense / (total.sqrt() + 1e-8))


@torch.no_grad()
def sparse_adagrad_runs(table, rows, grads, total, lr=0.1):
    rows, inverse = rows.unique_consecutive(return_inverse=True)
    merged = grads.new_zeros(len(rows), grads.shape[1]).index_add_(0, inverse, grads)
    total.index_add_(0, rows, merged**2)
    table.index_add_(0, rows, merged / (total[rows].sqrt() + 1e-8), alpha=-lr)


@torch.no_grad()
def sparse_adagrad_rows(table, rows, grads, total, lr=0.1):
    rows, inverse = rows.unique(return_inverse=True)
    merged = grads.new_zeros(len(rows), grads.shape[1]).index_add_(0, inverse, grads)
    updated = torch.addcmul(total[rows], merged, merged)
    total.index_copy_(0, rows, updated)
    table.index_add_(0, rows, merged / (updated.sqrt() + 1e-8), alpha=-lr)


@torch.no_grad()
def lars(param, grad, velocity, lr=0.1, trust=0.1):
    size, slope = param.norm(), grad.norm()
    ratio = trust * size / slope if size > 0 and slope > 0 else 1.0
    velocity.copy_(0.9 * velocity + ratio * grad)
    param.sub_(lr * velocity)


@torch.no_grad()
def lars_foreach(param, grad, velocity, lr=0.1, trust=0.1):
    size, slope = torch._foreach_norm([param, grad])
    velocity.mul_(0.9).addcmul_(grad, torch.where((size > 0) & (slope > 0), trust * size / slope, 1))
    param.sub_(velocity, alpha=lr)


@torch.no_grad()
def lars_branchless(param, grad, velocity, lr=0.1, trust=0.1):
    size, slope = param.square().sum(), grad.square().sum()
    velocity.mul_(0.9).addcmul_(grad, torch.where(slope > 0, trust * (size / slope).sqrt(), 1))
    param.sub_(velocity, alpha=lr)


@torch.no_grad()
def adadelta(param, grad, square, moved, lr=1.0, rho=0.9):
    square.copy_(rho * square + (1 - rho) * grad**2)
    delta = (moved + 1e-6).sqrt() / (square + 1e-6).sqrt() * grad
    moved.copy_(rho * moved + (1 - rho) * delta**2)
    param.sub_(lr * delta)


def adadelta_tile(param, grad, square, moved, lr, rho):
    square.mul_(rho).addcmul_(grad, grad, value=1 - rho)
    delta = (moved + 1e-6).div_(square + 1e-6).sqrt_().mul_(grad)
    moved.mul_(rho).addcmul_(delta, delta, value=1 - rho)
    param.sub_(delta, alpha=lr)


@torch.no_grad()
def adadelta_flat(param, grad, square, moved, lr=1.0, rho=0.9):
    for tiles in zip(*(tensor.reshape(-1).split(256) for tensor in (param, grad, square, moved))):
        adadelta_tile(*tiles, lr, rho)


@torch.no_grad()
def adadelta_striped(param, grad, square, moved, lr=1.0, rho=0.9):
    tensors = torch.broadcast_tensors(*torch.atleast_1d(param, grad, square, moved))
    for tiles in zip(*(tensor.split(4) for tensor in tensors)):
        adadelta_tile(*tiles, lr, rho)


@torch.no_grad()
def adafactor(param, grad, rows, columns, lr=0.01, beta=0.8):
    """Factor the second moment over the last two axes. Leading axes index separate matrices."""
    square = grad**2 + 1e-12
    rows.copy_(beta * rows + (1 - beta) * square.mean(-1))
    columns.copy_(beta * columns + (1 - beta) * square.mean(-2))
    second = rows[..., None] / rows.mean(-1)[..., None, None] * columns[..., None, :]
    param.sub_(lr * grad / second.sqrt())


@torch.no_grad()
def adafactor_separable(param, grad, rows, columns, lr=0.01, beta=0.8):
    rows.mul_(beta).add_(torch.linalg.vecdot(grad, grad) / grad.shape[-1] + 1e-12, alpha=1 - beta)
    columns.mul_(beta).add_(torch.linalg.vecdot(grad, grad, dim=-2) / grad.shape[-2] + 1e-12, alpha=1 - beta)
    left = (rows / rows.mean(-1, True)).rsqrt()
    param.addcmul_(grad * left[..., None], columns.rsqrt()[..., None, :], value=-lr)


@torch.no_grad()
def adafactor_rsqrt(param, grad, rows, columns, lr=0.01, beta=0.8):
    square = grad.square().add_(1e-12)
    rows.lerp_(square.mean(-1), 1 - beta)
    columns.lerp_(square.mean(-2), 1 - beta)
    update = grad * rows.rsqrt()[..., None] * columns.rsqrt()[..., None, :]
    param.addcmul_(update, rows.mean().sqrt(), value=-lr)


@torch.no_grad()
def adamax(params, grads, means, peaks, steps, lr=0.01):
    """Each parameter has its own step counter, which the call advances."""
    for param, grad, mean, peak, step in zip(params, grads, means, peaks, steps):
        step += 1
        mean.copy_(0.9 * mean + 0.1 * grad)
        peak.copy_(torch.maximum(0.999 * peak, grad.abs() + 1e-8))
        param.sub_(lr / (1 - 0.9 ** int(step)) * mean / peak)


def adamax_moments(grads, means, peaks, steps):
    torch._foreach_add_(steps, 1)
    torch._foreach_lerp_(means, grads, 0.1)
    torch._foreach_mul_(peaks, 0.999)
    torch._foreach_maximum_(peaks, torch._foreach_add(torch._foreach_abs(grads), 1e-8))


@torch.no_grad()
def adamax_grouped(params, grads, means, peaks, steps, lr=0.01):
    adamax_moments(grads, means, peaks, steps)
    torch._foreach_addcdiv_(params, means, peaks, -lr / (1 - 0.9 ** int(steps[0])))


@torch.no_grad()
def adamax_foreach(params, grads, means, peaks, steps, lr=0.01):
    adamax_moments(grads, means, peaks, steps)
    torch._foreach_addcdiv_(params, means, peaks, [-lr / (1 - 0.9 ** int(step)) for step in steps])


@torch.no_grad()
def muon(param, grad, velocity, lr=0.05):
    velocity.copy_(0.9 * velocity + grad)
    x = velocity / (velocity.norm() + 1e-7)
    for _ in range(4):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    param.sub_(lr * max(1, x.shape[0] / x.shape[1]) ** 0.5 * x)


def orthogonalize(x):
    x = x / (x.norm() + 1e-7)
    for _ in range(4):
        x = torch.addmm(x, x @ x.T, x, beta=1.5, alpha=-0.5)
    return x


@torch.no_grad()
def muon_gram(param, grad, velocity, lr=0.05):
    velocity.mul_(0.9).add_(grad)
    rows, columns = param.shape
    update = orthogonalize(velocity.T).T if rows > columns else orthogonalize(velocity)
    param.sub_(update, alpha=lr * max(1, rows / columns) ** 0.5)


@torch.no_grad()
def muon_wide(param, grad, velocity, lr=0.05):
    velocity.mul_(0.9).add_(grad)
    if param.shape[0] > param.shape[1]:
        param, velocity = param.T, velocity.T
    param.sub_(orthogonalize(velocity), alpha=lr * max(1, param.shape[0] / param.shape[1]) ** 0.5)


@torch.no_grad()
def scaled_sgd(params, grads, scale, lr=0.1):
    """Step with loss-scaled gradients. If any is not finite, halve the scale instead."""
    if all(grad.isfinite().all() for grad in grads):
        for param, grad in zip(params, grads):
            param.sub_(lr * grad / scale)
    else:
        scale.mul_(0.5)


@torch.no_grad()
def scaled_sgd_peak(params, grads, scale, lr=0.1):
    if max(float(grad.abs().max()) for grad in grads) < torch.inf:
        torch._foreach_add_(params, grads, alpha=-lr / float(scale))
    else:
        scale.mul_(0.5)


@torch.no_grad()
def scaled_sgd_select(params, grads, scale, lr=0.1):
    finite = sum((grad * 0).sum() for grad in grads) == 0
    for param, grad in zip(params, grads):
        param.sub_(torch.where(finite, grad / scale, 0), alpha=lr)
    scale.mul_(torch.where(finite, 1.0, 0.5))
