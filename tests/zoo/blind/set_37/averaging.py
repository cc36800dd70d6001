"""Gradient clipping and weight averaging, in place."""

import torch

from .scalers import widen


@torch.no_grad()
def clip_norm(grads, limit=1.0, order=2.0):
    total = torch.cat([grad.flatten() for grad in grads]).norm(order)
    for grad in grads:
        grad.mul_((limit / (total + 1e-6)).clamp(max=1))
    return total


@torch.no_grad()
def clip_norm_foreach(grads, limit=1.0, order=2.0):
    total = torch.stack(torch._foreach_norm(grads, order)).norm()
    torch._foreach_mul_(grads, (limit / (total + 1e-6)).clamp(max=1))
    return total


@torch.no_grad()
def clip_norm_nested(grads, limit=1.0, order=2.0):
    if order <= 0:
        raise ValueError("The order must be positive.")
    norms = [tile.norm(order) for grad in grads for tile in grad.flatten().split(64)]
    total = torch.stack(norms).norm(order)
    torch._foreach_mul_(grads, (limit / (total + 1e-6)).clamp(max=1))
    return total


@torch.no_grad()
def unit_clip(param, grad, ratio=0.1):
    """Limit the gradient norm of each output unit to a share of that unit's weight norm."""
    for weight, slope in zip(param, grad):
        limit = ratio * weight.norm().clamp(min=1e-3)
        if slope.norm() > limit:
            slope.mul_(limit / slope.norm())


@torch.no_grad()
def unit_clip_flat(param, grad, ratio=0.1):
    limit = ratio * param.reshape(len(param), -1).norm(dim=1).clamp(min=1e-3)
    size = grad.reshape(len(grad), -1).norm(dim=1)
    grad.movedim(0, -1).mul_(torch.where(size > limit, limit / size, 1))


@torch.no_grad()
def unit_clip_keepdim(param, grad, ratio=0.1):
    limit = ratio * param.norm(dim=-1, keepdim=True).clamp(min=1e-3)
    size = grad.norm(dim=-1, keepdim=True)
    grad.mul_(torch.where(size > limit, limit / size, 1))


@torch.no_grad()
def private_sum(total, inputs, deltas, limit=1.0):
    """Add the clipped per-sample weight gradients of a linear layer applied to sequences."""
    for x, delta in zip(inputs, deltas):
        grad = delta.T @ x
        total.add_(grad * (limit / (grad.norm() + 1e-6)).clamp(max=1))


@torch.no_grad()
def private_sum_ghost(total, inputs, deltas, limit=1.0):
    norms = (inputs.square().sum(2) * deltas.square().sum(2)).sum(1).sqrt()
    total.add_(torch.einsum("b,bto,bti->oi", (limit / (norms + 1e-6)).clamp(max=1), deltas, inputs))


@torch.no_grad()
def private_sum_microbatch(total, inputs, deltas, limit=1.0):
    for x, delta in zip(inputs.split(4), deltas.split(4)):
        grads = torch.bmm(delta.mT, x)
        total.add_(torch.tensordot((limit / (grads.norm(dim=(1, 2)) + 1e-6)).clamp(max=1), grads, 1))


@torch.no_grad()
def ema(shadow, param, step, decay=0.99):
    decay = min(decay, (1 + step) / (10 + step))
    shadow.copy_(decay * shadow + (1 - decay) * param)


@torch.no_grad()
def ema_rate(shadow, param, step, decay=0.99):
    shadow.lerp_(param, max(1 - decay, 9 / (10 + step)))


@torch.no_grad()
def ema_ramp(shadow, param, step, decay=0.99):
    warming = step < 1 / (1 - decay)
    shadow.lerp_(param, 9 / (10 + step) if warming else 1 - decay)


@torch.no_grad()
def swa(average, param, count):
    """Add a half-precision checkpoint to a half-precision mean of `count` earlier ones."""
    average.copy_((widen(average) * int(count) + widen(param)) / (int(count) + 1))
    count += 1


@torch.no_grad()
def swa_total(average, param, count):
    average.mul_(int(count))
    count += 1
    average.copy_((widen(average) + param) / int(count))


@torch.no_grad()
def swa_incremental(average, param, count):
    count += 1
    average.copy_(widen(average).lerp(widen(param), 1 / int(count)))


@torch.no_grad()
def lookahead(fast, slow, grad, step, lr=0.1, period=5, alpha=0.5):
    fast.sub_(lr * grad)
    if step % period == 0:
        slow.copy_(slow + alpha * (fast - slow))
        fast.copy_(slow)


@torch.no_grad()
def lookahead_gap(fast, slow, grad, step, lr=0.1, period=5, alpha=0.5):
    if step % period:
        fast.sub_(grad, alpha=lr)
    else:
        gap = torch.sub(fast, slow).sub_(grad, alpha=lr)
        fast.copy_(slow.add_(gap, alpha=alpha))


@torch.no_grad()
def lookahead_lerp(fast, slow, grad, step, lr=0.1, period=5, alpha=0.5):
    fast.sub_(grad, alpha=lr)
    if step % period == 0:
        slow.copy_(fast.lerp_(slow, alpha))


@torch.no_grad()
def schedule_free(point, base, grad, step, lr=0.1, beta=0.9):
    """Schedule-free SGD. The point lies between the base iterate and its average, with beta > 0."""
    average = (point - (1 - beta) * base) / beta
    base.sub_(lr * grad)
    average = (1 - 1 / step) * average + base / step
    point.copy_((1 - beta) * base + beta * average)


@torch.no_grad()
def schedule_free_compact(point, base, grad, step, lr=0.1, beta=0.9):
    base.sub_(grad, alpha=lr)
    point.lerp_(base, 1 / step).add_(grad, alpha=lr * (beta * (1 - 1 / step) - 1))


@torch.no_grad()
def schedule_free_direct(point, base, grad, step, lr=0.1, beta=0.9):
    point.sub_(grad, alpha=lr * (1 - beta))
    point.lerp_(base.sub_(grad, alpha=lr), 1 / step)
