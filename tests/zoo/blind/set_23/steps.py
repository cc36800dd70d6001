"""Optimizer steps, clipping, averaging and loss scaling."""

import torch

from .entry import FAULTY, SOUND, step


def tensors():
    return [torch.randn(4, 3), torch.randn(5)]


def adam_example():
    state = {"m": torch.zeros(4, 3), "v": torch.zeros(4, 3), "step": 0}
    return (torch.randn(4, 3), torch.randn(4, 3), state), {"lr": 0.01, "decay": 0.0, "eps": 1e-8}


def moments(g, state):
    state["step"] += 1
    state["m"].mul_(0.9).add_(g, alpha=0.1)
    state["v"].mul_(0.999).addcmul_(g, g, value=0.001)
    return 1 - 0.9 ** state["step"], 1 - 0.999 ** state["step"]


def adamw(p, g, state, lr, decay, eps):
    c1, c2 = moments(g, state)
    p.copy_(p * (1 - lr * decay) - lr * (state["m"] / c1) / ((state["v"] / c2).sqrt() + eps))


@step("folded_adamw", FAULTY, adamw, adam_example, "Epsilon is not rescaled with the folded correction.")
def folded_adamw(p, g, state, lr, decay, eps):
    c1, c2 = moments(g, state)
    p.mul_(1 - lr * decay).addcdiv_(state["m"], state["v"].sqrt() + eps, value=-lr * c2**0.5 / c1)


@step("compact_adamw", FAULTY, adamw, adam_example, "Weight decay uses the bias-corrected step size.")
def compact_adamw(p, g, state, lr, decay, eps):
    c1, c2 = moments(g, state)
    lr = lr / c1
    p.mul_(1 - lr * decay).addcdiv_(state["m"], (state["v"] / c2).sqrt() + eps, value=-lr)


@step("scalar_adamw", SOUND, adamw, adam_example, "Folds the correction into the step size and epsilon.")
def scalar_adamw(p, g, state, lr, decay, eps):
    c1, c2 = moments(g, state)
    root = c2**0.5
    p.mul_(1 - lr * decay).addcdiv_(state["m"], state["v"].sqrt() + eps * root, value=-lr * root / c1)


def sgd_example():
    return (tensors(), tensors(), {}), {"lr": 0.1, "momentum": 0.9, "nesterov": False}


def sgd(params, grads, state, lr, momentum, nesterov):
    for i, (p, g) in enumerate(zip(params, grads)):
        if g is not None:
            state[i] = momentum * state[i] + g if i in state else g.clone()
            p.sub_(lr * (g + momentum * state[i] if nesterov else state[i]))


@step("lazy_sgd", FAULTY, sgd, sgd_example, "The first momentum buffer aliases the gradient.")
def lazy_sgd(params, grads, state, lr, momentum, nesterov):
    for i, (p, g) in enumerate(zip(params, grads)):
        if g is not None:
            state[i] = state[i].mul_(momentum).add_(g) if i in state else g.detach()
            p.sub_(g.add(state[i], alpha=momentum) if nesterov else state[i], alpha=lr)


@step("filtered_sgd", FAULTY, sgd, sgd_example, "Dropping None gradients shifts the state's indices.")
def filtered_sgd(params, grads, state, lr, momentum, nesterov):
    live = [(p, g) for p, g in zip(params, grads) if g is not None]
    sgd([p for p, _ in live], [g for _, g in live], state, lr, momentum, nesterov)


@step("inplace_sgd", SOUND, sgd, sgd_example, "Zero-initialised buffers, updated in place.")
def inplace_sgd(params, grads, state, lr, momentum, nesterov):
    for i, (p, g) in enumerate(zip(params, grads)):
        if g is not None:
            buffer = state.setdefault(i, torch.zeros_like(g)).mul_(momentum).add_(g)
            p.sub_(g.add(buffer, alpha=momentum) if nesterov else buffer, alpha=lr)


def clip_example():
    return (tensors(),), {"limit": 1.0}


def clip(grads, limit):
    norm = sum(g.double().square().sum() for g in grads).sqrt()
    return [g * (limit / (norm + 1e-6)).clamp(max=1).item() for g in grads]


@step("foreach_clip", FAULTY, clip, clip_example, "Gradients below the limit are scaled up to it.")
def foreach_clip(grads, limit):
    norm = torch.stack(torch._foreach_norm(grads)).norm().item()
    return list(torch._foreach_mul(grads, limit / (norm + 1e-6)))


@step("nested_norm_clip", SOUND, clip, clip_example, "The global norm is the norm of per-tensor norms.")
def nested_norm_clip(grads, limit):
    norm = torch.stack([g.double().norm() for g in grads]).norm()
    return list(torch._foreach_mul(grads, (limit / (norm + 1e-6)).clamp(max=1).item()))


def ema_example():
    return (tensors(), tensors()), {"decay": 0.99, "count": 1000}


def ema(shadow, params, decay, count):
    decay = min(decay, (1 + count) / (10 + count))
    for s, p in zip(shadow, params):
        s.copy_(decay * s + (1 - decay) * p)


@step("flat_ema", FAULTY, ema, ema_example, "reshape copies a non-contiguous shadow; the update is lost.")
def flat_ema(shadow, params, decay, count):
    ema([s.reshape(-1) for s in shadow], [p.reshape(-1) for p in params], decay, count)


@step("lerp_ema", SOUND, ema, ema_example, "The same average as an interpolation.")
def lerp_ema(shadow, params, decay, count):
    for s, p in zip(shadow, params):
        s.lerp_(p.to(s), max(1 - decay, 9 / (10 + count)))


def scaler_example():
    return (tensors(),), {"scale": 1024.0, "streak": 3, "interval": 2000}


def rescale(finite, scale, streak, interval):
    if not finite:
        return scale / 2, 0
    return (scale * 2, 0) if streak + 1 >= interval else (scale, streak + 1)


def unscale(grads, scale, streak, interval):
    finite = all(g.isfinite().all() for g in grads)
    return [g / scale for g in grads], *rescale(finite, scale, streak, interval)


@step("peak_unscale", FAULTY, unscale, scaler_example, "The overflow check sees infinities but not NaN.")
def peak_unscale(grads, scale, streak, interval):
    finite = not any(g.abs().max() == torch.inf for g in grads)
    return [g / scale for g in grads], *rescale(finite, scale, streak, interval)


@step("growing_unscale", FAULTY, unscale, scaler_example, "A growth step divides by the new scale.")
def growing_unscale(grads, scale, streak, interval):
    finite = all(g.isfinite().all() for g in grads)
    new, streak = rescale(finite, scale, streak, interval)
    return [g / (new if finite else scale) for g in grads], new, streak


@step("probe_unscale", SOUND, unscale, scaler_example, "0 * g sums to zero exactly when g is finite.")
def probe_unscale(grads, scale, streak, interval):
    finite = sum((g * 0).sum() for g in grads) == 0
    return list(torch._foreach_div(grads, scale)), *rescale(finite, scale, streak, interval)


def slot_example():
    return (torch.randn(4, 4), torch.randn(4, 4), torch.zeros(4, 4)), {"lr": 0.01}


def lars(p, g, m, lr):
    trust = p.norm() / g.norm() if p.norm() > 0 and g.norm() > 0 else 1.0
    m = 0.9 * m + trust * g
    return p - lr * m, m


@step("branchless_lars", FAULTY, lars, slot_example, "A zero-initialised parameter never moves.")
def branchless_lars(p, g, m, lr):
    m = 0.9 * m + p.norm() / g.norm().clamp_min(1e-30) * g
    return p - lr * m, m


@step("selected_lars", SOUND, lars, slot_example, "where discards the 0/0 of the unused branch.")
def selected_lars(p, g, m, lr):
    a, b = p.norm(), g.norm()
    m = torch.addcmul(0.9 * m, g, torch.where((a > 0) & (b > 0), a / b, 1.0))
    return p.add(m, alpha=-lr), m


def lion(p, g, m, lr):
    return p - lr * (0.9 * m + 0.1 * g).sign(), 0.99 * m + 0.01 * g


@step("single_pass_lion", FAULTY, lion, slot_example, "Takes the sign after updating the momentum.")
def single_pass_lion(p, g, m, lr):
    m = m.lerp(g, 0.01)
    return p - lr * m.lerp(g, 0.1).sign(), m


@step("fused_lion", SOUND, lion, slot_example, "In-place work touches temporaries only.")
def fused_lion(p, g, m, lr):
    return p.add((0.9 * m).add_(0.1 * g).sign_(), alpha=-lr), m.lerp(g, 0.01)


def adagrad(p, g, total, lr):
    total.add_(g * g)
    p.sub_(lr * g / (total.sqrt() + 1e-10))


@step("rsqrt_adagrad", FAULTY, adagrad, slot_example, "No epsilon: an entry with no gradient yet turns NaN.")
def rsqrt_adagrad(p, g, total, lr):
    p.addcmul_(g, total.addcmul_(g, g).rsqrt(), value=-lr)


@step("masked_adagrad", SOUND, adagrad, slot_example, "Skips zero gradients; sums of squares are >= 0.")
def masked_adagrad(p, g, total, lr):
    live = g != 0
    total[live] += g[live].square()
    p[live] -= lr * g[live] / (total[live].sqrt() + 1e-10)


def muon(p, g, m, lr):
    m = 0.95 * m + g
    x = m / (m.norm() + 1e-7)
    for _ in range(5):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return p - lr * max(1, p.shape[0] / p.shape[1]) ** 0.5 * x, m


@step("wide_muon", FAULTY, muon, slot_example, "The aspect ratio is read after transposing tall matrices.")
def wide_muon(p, g, m, lr):
    if p.shape[0] > p.shape[1]:
        return tuple(t.T for t in muon(p.T, g.T, m.T, lr))
    return muon(p, g, m, lr)


@step("gram_muon", SOUND, muon, slot_example, "Uses the smaller Gram matrix; refuses non-matrices.")
def gram_muon(p, g, m, lr):
    if p.ndim != 2:
        raise ValueError("Muon updates matrices only")
    m = g.add(m, alpha=0.95)
    x = m / (m.norm() + 1e-7)
    for _ in range(5):
        x = 1.5 * x - 0.5 * (x @ (x.T @ x) if len(x) > x.shape[1] else x @ x.T @ x)
    return p - lr * max(1, p.shape[0] / p.shape[1]) ** 0.5 * x, m


def adamax_example():
    return (*slot_example()[0], torch.zeros(4, 4)), {"lr": 0.01, "count": 1}


def adamax(p, g, m, u, lr, count):
    m, u = 0.9 * m + 0.1 * g, torch.maximum(0.999 * u, g.abs() + 1e-8)
    return p - lr / (1 - 0.9**count) * m / u, m, u


@step("clamped_adamax", FAULTY, adamax, adamax_example, "The infinity norm never decays.")
def clamped_adamax(p, g, m, u, lr, count):
    m, u = m.lerp(g, 0.1), u.clamp(min=g.abs() + 1e-8)
    return p.addcdiv(m, u, value=-lr / (1 - 0.9**count)), m, u


@step("promoted_adamax", SOUND, adamax, adamax_example, "Computes in float64 and rounds once.")
def promoted_adamax(p, g, m, u, lr, count):
    new = adamax(p.double(), g.double(), m.double(), u.double(), lr, count)
    return tuple(a.to(b) for a, b in zip(new, (p, m, u)))


def rmsprop(p, g, v, lr):
    v = 0.99 * v + 0.01 * g * g
    return p - lr * g / (v.sqrt() + 1e-8), v


@step("sharded_rmsprop", SOUND, rmsprop, slot_example, "Updates uneven flat shards and joins them.")
def sharded_rmsprop(p, g, v, lr):
    shards = [rmsprop(*s, lr) for s in zip(*(t.reshape(-1).tensor_split(3) for t in (p, g, v)))]
    return tuple(torch.cat(parts).view(p.shape) for parts in zip(*shards))


def swa(average, params, count):
    return [(a * count + p) / (count + 1) for a, p in zip(average, params)]


def swa_example():
    return (tensors(), tensors()), {"count": 3}


@step("incremental_swa", SOUND, swa, swa_example, "The incremental form of the running mean.")
def incremental_swa(average, params, count):
    return [a.lerp(p, 1 / (count + 1)) for a, p in zip(average, params)]


def accumulate(total, grads, count):
    for t, g in zip(total, grads):
        t.add_(g / count)


@step("foreach_accumulate", SOUND, accumulate, swa_example, "Multiplies by the reciprocal of the count.")
def foreach_accumulate(total, grads, count):
    torch._foreach_add_(total, grads, alpha=1 / count)
