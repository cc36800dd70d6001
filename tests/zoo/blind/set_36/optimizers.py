"""Optimizer steps and running statistics. Every function updates its arguments in place."""

import math

import torch

from .common import (
    tiles,
)


@torch.no_grad()
def adamw_step(p, grad, m, v, step, lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01):
    """AdamW with both bias corrections folded into the step size."""
    m.lerp_(grad, 1 - beta1)
    v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    p.mul_(1 - lr * weight_decay).addcdiv_(m, v.sqrt().add_(eps), value=-size)


@torch.no_grad()
def adamw_step_reference(p, grad, m, v, step, lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01):
    m.copy_(beta1 * m + (1 - beta1) * grad)
    v.copy_(beta2 * v + (1 - beta2) * grad**2)
    update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps)
    p.copy_(p - lr * (update + weight_decay * p))


def build_adamw_step():
    args = (torch.randn(4, 6), torch.randn(4, 6), torch.randn(4, 6) * 0.1, torch.rand(4, 6) * 0.1 + 0.01, 10)
    return adamw_step, adamw_step_reference, args, {}


@torch.no_grad()
def lamb_step(p, grad, m, v, lr=0.01, beta1=0.9, beta2=0.99, eps=1e-6, weight_decay=0.01):
    """LAMB without bias correction."""
    m.mul_(beta1).add_(grad, alpha=1 - beta1)
    v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    update = m.div(v.sqrt().add_(eps)).add_(p, alpha=weight_decay)
    a, b = torch._foreach_norm([p, update])
    p.addcmul_(update, torch.where((a > 0) & (b > 0), a / b, 1), value=-lr)


@torch.no_grad()
def lamb_step_reference(p, grad, m, v, lr=0.01, beta1=0.9, beta2=0.99, eps=1e-6, weight_decay=0.01):
    m.copy_(beta1 * m + (1 - beta1) * grad)
    v.copy_(beta2 * v + (1 - beta2) * grad**2)
    update = m / (v.sqrt() + eps) + weight_decay * p
    trust = p.norm() / update.norm() if p.norm() > 0 and update.norm() > 0 else 1
    p.copy_(p - lr * trust * update)


def build_lamb_step():
    args = (torch.randn(5, 4), torch.randn(5, 4), torch.randn(5, 4) * 0.1, torch.rand(5, 4))
    return lamb_step, lamb_step_reference, args, {}


@torch.no_grad()
def momentum_step(p, grad, velocity, lr=0.1, momentum=0.9, weight_decay=0.0, nesterov=False):
    """SGD with momentum and coupled weight decay."""
    velocity.mul_(momentum).add_(grad).add_(p, alpha=weight_decay)
    p.sub_(grad.add(velocity, alpha=momentum) if nesterov else velocity, alpha=lr)


@torch.no_grad()
def momentum_step_reference(p, grad, velocity, lr=0.1, momentum=0.9, weight_decay=0.0, nesterov=False):
    g = grad + weight_decay * p
    velocity.copy_(momentum * velocity + g)
    p.copy_(p - lr * (g + momentum * velocity if nesterov else velocity))


def build_momentum_step():
    return momentum_step, momentum_step_reference, (torch.randn(12), torch.randn(12), torch.randn(12)), {}


@torch.no_grad()
def adafactor_step(p, grad, row, column, lr=0.05, beta=0.9, eps=1e-12, clip=1.0):
    """Adafactor for the last two dimensions, with update clipping."""
    square = grad.square().add_(eps)
    row.mul_(beta).add_(square.mean(-1), alpha=1 - beta)
    column.mul_(beta).add_(square.mean(-2), alpha=1 - beta)
    update = grad * (row / row.mean(-1, keepdim=True)).rsqrt_()[..., None] * column.rsqrt()[..., None, :]
    p.addcdiv_(update, (update.square().mean().sqrt() / clip).clamp_min(1), value=-lr)


@torch.no_grad()
def adafactor_step_reference(p, grad, row, column, lr=0.05, beta=0.9, eps=1e-12, clip=1.0):
    row.copy_(beta * row + (1 - beta) * (grad**2 + eps).mean(-1))
    column.copy_(beta * column + (1 - beta) * (grad**2 + eps).mean(-2))
    update = grad / (row[..., None] * column[..., None, :] / row.mean(-1)[..., None, None]).sqrt()
    p.copy_(p - lr * update / max(1, update.square().mean().sqrt() / clip))


def build_adafactor_step():
    args = (torch.randn(5, 7), torch.randn(5, 7), torch.rand(5), torch.rand(7))
    return adafactor_step, adafactor_step_reference, args, {}


@torch.no_grad()
def clip_gradients(grads, max_norm=1.0, norm_type=2.0):
    """Scale a list of gradients to a global norm, and return the norm they had."""
    total = torch.stack(torch._foreach_norm(grads, norm_type)).norm()
    torch._foreach_mul_(grads, (max_norm / (total + 1e-6)).clamp_max(1))
    return total


@torch.no_grad()
def clip_gradients_reference(grads, max_norm=1.0, norm_type=2.0):
    total = torch.cat([g.flatten() for g in grads]).norm(norm_type)
    for g in grads:
        g.mul_(min(1, max_norm / (total + 1e-6)))
    return total


def build_clip_gradients():
    return clip_gradients, clip_gradients_reference, ([torch.randn(3, 4), torch.randn(5)],), {"max_norm": 1.0}


@torch.no_grad()
def master_weight_step(p, master, grad, square, loss_scale=128.0, lr=0.01, alpha=0.99, eps=1e-8):
    """RMSprop on float32 master weights, with no host branch on overflow."""
    ok = grad.isfinite().all()
    g = grad.to(master.dtype) / loss_scale
    square.copy_(torch.where(ok, torch.addcmul(square * alpha, g, g, value=1 - alpha), square))
    master.copy_(torch.where(ok, master.addcdiv(g, square.sqrt().add_(eps), value=-lr), master))
    p.copy_(torch.where(ok, master.to(p.dtype), p))


@torch.no_grad()
def master_weight_step_reference(p, master, grad, square, loss_scale=128.0, lr=0.01, alpha=0.99, eps=1e-8):
    if grad.isfinite().all():
        g = grad.to(master.dtype) / loss_scale
        square.copy_(alpha * square + (1 - alpha) * g**2)
        master.copy_(master - lr * g / (square.sqrt() + eps))
        p.copy_(master)


def build_master_weight_step():
    args = (
        torch.linspace(-1, 1, 17).half(),
        torch.linspace(-1, 1, 17),
        (torch.randn(17) * 128).half(),
        torch.rand(17),
    )
    return master_weight_step, master_weight_step_reference, args, {}


@torch.no_grad()
def ema_update(average, p, decay=0.9):
    """Move an exponential moving average towards p, one block at a time."""
    target, source = average.reshape(-1), p.reshape(-1)
    for part in tiles(len(target), 4096):
        target[part].lerp_(source[part], 1 - decay)


@torch.no_grad()
def ema_update_reference(average, p, decay=0.9):
    average.copy_(decay * average + (1 - decay) * p)


def build_ema_update():
    return ema_update, ema_update_reference, (torch.randn(4, 3, 3, 3), torch.randn(4, 3, 3, 3)), {}


@torch.no_grad()
def muon_step(p, grad, velocity, lr=0.02, momentum=0.95, steps=4):
    """Momentum on a matrix, orthogonalised by cubic Newton-Schulz iterations."""
    velocity.mul_(momentum).add_(grad)
    tall = p.shape[0] > p.shape[1]
    x = (velocity.T if tall else velocity) / (velocity.norm() + 1e-7)
    for _ in range(steps):
        x = torch.addmm(x, x @ x.T, x, beta=1.5, alpha=-0.5)
    p.sub_(x.T if tall else x, alpha=lr)


@torch.no_grad()
def muon_step_reference(p, grad, velocity, lr=0.02, momentum=0.95, steps=4):
    velocity.copy_(momentum * velocity + grad)
    x = velocity / (velocity.norm() + 1e-7)
    for _ in range(steps):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    p.copy_(p - lr * x)


def build_muon_step():
    return muon_step, muon_step_reference, (torch.randn(8, 5), torch.randn(8, 5), torch.randn(8, 5)), {}


@torch.no_grad()
def sparse_adagrad_step(table, square, ids, grad, lr=0.1, eps=1e-8):
    """Adagrad on an embedding table, given one gradient row for each lookup."""
    square.index_add_(0, ids, grad.square())
    table.index_add_(0, ids, grad / (square[ids].sqrt() + eps), alpha=-lr)


@torch.no_grad()
def sparse_adagrad_step_reference(table, square, ids, grad, lr=0.1, eps=1e-8):
    dense = torch.zeros_like(table).index_add(0, ids, grad)
    square.add_(dense**2)
    table.sub_(lr * dense / (square.sqrt() + eps))


def build_sparse_adagrad_step():
    args = (torch.randn(10, 4), torch.rand(10, 4), torch.tensor([7, 2, 5]), torch.randn(3, 4))
    return sparse_adagrad_step, sparse_adagrad_step_reference, args, {}


@torch.no_grad()
def running_moments(mean, var, count, batch):
    """Add [samples, features] to a running mean and population variance."""
    for part in tiles(len(batch), 64):
        block = batch[part].double()
        block_var, block_mean = torch.var_mean(block, 0, correction=0)
        share, delta = len(block) / (count.double() + len(block)), block_mean - mean
        var.copy_((1 - share) * (var + share * delta**2) + share * block_var)
        mean.add_(share * delta)
        count.add_(len(block))


@torch.no_grad()
def running_moments_reference(mean, var, count, batch):
    total = count + len(batch)
    pooled = (count * mean + batch.sum(0)) / total
    var.copy_((count * (var + (mean - pooled) ** 2) + ((batch - pooled) ** 2).sum(0)) / total)
    mean.copy_(pooled)
    count.copy_(total)


def build_running_moments():
    args = (torch.randn(4), torch.rand(4), torch.tensor(20), torch.randn(9, 4))
    return running_moments, running_moments_reference, args, {}
