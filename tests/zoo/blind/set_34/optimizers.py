"""Optimizer steps, which update their arguments in place."""

import math

import torch


def moments(*shape):
    """Return a weight, its gradient, and first and second moments from the middle of training."""
    return torch.randn(shape), torch.randn(shape), 0.1 * torch.randn(shape), 0.1 + torch.rand(shape)


@torch.no_grad()
def adamw_step(weight, grad, m, v, step, lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.01):
    m.lerp_(grad, 1 - beta1)
    v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    weight.mul_(1 - lr * decay).addcdiv_(m, v.sqrt().add_(eps), value=-size)


@torch.no_grad()
def adamw_step_reference(weight, grad, m, v, step, lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.01):
    m.copy_(beta1 * m + (1 - beta1) * grad)
    v.copy_(beta2 * v + (1 - beta2) * grad**2)
    weight -= lr * (m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps) + decay * weight)


def build_adamw_step():
    return adamw_step, adamw_step_reference, (*moments(4, 6), 3), {}


@torch.no_grad()
def amsgrad_step(weight, grad, m, v, peak, step, lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8):
    m.lerp_(grad, 1 - beta1)
    v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    peak.clamp_(min=v)
    root = math.sqrt(1 - beta2**step)
    weight.addcdiv_(m, peak.sqrt().add_(eps * root), value=-lr * root / (1 - beta1**step))


@torch.no_grad()
def amsgrad_step_reference(weight, grad, m, v, peak, step, lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8):
    m.copy_(beta1 * m + (1 - beta1) * grad)
    v.copy_(beta2 * v + (1 - beta2) * grad**2)
    peak.copy_(torch.maximum(peak, v))
    weight -= lr * m / (1 - beta1**step) / ((peak / (1 - beta2**step)).sqrt() + eps)


def build_amsgrad_step():
    return amsgrad_step, amsgrad_step_reference, (*moments(4, 6), torch.rand(4, 6), 3), {}


@torch.no_grad()
def nesterov_step(weight, grad, velocity, lr=0.1, momentum=0.9, decay=0.0):
    if decay:
        grad.add_(weight, alpha=decay)
    velocity.mul_(momentum).add_(grad)
    weight.add_(grad, alpha=-lr).add_(velocity, alpha=-lr * momentum)


@torch.no_grad()
def nesterov_step_reference(weight, grad, velocity, lr=0.1, momentum=0.9, decay=0.0):
    grad = grad + decay * weight
    velocity.copy_(momentum * velocity + grad)
    weight -= lr * (grad + momentum * velocity)


def build_nesterov_step():
    return nesterov_step, nesterov_step_reference, moments(4, 6)[:3], {"decay": 0.01}


@torch.no_grad()
def rmsprop_step(weights, grads, squares, lr=0.01, alpha=0.99, eps=1e-8):
    torch._foreach_mul_(squares, alpha)
    torch._foreach_addcmul_(squares, grads, grads, 1 - alpha)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, eps)
    torch._foreach_addcdiv_(weights, grads, roots, -lr)


@torch.no_grad()
def rmsprop_step_reference(weights, grads, squares, lr=0.01, alpha=0.99, eps=1e-8):
    for weight, grad, square in zip(weights, grads, squares, strict=True):
        square.copy_(alpha * square + (1 - alpha) * grad**2)
        weight -= lr * grad / (square.sqrt() + eps)


def build_rmsprop_step():
    return (
        rmsprop_step,
        rmsprop_step_reference,
        tuple([draw(4, 3), draw(5)] for draw in (torch.randn, torch.randn, torch.rand)),
        {},
    )


@torch.no_grad()
def lion_step(weight, grad, m, lr=0.01, beta1=0.9, beta2=0.99, decay=0.1):
    m.lerp_(grad, 1 - beta1)
    weight.mul_(1 - lr * decay).add_(m.sign(), alpha=-lr)


@torch.no_grad()
def lion_step_reference(weight, grad, m, lr=0.01, beta1=0.9, beta2=0.99, decay=0.1):
    weight -= lr * ((beta1 * m + (1 - beta1) * grad).sign() + decay * weight)
    m.copy_(beta2 * m + (1 - beta2) * grad)


def build_lion_step():
    return lion_step, lion_step_reference, moments(4, 6)[:3], {}


@torch.no_grad()
def sparse_adagrad_step(table, squares, ids, grads, lr=0.1, eps=1e-10):
    rows, slot = ids.unique(return_inverse=True)
    merged = grads.new_zeros(len(rows), grads.shape[1]).index_add_(0, slot, grads)
    squares.index_add_(0, rows, merged.square())
    table.index_add_(0, rows, merged / (squares[rows].sqrt() + eps), alpha=-lr)


@torch.no_grad()
def sparse_adagrad_step_reference(table, squares, ids, grads, lr=0.1, eps=1e-10):
    dense = torch.zeros_like(table).index_add(0, ids, grads)
    squares += dense**2
    table -= lr * dense / (squares.sqrt() + eps)


def build_sparse_adagrad_step():
    return (
        sparse_adagrad_step,
        sparse_adagrad_step_reference,
        (torch.randn(8, 4), torch.rand(8, 4), torch.tensor([1, 5, 1, 7, 0]), torch.randn(5, 4)),
        {},
    )


@torch.no_grad()
def ema_update(average, weight, decay=0.9):
    for target, source in zip(average.flatten().split(1024), weight.flatten().split(1024), strict=True):
        target.lerp_(source, 1 - decay)


@torch.no_grad()
def ema_update_reference(average, weight, decay=0.9):
    average.copy_(decay * average + (1 - decay) * weight)


def build_ema_update():
    return ema_update, ema_update_reference, (torch.randn(4, 3, 3, 3), torch.randn(4, 3, 3, 3)), {}


@torch.no_grad()
def lars_step(weight, grad, velocity, lr=0.1, momentum=0.9, decay=0.01, trust=0.02):
    update = grad.add(weight, alpha=decay)
    weight_norm, update_norm = torch._foreach_norm([weight, update])
    ratio = torch.where((weight_norm > 0) & (update_norm > 0), trust * weight_norm / update_norm, 1)
    velocity.mul_(momentum).addcmul_(update, ratio)
    weight.sub_(velocity, alpha=lr)


@torch.no_grad()
def lars_step_reference(weight, grad, velocity, lr=0.1, momentum=0.9, decay=0.01, trust=0.02):
    update = grad + decay * weight
    if weight.norm() > 0 and update.norm() > 0:
        update = update * (trust * weight.norm() / update.norm())
    velocity.copy_(momentum * velocity + update)
    weight -= lr * velocity


def build_lars_step():
    return lars_step, lars_step_reference, moments(4, 6)[:3], {}


@torch.no_grad()
def clip_gradients(grads, max_norm):
    total = torch.stack(torch._foreach_norm(grads)).norm()
    torch._foreach_mul_(grads, max_norm / (total + 1e-6))
    return total


@torch.no_grad()
def clip_gradients_reference(grads, max_norm):
    total = sum(grad.square().sum() for grad in grads).sqrt()
    for grad in grads:
        grad *= (max_norm / (total + 1e-6)).clamp_max(1)
    return total


def build_clip_gradients():
    return clip_gradients, clip_gradients_reference, ([torch.randn(4, 3), torch.randn(5)], 1.0), {}


@torch.no_grad()
def adafactor_step(weight, grad, rows, cols, lr=0.01, beta=0.9, eps=1e-12):
    squares = grad.square().add_(eps)
    rows.mul_(beta).add_(squares.mean(-1), alpha=1 - beta)
    cols.mul_(beta).add_(squares.mean(-2), alpha=1 - beta)
    update = grad * (rows / rows.mean(-1, keepdim=True)).rsqrt()[..., None] * cols.rsqrt()[..., None, :]
    weight.addcdiv_(update, (update.norm() / math.sqrt(update.numel())).clamp_min(1), value=-lr)


@torch.no_grad()
def adafactor_step_reference(weight, grad, rows, cols, lr=0.01, beta=0.9, eps=1e-12):
    rows.copy_(beta * rows + (1 - beta) * (grad**2 + eps).mean(-1))
    cols.copy_(beta * cols + (1 - beta) * (grad**2 + eps).mean(-2))
    update = grad / (rows[..., None] * cols[..., None, :] / rows.mean(-1)[..., None, None]).sqrt()
    weight -= lr * update / update.square().mean().sqrt().clamp_min(1)


def build_adafactor_step():
    return (
        adafactor_step,
        adafactor_step_reference,
        (torch.randn(4, 6), torch.randn(4, 6), torch.rand(4), torch.rand(6)),
        {},
    )
