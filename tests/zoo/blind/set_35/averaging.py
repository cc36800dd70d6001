"""Clipping and weight averaging. Each `*_step` function is the reference for those that follow it."""

import math

import torch
from torch.linalg import vector_norm


@torch.no_grad()
def clip_step(grads, limit, order=2.0):
    total = vector_norm(torch.cat([g.flatten() for g in grads]), order)
    for g in grads:
        g.mul_((limit / (total + 1e-6)).clamp_max(1))
    return total


@torch.no_grad()
def clip_foreach(grads, limit, order=2.0):
    total = vector_norm(torch.stack(torch._foreach_norm(grads, order)))
    torch._foreach_mul_(grads, (limit / (total + 1e-6)).clamp_max(1))
    return total


@torch.no_grad()
def clip_bucketed(grads, limit, order=2.0):
    if order <= 0:
        raise ValueError("order must be positive")
    buckets = [bucket for g in grads if g.numel() for bucket in g.flatten().split(64)]
    total = vector_norm(torch.stack([vector_norm(b, order, dtype=torch.float64) for b in buckets]), order)
    factor = float(limit / (total + 1e-6))
    if not factor >= 1:
        torch._foreach_mul_(grads, factor)
    return total.to(grads[0].dtype)


@torch.no_grad()
def unit_clip_step(p, g, ratio=0.1, floor=1e-3):
    """Adaptive clipping: limit the gradient of each output unit by the norm of that unit's weights."""
    for weights, grad in zip(p, g):
        limit = ratio * weights.norm().clamp_min(floor)
        if grad.norm() > limit:
            grad.mul_(limit / grad.norm())


@torch.no_grad()
def unit_clip_flat(p, g, ratio=0.1, floor=1e-3):
    size, length = (vector_norm(t.reshape(len(t), -1), dim=1) for t in (p, g))
    limit = size.clamp_min_(floor).mul_(ratio)
    g.mul_(torch.where(length > limit, limit / length, 1.0).view(-1, *[1] * (g.ndim - 1)))


@torch.no_grad()
def unit_clip_keepdim(p, g, ratio=0.1, floor=1e-3):
    size, length = (t.abs() if t.ndim == 1 else vector_norm(t, dim=1, keepdim=True) for t in (p, g))
    limit = size.clamp_min_(floor).mul_(ratio)
    g.mul_(torch.where(length > limit, limit / length, 1.0))


@torch.no_grad()
def private_step(sums, samples, limit=1.0):
    """Clip each example's whole gradient to `limit`, and add it to `sums`. Examples lie along dimension 0."""
    for i in range(len(samples[0])):
        norm = torch.cat([sample[i].flatten() for sample in samples]).norm()
        for total, sample in zip(sums, samples):
            total.add_(sample[i] * (limit / (norm + 1e-6)).clamp_max(1))


@torch.no_grad()
def private_einsum(sums, samples, limit=1.0):
    norms = torch.stack([vector_norm(sample.reshape(len(sample), -1), dim=1) for sample in samples])
    factors = (limit / (norms.sum(0) + 1e-6)).clamp_max_(1)
    for total, sample in zip(sums, samples):
        total.add_(torch.einsum("b,b...->...", factors, sample))


@torch.no_grad()
def private_matmul(sums, samples, limit=1.0):
    rows = torch.cat([sample.reshape(len(sample), -1) for sample in samples], 1)
    clipped = (limit / (vector_norm(rows, dim=1) + 1e-6)).clamp_max_(1) @ rows
    pieces = clipped.split([sample[0].numel() for sample in samples])
    for total, sample, piece in zip(sums, samples, pieces):
        total.add_(piece.view(sample.shape[1:]))


@torch.no_grad()
def ema_step(averages, params, step, decay=0.999):
    decay = min(decay, (1 + step) / (10 + step))
    for average, p in zip(averages, params):
        average.copy_(decay * average + (1 - decay) * p.to(average.dtype))


@torch.no_grad()
def ema_foreach(averages, params, step, decay=0.999):
    weight = max(1 - decay, 9 / (10 + step))
    torch._foreach_lerp_(averages, [p.to(average.dtype) for average, p in zip(averages, params)], weight)


@torch.no_grad()
def ema_delta(averages, params, step, decay=0.999):
    weight = min(1 - decay, 9 / (10 + step))
    for average, p in zip(averages, params):
        average.sub_(average - p, alpha=weight)


@torch.no_grad()
def swa_step(averages, params, count):
    """`count` is a tensor that holds the number of models averaged so far."""
    for average, p in zip(averages, params):
        average.copy_((average * count + p) / (count + 1))
    count.add_(1)


@torch.no_grad()
def swa_running(averages, params, count):
    count.add_(1)
    for average, p in zip(averages, params):
        average.add_((p - average) / (count + 1))


@torch.no_grad()
def swa_foreach(averages, params, count):
    seen = count.item()
    torch._foreach_mul_(averages, seen / (seen + 1))
    torch._foreach_add_(averages, params, alpha=1 / (seen + 1))
    count.add_(1)


@torch.no_grad()
def lookahead_step(fast, slow, step, period=5, alpha=0.5):
    if step % period == 0:
        for p, anchor in zip(fast, slow):
            anchor.add_(alpha * (p - anchor))
            p.copy_(anchor)


@torch.no_grad()
def lookahead_flat(fast, slow, step, period=5, alpha=0.5):
    if step % period:
        return
    for p, anchor in zip(fast, slow):
        p, anchor = p.reshape(-1), anchor.reshape(-1)
        p.copy_(anchor.lerp_(p, alpha))


@torch.no_grad()
def lookahead_foreach(fast, slow, step, period=5, alpha=0.5):
    if step % period:
        return
    torch._foreach_lerp_(slow, fast, alpha)
    torch._foreach_copy_(fast, slow)


@torch.no_grad()
def federated_step(server, clients, examples, lr=1.0):
    """Move the server towards the mean of the clients, weighted by how many examples each one holds."""
    mean = sum(n / sum(examples) * client for n, client in zip(examples, clients))
    server.add_(lr * (mean - server))


@torch.no_grad()
def federated_stacked(server, clients, examples, lr=1.0):
    wide = torch.promote_types(server.dtype, torch.float32)
    shares = torch.tensor([n / math.fsum(examples) for n in examples], dtype=wide, device=server.device)
    mean = torch.tensordot(shares, torch.stack(list(clients)).to(wide), 1)
    server.copy_(server.to(wide).lerp(mean, lr))


@torch.no_grad()
def federated_streamed(server, clients, examples, lr=1.0):
    for n, client in zip(examples, clients):
        server.add_(client - server, alpha=lr * n / sum(examples))
