"""Optimizer steps. Each `*_step` function is the reference for those that follow it. Steps count from 1."""

import math

import torch
from torch.linalg import vector_norm


@torch.no_grad()
def adamw_step(params, grads, means, squares, step, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    for p, g, m, v in zip(params, grads, means, squares):
        m.copy_(betas[0] * m + (1 - betas[0]) * g)
        v.copy_(betas[1] * v + (1 - betas[1]) * g * g)
        update = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
        p.copy_(p - lr * (update + decay * p))


@torch.no_grad()
def adamw_fused(params, grads, means, squares, step, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    size = lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
    for p, g, m, v in zip(params, grads, means, squares):
        m.lerp_(g, 1 - betas[0])
        v.mul_(betas[1]).addcmul_(g, g, value=1 - betas[1])
        p.mul_(1 - lr * decay).addcdiv_(m, v.sqrt().add_(eps), value=-size)


@torch.no_grad()
def adamw_foreach(params, grads, means, squares, step, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    root = math.sqrt(1 - betas[1] ** step)
    torch._foreach_lerp_(means, grads, 1 - betas[0])
    torch._foreach_mul_(squares, betas[1])
    torch._foreach_addcmul_(squares, grads, grads, 1 - betas[1])
    denominators = torch._foreach_sqrt(squares)
    torch._foreach_add_(denominators, eps * root)
    torch._foreach_mul_(params, 1 - lr * decay)
    torch._foreach_addcdiv_(params, means, denominators, -lr * root / (1 - betas[0] ** step))


@torch.no_grad()
def sgd_step(params, grads, buffers, lr=0.1, momentum=0.9, decay=0.0, nesterov=False):
    for p, g, buffer in zip(params, grads, buffers):
        g = g + decay * p
        buffer.copy_(momentum * buffer + g)
        p.sub_(lr * (g + momentum * buffer if nesterov else buffer))


@torch.no_grad()
def sgd_flat(params, grads, buffers, lr=0.1, momentum=0.9, decay=0.0, nesterov=False):
    p, g, buffer = (torch.cat([t.reshape(-1) for t in group]) for group in (params, grads, buffers))
    g.add_(p, alpha=decay)
    buffer.mul_(momentum).add_(g)
    p.sub_(g.add_(buffer, alpha=momentum) if nesterov else buffer, alpha=lr)
    for group, flat in ((params, p), (buffers, buffer)):
        for tensor, piece in zip(group, flat.split([t.numel() for t in group])):
            tensor.copy_(piece.view(tensor.shape))


@torch.no_grad()
def sgd_foreach(params, grads, buffers, lr=0.1, momentum=0.9, decay=0.0, nesterov=False):
    directions = torch._foreach_add(grads, params, alpha=decay) if decay else grads
    torch._foreach_mul_(buffers, momentum)
    torch._foreach_add_(buffers, directions)
    directions = torch._foreach_add(grads, buffers, alpha=momentum) if nesterov else buffers
    torch._foreach_add_(params, directions, alpha=-lr)


@torch.no_grad()
def amsgrad_step(p, g, m, v, peak, step, lr=1e-2, betas=(0.9, 0.99), eps=1e-8):
    m.copy_(betas[0] * m + (1 - betas[0]) * g)
    v.copy_(betas[1] * v + (1 - betas[1]) * g * g)
    peak.copy_(torch.maximum(peak, v))
    p.sub_(lr * m / (1 - betas[0] ** step) / ((peak / (1 - betas[1] ** step)).sqrt() + eps))


@torch.no_grad()
def amsgrad_single(p, g, m, v, peak, step, lr=1e-2, betas=(0.9, 0.99), eps=1e-8):
    m.lerp_(g, 1 - betas[0])
    v.lerp_(g.square(), 1 - betas[1])
    peak = torch.maximum(peak, v)
    p.addcdiv_(m, peak.div(1 - betas[1] ** step).sqrt_().add_(eps), value=-lr / (1 - betas[0] ** step))


@torch.no_grad()
def amsgrad_scratch(p, g, m, v, peak, step, lr=1e-2, betas=(0.9, 0.99), eps=1e-8):
    m.lerp_(g, 1 - betas[0])
    scratch = g.square()
    peak.clamp_(min=v.lerp_(scratch, 1 - betas[1]))
    torch.sqrt(peak, out=scratch).div_(math.sqrt(1 - betas[1] ** step)).add_(eps)
    p.addcdiv_(m, scratch, value=-lr / (1 - betas[0] ** step))


@torch.no_grad()
def rmsprop_step(p, g, square, buffer, lr=1e-2, alpha=0.99, momentum=0.9, eps=1e-8):
    square.copy_(alpha * square + (1 - alpha) * g * g)
    buffer.copy_(momentum * buffer + g / (square.sqrt() + eps))
    p.sub_(lr * buffer)


@torch.no_grad()
def rmsprop_rows(p, g, square, buffer, lr=1e-2, alpha=0.99, momentum=0.9, eps=1e-8):
    tensors = torch.atleast_1d(p, g.expand_as(p), square, buffer)
    for rows, grad, second, velocity in zip(*(t.split(4) for t in tensors), strict=True):
        second.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        rows.sub_(velocity.mul_(momentum).addcdiv_(grad, second.sqrt().add_(eps)), alpha=lr)


@torch.no_grad()
def rmsprop_blocks(p, g, square, buffer, lr=1e-2, alpha=0.99, momentum=0.9, eps=1e-8):
    flat = [t.view(-1) for t in (p, g, square, buffer)]
    for block in range(max(1, p.numel() // 256)):
        values, grad, second, velocity = (t[block * 256 : (block + 1) * 256] for t in flat)
        second.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        values.sub_(velocity.mul_(momentum).addcdiv_(grad, second.sqrt().add_(eps)), alpha=lr)


@torch.no_grad()
def lars_step(params, grads, buffers, lr=1.0, momentum=0.9, decay=1e-2, trust=0.02):
    for p, g, buffer in zip(params, grads, buffers):
        update = g + decay * p
        ratio = trust * p.norm() / update.norm() if p.norm() > 0 and update.norm() > 0 else 1.0
        buffer.copy_(momentum * buffer + ratio * update)
        p.sub_(lr * buffer)


@torch.no_grad()
def lars_foreach(params, grads, buffers, lr=1.0, momentum=0.9, decay=1e-2, trust=0.02):
    updates = torch._foreach_add(grads, params, alpha=decay)
    sizes, lengths = (torch.stack(torch._foreach_norm(group)) for group in (params, updates))
    ratios = torch.where(lengths > 0, trust * sizes / lengths, 1.0)
    torch._foreach_mul_(buffers, momentum)
    torch._foreach_add_(buffers, torch._foreach_mul(updates, ratios.unbind()))
    torch._foreach_add_(params, buffers, alpha=-lr)


@torch.no_grad()
def lars_stacked(params, grads, buffers, lr=1.0, momentum=0.9, decay=1e-2, trust=0.02):
    updates = torch._foreach_add(grads, params, alpha=decay)
    norms = torch.stack(torch._foreach_norm([*params, *updates])).view(2, -1)
    ratios = torch.where((norms > 0).all(0), trust * norms[0] / norms[1], 1.0)
    for p, update, buffer, ratio in zip(params, updates, buffers, ratios):
        p.sub_(buffer.mul_(momentum).addcmul_(update, ratio), alpha=lr)


@torch.no_grad()
def adafactor_step(p, g, rows, cols, step, lr=1e-2, clip=1.0):
    beta, square = 1 - step**-0.8, g * g + 1e-12
    rows.copy_(beta * rows + (1 - beta) * square.mean(-1))
    cols.copy_(beta * cols + (1 - beta) * square.mean(-2))
    update = g / ((rows / rows.mean(-1, keepdim=True))[..., None] * cols[..., None, :]).sqrt()
    p.sub_(lr * update / (update.square().mean().sqrt() / clip).clamp_min(1))


@torch.no_grad()
def adafactor_norms(p, g, rows, cols, step, lr=1e-2, clip=1.0):
    for state, dim in ((rows, -1), (cols, -2)):
        fresh = vector_norm(g, dim=dim).square_().div_(g.shape[dim]).add_(1e-12)
        state.mul_(1 - step**-0.8).add_(fresh, alpha=step**-0.8)
    update = g * (rows / rows.mean(-1, keepdim=True)).rsqrt_()[..., None]
    update.mul_(cols.rsqrt()[..., None, :])
    p.addcdiv_(update, (vector_norm(update) / (clip * math.sqrt(g.numel()))).clamp_min_(1), value=-lr)


@torch.no_grad()
def adafactor_rsqrt(p, g, rows, cols, step, lr=1e-2, clip=1.0):
    square = g.square().add_(1e-12)
    rows.lerp_(square.mean(-1), step**-0.8)
    cols.lerp_(square.mean(-2), step**-0.8)
    update = g * (rows / rows.mean(-1, keepdim=True)).rsqrt_()[..., None] * cols.rsqrt()[..., None, :]
    p.addcdiv_(update, (vector_norm(update) / clip).clamp_min_(1), value=-lr)


@torch.no_grad()
def adagrad_step(table, sums, index, values, lr=0.1, eps=1e-6):
    """`values[i]` is a gradient for row `index[i]` of the embedding table."""
    g = torch.zeros_like(table).index_add(0, index, values)
    sums.add_(g * g)
    table.sub_(lr * g / (sums.sqrt() + eps))


@torch.no_grad()
def adagrad_indexed(table, sums, index, values, lr=0.1, eps=1e-6):
    sums.index_add_(0, index, values.square())
    table.index_add_(0, index, values / sums[index].sqrt_().add_(eps), alpha=-lr)


@torch.no_grad()
def adagrad_gathered(table, sums, index, values, lr=0.1, eps=1e-6):
    touched, slot = index.unique(return_inverse=True)
    g = values.new_zeros(len(touched), *values.shape[1:]).index_add_(0, slot, values)
    total = sums[touched].addcmul_(g, g)
    sums[touched] = total
    table.index_add_(0, touched, g.div_(total.sqrt_().add_(eps)), alpha=-lr)


@torch.no_grad()
def master_step(p, master, g, buffer, loss_scale, lr=0.1, momentum=0.9):
    """Step float32 master weights with a scaled half gradient, unless that gradient has overflowed."""
    if g.isfinite().all():
        buffer.copy_(momentum * buffer + g.to(master.dtype) / loss_scale)
        master.sub_(lr * buffer)
        p.copy_(master)


@torch.no_grad()
def master_branchless(p, master, g, buffer, loss_scale, lr=0.1, momentum=0.9):
    finite = g.isfinite().all()
    velocity = g.to(master.dtype).div(loss_scale).add_(buffer, alpha=momentum)
    torch.where(finite, velocity, buffer, out=buffer)
    torch.where(finite, master.sub(velocity, alpha=lr), master, out=master)
    torch.where(finite, master.to(p.dtype), p, out=p)


@torch.no_grad()
def master_unscaled(p, master, g, buffer, loss_scale, lr=0.1, momentum=0.9):
    unscaled = (g / loss_scale).to(master.dtype)
    if unscaled.isfinite().all():
        p.copy_(master.sub_(buffer.mul_(momentum).add_(unscaled), alpha=lr))


@torch.no_grad()
def muon_step(p, g, buffer, lr=0.02, momentum=0.95, iterations=3):
    buffer.copy_(momentum * buffer + g)
    x = buffer / (buffer.norm() + 1e-7)
    for _ in range(iterations):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    p.sub_(lr * max(1, p.shape[0] / p.shape[1]) ** 0.5 * x)


@torch.no_grad()
def muon_wide(p, g, buffer, lr=0.02, momentum=0.95, iterations=3):
    tall = p.shape[0] > p.shape[1]
    buffer.mul_(momentum).add_(g)
    x = (buffer.T if tall else buffer) / (buffer.norm() + 1e-7)
    for _ in range(iterations):
        x = torch.addmm(x, x @ x.T, x, beta=1.5, alpha=-0.5)
    p.sub_(x.T if tall else x, alpha=lr * max(1, x.shape[0] / x.shape[1]) ** 0.5)


@torch.no_grad()
def muon_gram(p, g, buffer, lr=0.02, momentum=0.95, iterations=3):
    height, width = p.shape
    x = buffer.mul_(momentum).add_(g) / (vector_norm(buffer) + 1e-7)
    for _ in range(iterations):
        factors = (x, x.T @ x) if height > width else (x @ x.T, x)
        x = torch.addmm(x, *factors, beta=1.5, alpha=-0.5)
    p.sub_(x, alpha=lr * math.sqrt(max(height, width) / width))
