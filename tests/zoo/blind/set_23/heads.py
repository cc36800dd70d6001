"""Output layers: tied weights, soft caps and pooling."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import FAULTY, SOUND, module, randn


class CappedLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 11)

    def example(self):
        return (randn(4, 8),)

    def forward(self, x):
        return 30 * (self.out(x) / 30).tanh()


class SoftCap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = 30 * (x / 30).tanh()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * (1 - (ctx.saved_tensors[0] / 30).square())


class ScratchSoftCap(SoftCap):
    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].data.div_(30).square_().neg_().add_(1)


@module("scratch_softcap", FAULTY, "The backward overwrites the output, so later reads of it are wrong.")
class ScratchCappedLogits(CappedLogits):
    def forward(self, x):
        return ScratchSoftCap.apply(self.out(x))


@module("output_softcap", SOUND, "The hand-written backward needs only the saved output.")
class OutputCappedLogits(CappedLogits):
    def forward(self, x):
        return SoftCap.apply(self.out(x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
        self.out.weight = self.table.weight

    def example(self):
        return (torch.tensor([[3, 17, 3], [41, 5, 22]]),)

    def forward(self, ids):
        return self.out(self.table(ids))


@module("gram_tied_head", SOUND, "Looks logits up in the product of the two tied matrices.")
class GramTied(Tied):
    def forward(self, ids):
        return F.embedding(ids, self.table.weight @ self.out.weight.T)


class PooledClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 5, 1)

    def example(self):
        return (randn(2, 2, 6, 6),)

    def forward(self, x):
        return self.conv(x).mean((-2, -1))


@module("early_pool_classifier", SOUND, "Average pooling commutes with a pointwise convolution.")
class EarlyPoolClassifier(PooledClassifier):
    def forward(self, x):
        return F.linear(x.mean((-2, -1)), self.conv.weight.flatten(1), self.conv.bias)
