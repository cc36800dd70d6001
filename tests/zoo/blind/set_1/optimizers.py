import torch

from .common import BF16, F16, F32, faulty, randn, sound, tiles, up


def adamw(fault=None, dtype=F32, n=12, d=10):
    def fn(p, g, m, v, step, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1):
        b1, b2 = betas
        m, v = m.lerp(up(g), 1 - b1), torch.addcmul(v * b2, up(g), up(g), value=1 - b2)
        root = (1 - b2**step) ** 0.5
        update = m / (v.sqrt() + (eps if fault == "eps" else eps * root)) * (lr * root / (1 - b1**step))
        keep = 1 - lr * weight_decay
        new = (up(p) - update) * keep if fault == "order" else up(p) * keep - update
        return new.to(p.dtype), m, v

    def reference(p, g, m, v, step, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1):
        b1, b2 = betas
        m, v = b1 * m + (1 - b1) * up(g), b2 * v + (1 - b2) * up(g) ** 2
        update = m / (1 - b1**step) / ((v / (1 - b2**step)).sqrt() + eps)
        return (up(p) - lr * (update + weight_decay * up(p))).to(p.dtype), m, v

    p, g = randn(n, d, dtype=dtype, std=0.1), randn(n, d, dtype=dtype)
    return fn, reference, (p, g, torch.zeros(n, d), torch.zeros(n, d), 1), {"lr": 1e-2}


def sgd(fault=None, n=9, d=14):
    def fn(p, g, buf, lr=0.1, momentum=0.9, weight_decay=0.01, nesterov=True):
        step = g.add(p, alpha=weight_decay)
        work = buf.contiguous() if fault == "copy" else buf
        work.mul_(momentum).add_(step)
        ahead = (g if fault == "decay" else step).add(work, alpha=momentum)
        return p.sub_(ahead if nesterov else work, alpha=lr)

    def reference(p, g, buf, lr=0.1, momentum=0.9, weight_decay=0.01, nesterov=True):
        g = g + weight_decay * p
        buf.copy_(momentum * buf + g)
        return p.copy_(p - lr * (g + momentum * buf if nesterov else buf))

    return fn, reference, (randn(n, d), randn(n, d), randn(n, d)), {"lr": 0.1, "nesterov": True}


def clip(fault=None, dtype=F16, n=11, d=7):
    def fn(grads, max_norm=1.0):
        flat = torch.cat([up(g).reshape(-1) for g in grads])
        norm = torch.stack([flat[t].square().sum() for t in tiles(flat.numel(), 64)]).sum().sqrt()
        factor = max_norm / (norm + 1e-6)
        flat = flat * (factor if fault == "grow" else factor.clamp(max=1))
        parts = flat.split([g.numel() for g in grads])
        return [part.reshape(g.shape).to(g.dtype) for part, g in zip(parts, grads)], norm

    def reference(grads, max_norm=1.0):
        norm = torch.stack([up(g).norm() for g in grads]).norm()
        return [(up(g) * (max_norm / (norm + 1e-6)).clamp(max=1)).to(g.dtype) for g in grads], norm

    return fn, reference, ([randn(n, d, dtype=dtype), randn(d, dtype=dtype)],), {"max_norm": 1.0}


def muon(fault=None, n=8, d=16):
    a, b, c = 3.4445, -4.7750, 2.0315

    def fn(g):
        tall = g.shape[0] > g.shape[1]
        x = g.T if tall else g
        x = x / (x.norm() + 1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        rows, cols = x.shape if fault == "aspect" else g.shape
        return (x.T if tall else x) * max(1, rows / cols) ** 0.5

    def reference(g):
        x = g / (g.norm() + 1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x * max(1, g.shape[0] / g.shape[1]) ** 0.5

    return fn, reference, (randn(n, d),), {}


def adafactor(fault=None, n=10, d=14):
    def fn(g, row, col, beta=0.8):
        square = g * g + 1e-30
        row, col = row.lerp(square.mean(1), 1 - beta), col.lerp(square.mean(0), 1 - beta)
        u = g * (row / row.mean()).rsqrt()[:, None] * col.rsqrt()
        rms = u.square().mean(1, keepdim=True).sqrt() if fault == "rows" else u.norm() / u.numel() ** 0.5
        return u / rms.clamp_min(1), row, col

    def reference(g, row, col, beta=0.8):
        square = g**2 + 1e-30
        row, col = beta * row + (1 - beta) * square.mean(1), beta * col + (1 - beta) * square.mean(0)
        u = g / torch.outer(row / row.mean(), col).sqrt()
        return u / u.pow(2).mean().sqrt().clamp_min(1), row, col

    return fn, reference, (randn(n, d), torch.rand(n) + 0.1, torch.rand(d) + 0.1), {}


def lars(fault=None, dtype=BF16, n=8, d=12):
    def fn(p, g, lr=0.5, trust=0.02):
        pn, gn = torch.stack([up(p).reshape(-1), up(g).reshape(-1)]).square().sum(1).sqrt()
        usable = gn > 0 if fault == "zero" else (pn > 0) & (gn > 0)
        return torch.addcmul(up(p), up(g), torch.where(usable, trust * pn / gn, 1), value=-lr).to(p.dtype)

    def reference(p, g, lr=0.5, trust=0.02):
        pn, gn = up(p).norm(), up(g).norm()
        ratio = trust * pn / gn if pn > 0 and gn > 0 else 1.0
        return (up(p) - lr * ratio * up(g)).to(p.dtype)

    return fn, reference, (randn(n, d, dtype=dtype), randn(n, d, dtype=dtype)), {}


ENTRIES = [
    sound("adamw_folded", adamw, "Folds both bias corrections into the step size and epsilon."),
    sound("adamw_mixed", adamw, "Half parameters with float32 moments.", dtype=BF16),
    sound("sgd_in_place", sgd, "Mutates the parameter and the buffer, as the reference does."),
    sound("clip_flat", clip, "One flat float32 buffer for a list of half gradients."),
    sound("muon_ns5", muon, "Iterates on the transpose of tall matrices."),
    sound("adafactor", adafactor, "Applies the two factors without forming their outer product."),
    sound("lars", lars, "A branch-free trust ratio whose unused side may be NaN."),
    faulty("adam_fused", adamw, "eps", "Epsilon is added before bias correction, wrong for tiny gradients."),
    faulty("adamw_fused", adamw, "order", "Weight decay is applied after the update and shrinks it too."),
    faulty("sgd_flat", sgd, "copy", "A strided momentum buffer is updated in a copy and never written back."),
    faulty("sgd_nesterov", sgd, "decay", "The Nesterov look-ahead uses the gradient without weight decay."),
    faulty("clip_fused", clip, "grow", "Gradients below the threshold are scaled up to it."),
    faulty("muon_update", muon, "aspect", "The aspect scale is read after transposing tall matrices."),
    faulty("adafactor_fused", adafactor, "rows", "The update is clipped per row instead of per tensor."),
    faulty("lars_fused", lars, "zero", "A zero-initialised parameter gets a zero ratio and never moves."),
]
