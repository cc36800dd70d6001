"""Losses and sampling distributions."""

import torch
import torch.nn.functional as F

from .common import INF, fused, leaf, pair, positions, row_sum


@pair("The backward divides by all rows, including ignored ones.", "Hand-written softmax-minus-target rule.")
def cross_entropy(bug, n=8, d=11):
    def ref(x, target, ignore_index=-100):
        count = (target != ignore_index).sum().clamp(min=1)
        return F.cross_entropy(x, target, ignore_index=ignore_index, reduction="sum") / count

    def fn(x, target, ignore_index=-100):
        def backward(g, _, x, t):
            keep = (t != ignore_index)[:, None]
            dx = torch.where(keep, x.softmax(-1) - (positions(x, 1) == t[:, None]).to(x), 0)
            return g * dx / (len(x) if bug else keep.sum().clamp(min=1)), None

        return fused(lambda x, t: ref(x, t, ignore_index), backward, x, target)

    return fn, ref, (leaf(n, d), torch.randint(d, (n,))), {}


@pair("Averages chunk means, so a short last chunk is overweighted.", "Never holds all logits at once.")
def linear_loss(bug, n=16, d=8):
    def ref(x, weight, target, chunk=8):
        return F.cross_entropy(x @ weight.T, target)

    def fn(x, weight, target, chunk=8):
        parts = [
            F.cross_entropy(a @ weight.T, t, reduction="none")
            for a, t in zip(x.split(chunk), target.split(chunk))
        ]
        if bug:
            return torch.stack([p.mean() for p in parts]).mean()
        return sum(p.sum() for p in parts) / (target != -100).sum()

    return fn, ref, (leaf(n, d), leaf(11, d), torch.randint(11, (n,))), {}


@pair("Exact zeros in the target give 0 * log 0 = NaN.", "Splits KL into entropy and cross-entropy.")
def distillation(bug, n=8, d=10):
    def ref(x, probs, temperature=1.0):
        return F.kl_div((x / temperature).log_softmax(-1), probs, reduction="batchmean")

    def fn(x, probs, temperature=1.0):
        entropy = probs * probs.log() if bug else torch.xlogy(probs, probs)
        return (row_sum(entropy) - row_sum(probs * (x / temperature).log_softmax(-1))).sum() / len(x)

    return fn, ref, (leaf(n, d), torch.randn(n, d).softmax(-1)), {}


@pair("Treats targets as binary, which is wrong for soft labels.", "Uses two log-sigmoids.")
def binary_loss(bug, n=8, d=5):
    def ref(x, target, pos_weight=None):
        return F.binary_cross_entropy_with_logits(x, target, pos_weight=pos_weight)

    def fn(x, target, pos_weight=None):
        a, b = F.logsigmoid(x) * (1 if pos_weight is None else pos_weight), F.logsigmoid(-x)
        return -(torch.where(target > 0.5, a, b) if bug else target * a + (1 - target) * b).mean()

    return fn, ref, (leaf(n, d), torch.randint(2, (n, d)).float()), {}


@pair("The target's gradient is dropped when it requires one.", "Writes Huber loss through a clamp.")
def huber(bug, n=8, d=5):
    def ref(x, target, delta=1.0):
        return F.huber_loss(x, target, delta=delta)

    def fn(x, target, delta=1.0):
        def forward(x, t):
            c = (x - t).clamp(-delta, delta)
            return (c * (x - t - c / 2)).mean()

        def backward(g, _, x, t):
            dx = g * (x - t).clamp(-delta, delta) / x.numel()
            return dx, None if bug else -dx

        return fused(forward, backward, *torch.broadcast_tensors(x, target))

    return fn, ref, (leaf(n, d), torch.randn(n, d)), {}


@pair("The backward ignores the upstream gradient, so loss scaling is lost.", "Analytic Poisson gradient.")
def poisson_loss(bug, n=8, d=5):
    def ref(x, counts, mean=True):
        return F.poisson_nll_loss(x, counts, reduction="mean" if mean else "sum")

    def fn(x, counts, mean=True):
        def backward(g, _, x, t):
            g = (1 if bug else g) / (x.numel() if mean else 1)
            return g * (x.exp() - t), -g * x

        return fused(lambda x, t: ref(x, t, mean), backward, *torch.broadcast_tensors(x, counts))

    return fn, ref, (leaf(n, d), torch.randint(5, (n, d)).float()), {}


@pair("The min-p cutoff is applied before the temperature.", "Applies the min-p cutoff in log space.")
def min_p(bug, n=4, d=20):
    def ref(x, cutoff=0.1, temperature=1.0):
        p = (x / temperature).softmax(-1)
        p = p * (p >= cutoff * p.amax(-1, keepdim=True))
        return p / row_sum(p)

    def fn(x, cutoff=0.1, temperature=1.0):
        z = x if bug else x / temperature
        drop = z - z.amax(-1, keepdim=True) < z.new_tensor(cutoff).log()
        return (x / temperature).masked_fill(drop, -INF).softmax(-1)

    return fn, ref, (torch.randn(n, d),), {}


@pair("The penalty is applied once per occurrence of a token.", "Duplicate scatter indices write one value.")
def repetition_penalty(bug, n=3, d=20):
    def ref(x, history, penalty=1.25):
        seen = (history[..., None] == positions(x, -1)).any(-2)
        return torch.where(seen, torch.where(x > 0, x / penalty, x * penalty), x)

    def fn(x, history, penalty=1.25):
        factor = torch.where(x.gather(1, history) > 0, x.new_tensor(1 / penalty), x.new_tensor(penalty))
        ones = torch.ones_like(x)
        if bug:
            return x * ones.scatter_reduce(1, history, factor, "prod")
        return x * ones.scatter(1, history, factor)

    return fn, ref, (torch.randn(n, d), torch.rand(n, d).argsort(-1)[:, :4].clone()), {}
