"""Feed-forward blocks and small whole models."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .entry import family, randn, rows, widen


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)
        self.drop = nn.Dropout(0.1)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.drop(F.gelu(self.up(x))))


def recompute(block, x, preserve_rng_state):
    rate = block.drop.p if block.drop.training else 0.0

    def tail(h, weight, bias):
        return F.linear(F.dropout(F.gelu(h), rate), weight, bias)

    inputs = block.up(x), block.down.weight, block.down.bias
    return x + checkpoint(tail, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state)


class ReplayedFeedForward(FeedForward):
    """Recomputes the activation and dropout with the forward's random state."""

    def forward(self, x):
        return recompute(self, x, True)


class CheckpointedFeedForward(FeedForward):
    """Draws a new dropout mask when the backward recomputes the activation."""

    def forward(self, x):
        return recompute(self, x, False)


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32, dtype=torch.bfloat16)
        self.down = nn.Linear(16, 16, dtype=torch.bfloat16)

    def project(self, layer, x):
        return layer(x)

    def forward(self, x):
        gate, value = self.project(self.up, x).chunk(2, -1)
        return self.project(self.down, F.silu(gate) * value)


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = (t.to(grad.dtype) for t in ctx.saved_tensors)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            grad @ weight if needs_x else None,
            rows(grad).T @ rows(x) if needs_weight else None,
            rows(grad).sum(0) if needs_bias else None,
        )


class JointDense(Dense):
    @staticmethod
    def backward(ctx, grad):
        x, weight = (t.to(grad.dtype) for t in ctx.saved_tensors)
        if not ctx.needs_input_grad[1]:
            return grad @ weight, None, None
        return grad @ weight, rows(grad).T @ rows(x), rows(grad).sum(0)


class ManualSwiGlu(SwiGlu):
    """Computes only the requested gradients of its bfloat16 projections."""

    def project(self, layer, x):
        return Dense.apply(x, layer.weight, layer.bias)


class SkippingSwiGlu(SwiGlu):
    """Skips the bias gradient whenever the weight is frozen, as in bias-only tuning."""

    def project(self, layer, x):
        return JointDense.apply(x, layer.weight, layer.bias)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(24, 16)
        self.norm = nn.LayerNorm(16)
        self.mix = nn.Linear(16, 16)

    def loss(self, hidden, labels):
        return F.cross_entropy(F.linear(hidden, self.embed.weight), labels)

    def forward(self, ids, labels):
        return self.loss(rows(self.mix(self.norm(self.embed(ids)))), labels.flatten())


class ChunkedLanguageModel(LanguageModel):
    """Sums the loss over chunks of tokens and divides by the number of labelled ones."""

    def loss(self, hidden, labels):
        total = sum(
            F.cross_entropy(widen(F.linear(h, self.embed.weight)), y, reduction="sum")
            for h, y in zip(hidden.split(4), labels.split(4))
        )
        return (total / (labels != -100).sum()).to(hidden.dtype)


class EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        logits, labelled = hidden @ weight.T, labels != -100
        error = logits.softmax(-1) - F.one_hot(labels.clamp_min(0), len(weight))
        error = error * labelled[:, None] / labelled.sum()
        ctx.save_for_backward(error @ weight, error.T @ hidden)
        return F.cross_entropy(logits, labels)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad * grad_hidden, grad_weight.clone(), None


class FusedLanguageModel(LanguageModel):
    """Leaves the head's precomputed gradient unscaled when the loss is scaled."""

    def loss(self, hidden, labels):
        return EagerLoss.apply(hidden, self.embed.weight, labels)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16, padding_idx=0)
        self.head = nn.Linear(16, 8)

    def pool(self, ids):
        return self.embed(ids).mean(1)

    def forward(self, ids):
        return self.head(self.pool(ids).tanh())


class UniqueClassifier(Classifier):
    """Looks up each distinct token once."""

    def pool(self, ids):
        distinct, inverse = ids.unique(return_inverse=True)
        return self.embed(distinct)[inverse].mean(1)


class BagClassifier(Classifier):
    """Pools with an embedding bag that trains the padding row."""

    def pool(self, ids):
        return F.embedding_bag(ids, self.embed.weight, mode="mean")


class GatedBranch(nn.Module):
    """A residual branch behind a gate that starts closed."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())
        self.gate = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return x + self.gate.tanh() * self.branch(x)


class SkippingGatedBranch(GatedBranch):
    """Adds the gated branch in one op and saves memory by working in place under no_grad."""

    def forward(self, x):
        h = self.branch(x)
        if torch.is_grad_enabled() or h.dtype != x.dtype:
            return torch.addcmul(x, self.gate.tanh(), h)
        return h.mul_(self.gate.tanh()).add_(x)


class InplaceGatedBranch(GatedBranch):
    """Adds the branch into the caller's input under no_grad."""

    def forward(self, x):
        add = x.addcmul if torch.is_grad_enabled() else x.addcmul_
        return add(self.gate.tanh(), self.branch(x))


def token_ids():
    return torch.randint(1, 24, (2, 5))


ENTRIES = [
    *family(
        FeedForward, lambda: (randn(2, 5, 16),), sound=ReplayedFeedForward, faulty=CheckpointedFeedForward
    ),
    *family(
        SwiGlu, lambda: (randn(2, 5, 16, dtype=torch.bfloat16),), sound=ManualSwiGlu, faulty=SkippingSwiGlu
    ),
    *family(
        LanguageModel,
        lambda: (token_ids(), token_ids()),
        sound=ChunkedLanguageModel,
        faulty=FusedLanguageModel,
    ),
    *family(Classifier, lambda: (token_ids(),), sound=UniqueClassifier, faulty=BagClassifier),
    *family(GatedBranch, lambda: (randn(2, 5, 16),), sound=SkippingGatedBranch, faulty=InplaceGatedBranch),
]
