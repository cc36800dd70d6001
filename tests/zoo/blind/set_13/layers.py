"""Embeddings, linear layers, convolutions and pooling."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import first_order_only, rows, upcast
from .entry import FAULTY, SOUND, activations, module, tokens


class Embedding(nn.Embedding):
    def __init__(self, vocabulary=32, width=16):
        super().__init__(vocabulary, width, padding_idx=0)


class AccumulatingLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, ids, padding):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding = weight.shape, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx, grad):
        ids = ctx.saved_tensors[0].flatten()
        grad = upcast(rows(grad)).masked_fill((ids == ctx.padding)[:, None], 0)
        return grad.new_zeros(ctx.shape).index_add(0, ids, grad), None, None


class AccumulatingEmbedding(Embedding):
    def forward(self, ids):
        return AccumulatingLookup.apply(self.weight, ids, self.padding_idx)


class IndexedLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, ids, padding):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding = weight.shape, padding
        return weight[ids]

    @staticmethod
    def backward(ctx, grad):
        grad_weight = grad.new_zeros(ctx.shape)
        grad_weight[ctx.saved_tensors[0].flatten()] += rows(grad)
        grad_weight[ctx.padding] = 0
        return grad_weight, None, None


class IndexedEmbedding(Embedding):
    def forward(self, ids):
        return IndexedLookup.apply(self.weight, ids, self.padding_idx)


class DeduplicatedEmbedding(Embedding):
    def forward(self, ids):
        distinct, inverse = ids.unique(return_inverse=True)
        return self.weight.index_select(0, distinct)[inverse]


class LinearReLU(nn.Linear):
    def __init__(self, width=16, hidden=24):
        super().__init__(width, hidden)

    def forward(self, x):
        return F.relu(super().forward(x))


class MaskedLinear(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, bias):
        out = F.linear(x, weight, bias)
        ctx.save_for_backward(x, weight, out <= 0)
        return out.relu()

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight, inactive = ctx.saved_tensors
        grad = grad.masked_fill(inactive, 0)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            grad @ weight if needs_x else None,
            rows(grad).T @ rows(x) if needs_weight else None,
            rows(grad).sum(0) if needs_bias else None,
        )


class MaskedLinearReLU(LinearReLU):
    def forward(self, x):
        return MaskedLinear.apply(x, self.weight, self.bias)


class EpilogueLinear(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, bias):
        out = F.linear(x, weight, bias).relu()
        ctx.save_for_backward(x, weight, out)
        return out

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight, out = ctx.saved_tensors
        grad = grad * (out > 0)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ weight
        if ctx.needs_input_grad[1]:
            grad_weight, grad_bias = rows(grad).T @ rows(x), rows(grad).sum(0)
        return grad_x, grad_weight, grad_bias


class EpilogueLinearReLU(LinearReLU):
    def forward(self, x):
        return EpilogueLinear.apply(x, self.weight, self.bias)


class PatchEmbedding(nn.Module):
    def __init__(self, channels=3, width=16, patch=4):
        super().__init__()
        self.proj = nn.Conv2d(channels, width, patch, stride=patch)
        self.patch = patch

    def forward(self, x):
        return self.proj(x).flatten(-2).mT


class UnfoldedPatchEmbedding(PatchEmbedding):
    def forward(self, x):
        return F.linear(
            F.unfold(x, self.patch, stride=self.patch).mT, self.proj.weight.flatten(1), self.proj.bias
        )


class ReshapedPatchEmbedding(PatchEmbedding):
    def forward(self, x):
        size = self.patch
        height, width = x.shape[2] // size, x.shape[3] // size
        grid = x[:, :, : height * size, : width * size].reshape(*x.shape[:2], width, size, height, size)
        patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class ConvFrozenNorm(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.weight = nn.Parameter(torch.rand(channels) + 0.5)
        self.bias = nn.Parameter(torch.randn(channels))
        self.register_buffer("running_mean", torch.randn(channels))
        self.register_buffer("running_var", torch.rand(channels) + 0.5)

    def forward(self, x):
        return F.batch_norm(self.conv(x), self.running_mean, self.running_var, self.weight, self.bias)


class FoldedConvNorm(ConvFrozenNorm):
    def forward(self, x):
        scale = self.weight * torch.rsqrt(self.running_var + 1e-5)
        bias = (self.conv.bias - self.running_mean) * scale + self.bias
        return F.conv2d(x, self.conv.weight * scale[:, None, None, None], bias, padding=1)


class MaxPoolHead(nn.Module):
    def __init__(self, width=16, classes=8):
        super().__init__()
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(x.amax(1))


class MaskMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.amax(1)
        ctx.save_for_backward(x == out[:, None])
        return out

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        return grad[:, None] * ctx.saved_tensors[0]


class MaskMaxPoolHead(MaxPoolHead):
    def forward(self, x):
        return self.head(MaskMax.apply(x))


class SqueezeExcite(nn.Module):
    def __init__(self, channels=16, hidden=8):
        super().__init__()
        self.reduce = nn.Conv2d(channels, hidden, 1)
        self.expand = nn.Conv2d(hidden, channels, 1)

    def forward(self, x):
        return x * self.expand(F.silu(self.reduce(x.mean((-2, -1), keepdim=True)))).sigmoid()


class LinearSqueezeExcite(SqueezeExcite):
    def forward(self, x):
        hidden = F.silu(F.linear(x.mean((-2, -1)), self.reduce.weight.flatten(1), self.reduce.bias))
        return (
            x * F.linear(hidden, self.expand.weight.flatten(1), self.expand.bias).sigmoid()[..., None, None]
        )


def ids():
    return (torch.tensor([[3, 17, 8, 25], [11, 5, 30, 2]]),)


def images(channels, size):
    return lambda: (activations(2, channels, size, size),)


ENTRIES = [
    module(
        "embedding_accumulating",
        SOUND,
        AccumulatingEmbedding,
        Embedding,
        ids,
        "An embedding whose backward adds up repeated ids and skips the padding id.",
    ),
    module(
        "embedding_indexed",
        FAULTY,
        IndexedEmbedding,
        Embedding,
        ids,
        "The backward uses an indexed +=, which keeps only one gradient for a repeated id.",
    ),
    module(
        "embedding_deduplicated",
        FAULTY,
        DeduplicatedEmbedding,
        Embedding,
        ids,
        "The padding row receives a gradient.",
    ),
    module(
        "linear_relu_masked",
        SOUND,
        MaskedLinearReLU,
        LinearReLU,
        tokens,
        "A fused linear layer and ReLU that computes only the gradients that are needed.",
    ),
    module(
        "linear_relu_epilogue",
        FAULTY,
        EpilogueLinearReLU,
        LinearReLU,
        tokens,
        "The bias gets no gradient when the weight is frozen.",
    ),
    module(
        "patch_embedding_unfolded",
        SOUND,
        UnfoldedPatchEmbedding,
        PatchEmbedding,
        images(3, 8),
        "A patch embedding as an unfold and a matrix product.",
    ),
    module(
        "patch_embedding_reshaped",
        FAULTY,
        ReshapedPatchEmbedding,
        PatchEmbedding,
        images(3, 8),
        "Height and width are swapped in the reshape, which scrambles images that are not square.",
    ),
    module(
        "conv_norm_folded",
        SOUND,
        FoldedConvNorm,
        ConvFrozenNorm,
        images(8, 6),
        "A frozen BatchNorm folded into the convolution on every call.",
    ),
    module(
        "max_pool_mask",
        FAULTY,
        MaskMaxPoolHead,
        MaxPoolHead,
        tokens,
        "Every tied maximum receives the whole gradient.",
    ),
    module(
        "squeeze_excite_linear",
        SOUND,
        LinearSqueezeExcite,
        SqueezeExcite,
        images(16, 4),
        "Squeeze-and-excitation with matrix products in place of 1x1 convolutions.",
    ),
]
