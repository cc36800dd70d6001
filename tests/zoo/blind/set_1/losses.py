import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F16, F32, faulty, leaf, randn, sound, tiles, up


def linear_ce(fault=None, dtype=F32, n=24, d=12):
    class LinearCE(Function):
        @staticmethod
        def forward(ctx, x, w, target):
            xf, wf, valid = up(x), up(w), target != -100
            count = target.numel() if fault == "count" else valid.sum().clamp_min(1)
            loss, dx, dw = xf.new_zeros(()), torch.zeros_like(xf), torch.zeros_like(wf)
            for t in tiles(x.shape[0], 8):
                logp, ids = (xf[t] @ wf.T).log_softmax(-1), target[t].clamp_min(0)
                loss -= (logp.gather(1, ids[:, None])[:, 0] * valid[t]).sum()
                dz = (logp.exp() - F.one_hot(ids, w.shape[0])) * valid[t, None] / count
                dx[t] = dz @ wf
                dw += dz.T @ xf[t]
            ctx.save_for_backward(dx, dw)
            return loss / count

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            dx, dw = ctx.saved_tensors
            return dx * g, dw.clone() if fault == "upstream" else dw * g, None

    def fn(x, w, target):
        return LinearCE.apply(x, w, target)

    def reference(x, w, target):
        total = F.cross_entropy(up(x) @ up(w).T, target, reduction="sum")
        return total / (target != -100).sum().clamp_min(1)

    target = torch.randint(37, (n,))
    if fault is None:
        target[1::5] = -100
    return fn, reference, (leaf(n, d, dtype=dtype), leaf(37, d, dtype=dtype, std=0.3), target), {}


def smoothed_ce(fault=None, dtype=F32, n=9, d=50):
    class Smoothed(Function):
        @staticmethod
        def forward(ctx, logits, target, smoothing, z_loss):
            z = up(logits)
            m = z.amax(-1, keepdim=True)
            z = z - m
            log_total = sum(z[:, t].exp().sum(-1) for t in tiles(z.shape[1], 32)).log()
            lse = log_total + m[:, 0]
            ctx.save_for_backward((z - log_total[:, None]).exp(), lse, target)
            ctx.meta = smoothing, z_loss
            picked = z.gather(1, target[:, None])[:, 0]
            # Masked logits are -inf, so the uniform term is skipped when unused.
            uniform = smoothing * z.mean(-1) if smoothing else 0
            return log_total - (1 - smoothing) * picked - uniform + z_loss * lse**2

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            p, lse, target = ctx.saved_tensors
            smoothing, z_loss = ctx.meta
            dz = p * (1 + (1 if fault == "z" else 2) * z_loss * lse[:, None]) - smoothing / p.shape[1]
            dz = dz - (1 - smoothing) * F.one_hot(target, p.shape[1]).to(p.dtype)
            return dz * g[:, None], None, None, None

    def fn(logits, target, smoothing=0.0, z_loss=0.0):
        if (target < 0).any():
            raise ValueError("ignored targets are not supported")
        return Smoothed.apply(logits, target, smoothing, z_loss)

    def reference(logits, target, smoothing=0.0, z_loss=0.0):
        ce = F.cross_entropy(up(logits), target, label_smoothing=smoothing, reduction="none")
        return ce + z_loss * up(logits).logsumexp(-1) ** 2

    return (
        fn,
        reference,
        (leaf(n, d, dtype=dtype), torch.randint(d, (n,))),
        {"smoothing": 0.1, "z_loss": 1e-3},
    )


def distil(fault=None, dtype=BF16, n=8, d=30):
    class KL(Function):
        @staticmethod
        def forward(ctx, student, teacher, temperature):
            ls, lt = (up(student) / temperature).log_softmax(-1), (up(teacher) / temperature).log_softmax(-1)
            rows = (lt.exp() * (lt - ls)).sum(-1, keepdim=True)
            ctx.save_for_backward(ls, lt, rows)
            ctx.factor = (temperature**2 if fault == "temperature" else temperature) / rows.numel()
            return rows.mean() * temperature**2

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            ls, lt, rows = ctx.saved_tensors
            g = g * ctx.factor
            return g * (ls.exp() - lt.exp()), g * lt.exp() * (lt - ls - rows), None

    def fn(student, teacher, temperature=1.0):
        return KL.apply(student, teacher, temperature)

    def reference(student, teacher, temperature=1.0):
        ls, lt = (up(student) / temperature).log_softmax(-1), (up(teacher) / temperature).log_softmax(-1)
        return F.kl_div(ls, lt, reduction="none", log_target=True).sum(-1).mean() * temperature**2

    return fn, reference, (leaf(n, d, dtype=dtype), randn(n, d, dtype=dtype)), {"temperature": 2.0}


def focal(fault=None, n=14, d=5):
    class Focal(Function):
        @staticmethod
        def forward(ctx, logits, positive, gamma):
            z = torch.where(positive, logits, -logits)
            logp = F.logsigmoid(z)
            if fault == "saturate":
                logp = torch.where(positive, logits.sigmoid(), 1 - logits.sigmoid()).clamp_min(1e-8).log()
            weight = (gamma * F.logsigmoid(-z)).exp()
            ctx.save_for_backward(z, logp, weight, positive)
            ctx.gamma = gamma
            return -weight * logp

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            z, logp, weight, positive = ctx.saved_tensors
            dz = g * weight * (ctx.gamma * z.sigmoid() * logp - (-z).sigmoid())
            return torch.where(positive, dz, -dz), None, None

    def fn(logits, positive, gamma=2.0):
        return Focal.apply(logits, positive, gamma)

    def reference(logits, positive, gamma=2.0):
        ce = F.binary_cross_entropy_with_logits(logits, positive.to(logits.dtype), reduction="none")
        return torch.where(positive, -logits, logits).sigmoid() ** gamma * ce

    return fn, reference, (leaf(n, d), torch.rand(n, d) < 0.3), {}


def dice(fault=None, dtype=F16, n=12, d=12):
    def fn(logits, mask):
        p = (logits if fault == "half" else up(logits)).sigmoid().flatten(1)
        mask = mask.flatten(1)
        hit, size = torch.where(mask, p, 0).sum(1), (p + mask).sum(1)
        return (1 - (2 * hit + 1) / (size + 1)).to(logits.dtype)

    def reference(logits, mask):
        p = up(logits).sigmoid()
        score = (2 * (p * mask).sum((1, 2)) + 1) / (p.sum((1, 2)) + mask.sum((1, 2)) + 1)
        return (1 - score).to(logits.dtype)

    return fn, reference, (leaf(2, n, d, dtype=dtype), torch.rand(2, n, d) < 0.6), {}


def contrastive(fault=None, n=12, d=8):
    def fn(a, b, log_scale):
        a, b = F.normalize(a, dim=-1) * log_scale.exp(), F.normalize(b, dim=-1)
        total = 0
        for t in tiles(b.shape[0], 16):
            columns = torch.arange(t.stop - t.start) + (0 if fault == "offset" else t.start)
            z = a @ b[t].T
            total = total + F.softplus(torch.where(torch.arange(a.shape[0])[:, None] == columns, -z, z)).sum()
        return total / a.shape[0]

    def reference(a, b, log_scale):
        z = F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T * log_scale.exp()
        return -F.logsigmoid(z * (2 * torch.eye(*z.shape, dtype=z.dtype) - 1)).sum() / a.shape[0]

    return fn, reference, (leaf(n, d), leaf(n, d), torch.tensor(2.3, requires_grad=True)), {}


ENTRIES = [
    sound("linear_ce", linear_ce, "Gradients are made chunk by chunk in forward and scaled in backward."),
    sound("linear_ce_bf16", linear_ce, "Half inputs, float32 loss and ignored labels.", dtype=BF16, n=19),
    sound("smoothed_ce", smoothed_ce, "Label smoothing and z-loss fused over vocabulary tiles."),
    sound("distil_kl", distil, "Closed-form gradients for student and teacher under a temperature."),
    sound("focal_logspace", focal, "The modulating factor is taken in log space."),
    sound("dice_f16", dice, "Merges two reductions and widens them to float32."),
    sound("siglip_tiled", contrastive, "Column tiles locate the positives by their global index."),
    faulty("lm_head_ce", linear_ce, "count", "The mean's denominator counts ignored labels."),
    faulty("chunked_ce", linear_ce, "upstream", "The weight gradient ignores the incoming gradient."),
    faulty("ce_z_loss", smoothed_ce, "z", "The z-loss gradient lacks its factor of two."),
    faulty("kd_loss", distil, "temperature", "Backward forgets the inner division by the temperature."),
    faulty("focal_fused", focal, "saturate", "A clamped log of the sigmoid caps confident mistakes."),
    faulty("soft_dice", dice, "half", "Pixel sums are held in float16 and overflow on full-size images."),
    faulty("siglip_blocks", contrastive, "offset", "Tiles after the first put positives in the wrong rows."),
]
