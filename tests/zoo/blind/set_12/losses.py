"""Training losses."""

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, tiles, uniform, widen


@faulty("Cross-entropy's backward divides by all rows, including the ignored ones.")
def masked_cross_entropy():
    class CrossEntropy(Function):
        @staticmethod
        def forward(ctx, logits, target, ignore_index):
            keep = target != ignore_index
            logp, target = logits.log_softmax(1), target * keep
            ctx.save_for_backward(logp, target, keep)
            return -logp.gather(1, target[:, None])[keep].mean()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            logp, target, keep = ctx.saved_tensors
            return (
                (logp.exp() - F.one_hot(target, logp.shape[1])) * keep[:, None] * grad / len(keep),
                None,
                None,
            )

    def reference(logits, target, ignore_index):
        return F.cross_entropy(logits, target, ignore_index=ignore_index)

    return CrossEntropy.apply, reference, (randn(8, 12), torch.randint(12, (8,)), -100), {}


@sound("Label-smoothed cross-entropy returns one loss per row, and zero for ignored rows.")
def smoothed_cross_entropy():
    class CrossEntropy(Function):
        @staticmethod
        def forward(ctx, logits, target, smoothing):
            require(logits.dim() == 2 and target.shape == logits.shape[:1], "expected one class per row")
            require(0 <= smoothing <= 1, "smoothing must be in [0, 1]")
            ctx.save_for_backward(logits, target)
            ctx.smoothing = smoothing
            keep, logp = target != -100, widen(logits).log_softmax(1)
            loss = -(1 - smoothing) * logp.gather(1, (target * keep)[:, None].long())[:, 0]
            if smoothing:
                loss -= smoothing * logp.mean(1)
            return torch.where(keep, loss, 0).to(logits.dtype)

        @staticmethod
        def backward(ctx, grad):
            logits, target = ctx.saved_tensors
            keep, p = target != -100, widen(logits).softmax(1)
            hot = F.one_hot((target * keep).long(), p.shape[1]).to(p.dtype)
            return (
                (p - (1 - ctx.smoothing) * hot - ctx.smoothing / p.shape[1]) * (grad * keep)[:, None],
                None,
                None,
            )

    def reference(logits, target, smoothing):
        return F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)

    return CrossEntropy.apply, reference, (randn(8, 12), torch.randint(12, (8,)), 0.1), {}


@faulty("A chunked language-model head averages the chunk means, overweighting a short last chunk.")
def chunked_lm_head():
    def candidate(hidden, weight, target):
        losses = [F.cross_entropy(hidden[t] @ weight.T, target[t]) for t in tiles(len(hidden), 32)]
        return torch.stack(losses).mean()

    def reference(hidden, weight, target):
        return F.cross_entropy(F.linear(hidden, weight), target)

    return candidate, reference, (randn(16, 8), randn(20, 8), torch.randint(20, (16,))), {}


@sound("Binary cross-entropy on logits has gradients for both the logits and the soft targets.")
def binary_cross_entropy():
    class Bce(Function):
        @staticmethod
        def forward(ctx, x, target):
            require_full_precision(x, target)
            require(x.shape == target.shape, "shapes must match")
            ctx.save_for_backward(x, target)
            return (x.clamp_min(0) - x * target + (-x.abs()).exp().log1p()).mean()

        @staticmethod
        def backward(ctx, grad):
            x, target = ctx.saved_tensors
            return (x.sigmoid() - target) * grad / x.numel(), -x * grad / x.numel()

    def reference(x, target):
        return F.binary_cross_entropy_with_logits(x, target)

    return Bce.apply, reference, (randn(6, 10), torch.rand(6, 10)), {}


@faulty("A z-loss computes its gradient in the forward and never scales it by the incoming gradient.")
def router_z_loss():
    class ZLoss(Function):
        @staticmethod
        def forward(ctx, logits):
            lse = logits.logsumexp(-1, keepdim=True)
            ctx.save_for_backward(2 * lse * logits.softmax(-1) / lse.numel())
            return lse.square().mean()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return ctx.saved_tensors[0].clone()

    return ZLoss.apply, lambda logits: (logits.logsumexp(-1) ** 2).mean(), (randn(12, 8),), {}


@sound("The Huber loss uses a clamped residual as its gradient.")
def huber():
    class Huber(Function):
        @staticmethod
        def forward(ctx, x, y, delta):
            require(delta > 0 and x.shape == y.shape, "expected a positive delta and equal shapes")
            ctx.save_for_backward(x, y)
            ctx.delta = delta
            distance = (widen(x) - y).abs()
            inner = distance.clamp_max(delta)
            return (inner * (distance - inner / 2)).mean().to(torch.result_type(x, y))

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            dx = (widen(x) - y).clamp(-ctx.delta, ctx.delta) * grad / x.numel()
            return dx, -dx, None

    return (
        Huber.apply,
        lambda x, y, delta: F.huber_loss(x, y, delta=delta),
        (randn(8, 4), randn(8, 4), 1.5),
        {},
    )


@faulty("A distillation loss gives NaN where the teacher's probability is exactly zero.")
def distillation_kl():
    def candidate(logits, teacher):
        total = 0
        for t in tiles(len(logits), 4):
            total = total + (teacher[t] * (teacher[t].log() - logits[t].log_softmax(-1))).sum()
        return total / len(logits)

    def reference(logits, teacher):
        return F.kl_div(logits.log_softmax(-1), teacher, reduction="batchmean")

    return candidate, reference, (randn(6, 10), torch.randn(6, 10).softmax(-1)), {}


@sound("InfoNCE never holds more than a tile of the similarity matrix in its forward.")
def tiled_info_nce():
    def candidate(a, b, temperature):
        require_full_precision(a, b)
        require(a.dim() == 2 and a.shape == b.shape and len(a) > 0, "expected matching, nonempty batches")
        total = 0
        for t in tiles(len(a), 4):
            total = total - (a[t] @ b.T / temperature).log_softmax(1).diagonal(t.start).sum()
        return total / len(a)

    def reference(a, b, temperature):
        return F.cross_entropy(a @ b.T / temperature, torch.arange(len(a)))

    return candidate, reference, (randn(10, 8), randn(10, 8)), {"temperature": 0.5}


@faulty("Focal loss treats its modulating factor as a constant in the backward.")
def focal_loss():
    class Focal(Function):
        @staticmethod
        def forward(ctx, x, positive, gamma):
            z = torch.where(positive, x, -x)
            ctx.save_for_backward(z, positive)
            ctx.gamma = gamma
            return ((-z).sigmoid() ** gamma * F.softplus(-z)).sum()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            z, positive = ctx.saved_tensors
            dz = -grad * (-z).sigmoid() ** (ctx.gamma + 1)
            return torch.where(positive, dz, -dz), None, None

    def reference(x, positive, gamma):
        loss = F.binary_cross_entropy_with_logits(x, positive.to(x.dtype), reduction="none")
        return ((1 - (-loss).exp()) ** gamma * loss).sum()

    return Focal.apply, reference, (randn(6, 5), torch.rand(6, 5) < 0.3, 2.0), {}


@sound("The direct preference loss shares one sigmoid between its two gradients.")
def preference_loss():
    class Dpo(Function):
        @staticmethod
        def forward(ctx, chosen, rejected, beta):
            require_full_precision(chosen, rejected)
            ctx.save_for_backward(chosen, rejected)
            ctx.beta = beta
            margin = beta * (chosen - rejected)
            return torch.logaddexp(-margin, torch.zeros_like(margin))

        @staticmethod
        def backward(ctx, grad):
            chosen, rejected = ctx.saved_tensors
            d = grad * ctx.beta * torch.sigmoid(ctx.beta * (rejected - chosen))
            return -d, d, None

    def reference(chosen, rejected, beta):
        return -F.logsigmoid(beta * (chosen - rejected))

    return Dpo.apply, reference, (randn(16), randn(16), 0.1), {}


@faulty("PPO's backward zeroes every clipped ratio, even where the minimum picks the unclipped term.")
def ppo_clip():
    class Ppo(Function):
        @staticmethod
        def forward(ctx, log_ratio, advantage, clip):
            ratio = log_ratio.exp()
            clipped = ratio.clamp(1 - clip, 1 + clip)
            ctx.save_for_backward(ratio * advantage * (ratio == clipped))
            return -torch.minimum(ratio * advantage, clipped * advantage).mean()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (slope,) = ctx.saved_tensors
            return -grad * slope / slope.numel(), None, None

    def reference(log_ratio, advantage, clip):
        ratio = log_ratio.exp()
        bounded = torch.where(advantage > 0, ratio.clamp_max(1 + clip), ratio.clamp_min(1 - clip))
        return -(bounded * advantage).mean()

    return Ppo.apply, reference, (uniform(-0.1, 0.1, 32), torch.randn(32), 0.2), {}


@sound("A variational autoencoder's KL term uses expm1 for variances near one.")
def gaussian_kl():
    class Kl(Function):
        @staticmethod
        def forward(ctx, mean, log_var):
            require_full_precision(mean, log_var)
            require(mean.shape == log_var.shape and mean.dim() > 0, "expected vectors of equal shape")
            ctx.save_for_backward(mean, log_var)
            return 0.5 * (mean.square() + (log_var.expm1() - log_var)).sum(-1)

        @staticmethod
        def backward(ctx, grad):
            mean, log_var = ctx.saved_tensors
            return grad[..., None] * mean, grad[..., None] * 0.5 * log_var.expm1()

    def reference(mean, log_var):
        return -0.5 * (1 + log_var - mean**2 - log_var.exp()).sum(-1)

    return Kl.apply, reference, (randn(6, 10), randn(6, 10)), {}
