"""Loss heads."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .common import first_order_only, upcast
from .entry import FAULTY, SOUND, activations, module

IGNORE = -100


class Head(nn.Module):
    def __init__(self, width=16, classes=24):
        super().__init__()
        self.head = nn.Linear(width, classes)


class CrossEntropyHead(Head):
    def forward(self, x, target):
        return F.cross_entropy(self.head(x), target, ignore_index=IGNORE)


def summed_loss(x, weight, bias, target):
    return F.cross_entropy(upcast(F.linear(x, weight, bias)), target, reduction="sum")


class CheckpointedHead(Head):
    def forward(self, x, target):
        if x.dim() != 2 or target.dim() != 1:
            raise ValueError("Expected a matrix of features and a vector of class indices.")
        total = sum(
            checkpoint(summed_loss, part, self.head.weight, self.head.bias, labels, use_reentrant=False)
            for part, labels in zip(x.split(4), target.split(4), strict=True)
        )
        return (total / (target != IGNORE).sum()).to(x.dtype)


class ChunkedHead(Head):
    def forward(self, x, target):
        chunks = zip(x.split(32), target.split(32), strict=True)
        return torch.stack([F.cross_entropy(self.head(part), labels) for part, labels in chunks]).mean()


def loss_and_residual(logits, target):
    """Return the summed cross-entropy, its gradient and the number of targets that count."""
    if logits.dim() != 2 or target.dim() != 1:
        raise ValueError("Expected a matrix of logits and a vector of class indices.")
    valid = target != IGNORE
    index = (target.long() * valid)[:, None]
    log_probs = upcast(logits).log_softmax(-1)
    loss = -log_probs.gather(1, index)[valid].sum()
    residual = log_probs.exp().scatter_add_(1, index, log_probs.new_full(index.shape, -1))
    return loss, residual * valid[:, None], valid.sum()


class EagerGradientLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, target):
        loss, residual, count = loss_and_residual(F.linear(x, weight, bias), target)
        residual /= count.clamp_min(1)
        ctx.save_for_backward(residual @ upcast(weight), residual.T @ upcast(x), residual.sum(0))
        return (loss / count).to(x.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        return *ctx.saved_tensors, None


class FusedLinearHead(Head):
    def forward(self, x, target):
        return EagerGradientLoss.apply(x, self.head.weight, self.head.bias, target)


class ResidualLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        loss, residual, count = loss_and_residual(logits, target)
        ctx.save_for_backward(residual / count.clamp_min(1))
        return (loss / count).to(logits.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad, None


class ResidualHead(Head):
    def forward(self, x, target):
        return ResidualLoss.apply(self.head(x), target)


class TokenMeanLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        loss, residual, count = loss_and_residual(logits, target)
        ctx.save_for_backward(residual)
        return (loss / count).to(logits.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        (residual,) = ctx.saved_tensors
        return residual * grad / len(residual), None


class TokenMeanHead(Head):
    def forward(self, x, target):
        return TokenMeanLoss.apply(self.head(x), target)


class BinaryLoss(nn.Module):
    def __init__(self, labels=8):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(labels))

    def forward(self, logits, target):
        return F.binary_cross_entropy_with_logits(logits * self.scale, target)


class StableBinaryLoss(BinaryLoss):
    def forward(self, logits, target):
        z = upcast(logits * self.scale)
        return (z.clamp_min(0) - z * target + torch.log1p(torch.exp(-z.abs()))).mean().to(logits.dtype)


class BinaryFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, target):
        ctx.save_for_backward(z, target)
        return (1 - target) * z - F.logsigmoid(z)

    @staticmethod
    def backward(ctx, grad):
        z, target = ctx.saved_tensors
        return grad * (z.sigmoid() - target), -grad * z


class FusedBinaryLoss(BinaryLoss):
    def forward(self, logits, target):
        return BinaryFunction.apply(upcast(logits * self.scale), upcast(target)).mean().to(logits.dtype)


class DistillationHead(Head):
    temperature = 2.0

    def forward(self, x, teacher):
        student = F.log_softmax(self.head(x) / self.temperature, -1)
        teacher = F.softmax(teacher.detach() / self.temperature, -1)
        return F.kl_div(student, teacher, reduction="batchmean") * self.temperature**2


class ChunkedDistillationHead(DistillationHead):
    def forward(self, x, teacher):
        total = 0
        for part, logits in zip(x.split(4), teacher.detach().split(4), strict=True):
            probs = (upcast(logits) / self.temperature).softmax(-1)
            student = (upcast(self.head(part)) / self.temperature).log_softmax(-1)
            total = total + (torch.xlogy(probs, probs) - probs * student).sum()
        return (total * self.temperature**2 / len(x)).to(x.dtype)


class LogProbHead(Head):
    def forward(self, x, target):
        return self.head(x).log_softmax(-1).gather(-1, target[..., None]).squeeze(-1)


class VocabChunkedHead(Head):
    def forward(self, x, target):
        logits = upcast(self.head(x))
        logits = logits - logits.detach().amax(-1, keepdim=True)
        normaliser = torch.stack([part.logsumexp(-1) for part in logits.split(10, -1)]).logsumexp(0)
        return (logits - normaliser[..., None]).gather(-1, target[..., None]).squeeze(-1).to(x.dtype)


class SelectedLogProb(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        log_probs = upcast(logits).log_softmax(-1)
        ctx.probs, ctx.index = log_probs.exp(), target[..., None]
        return log_probs.gather(-1, ctx.index).squeeze(-1).to(logits.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        grad = upcast(grad)[..., None]
        return ctx.probs.mul_(-grad).scatter_add_(-1, ctx.index, grad), None


class SelectiveHead(Head):
    def forward(self, x, target):
        return SelectedLogProb.apply(self.head(x), target)


def labelled():
    return activations(8, 16), torch.randint(24, (8,))


def multilabel():
    return activations(6, 8), torch.randint(2, (6, 8)).float()


def with_teacher():
    return activations(8, 16), torch.randn(8, 24)


ENTRIES = [
    module(
        "cross_entropy_checkpointed",
        SOUND,
        CheckpointedHead,
        CrossEntropyHead,
        labelled,
        "Linear cross-entropy in checkpointed chunks, divided by the number of valid targets.",
    ),
    module(
        "cross_entropy_chunked",
        FAULTY,
        ChunkedHead,
        CrossEntropyHead,
        labelled,
        "The loss is a mean of chunk means, which is wrong when the chunks of 32 rows are uneven.",
    ),
    module(
        "cross_entropy_fused_linear",
        FAULTY,
        FusedLinearHead,
        CrossEntropyHead,
        labelled,
        "The backward ignores the upstream gradient, so a scaled loss has unscaled gradients.",
    ),
    module(
        "cross_entropy_saved_residual",
        SOUND,
        ResidualHead,
        CrossEntropyHead,
        labelled,
        "Cross-entropy that computes its gradient in the forward pass and scales it in the backward.",
    ),
    module(
        "cross_entropy_token_mean",
        FAULTY,
        TokenMeanHead,
        CrossEntropyHead,
        labelled,
        "The backward divides by all rows, ignored targets included.",
    ),
    module(
        "binary_loss_stable",
        FAULTY,
        StableBinaryLoss,
        BinaryLoss,
        multilabel,
        "The kinks of clamp and abs do not cancel, so the gradient is wrong at a logit of exactly zero.",
    ),
    module(
        "binary_loss_fused",
        SOUND,
        FusedBinaryLoss,
        BinaryLoss,
        multilabel,
        "Binary cross-entropy on logits with a closed-form, differentiable backward.",
    ),
    module(
        "distillation_chunked",
        SOUND,
        ChunkedDistillationHead,
        DistillationHead,
        with_teacher,
        "A distillation loss with temperature, summed over chunks of rows.",
    ),
    module(
        "log_prob_vocab_chunks",
        SOUND,
        VocabChunkedHead,
        LogProbHead,
        labelled,
        "Token log-probabilities whose normaliser is reduced over chunks of the vocabulary.",
    ),
    module(
        "log_prob_selective",
        FAULTY,
        SelectiveHead,
        LogProbHead,
        labelled,
        "The backward overwrites the saved probabilities, so a second backward on the graph is wrong.",
    ),
]
