"""Quantised and reparametrised layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import activations, modules


class Int8Linear(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        dense = nn.Linear(width, width)
        weight = dense.weight.detach()
        self.register_buffer("scales", weight.abs().amax(1) / 127)
        self.register_buffer("codes", (weight / self.scales[:, None]).round().to(torch.int8))
        self.bias = dense.bias

    def dequantise(self):
        return self.codes.to(self.scales.dtype) * self.scales[:, None]

    def forward(self, x):
        return F.linear(x, self.dequantise(), self.bias)


class PrepackedInt8Linear(Int8Linear):
    packed = None

    def forward(self, x):
        if self.packed is None or self.packed.dtype != self.scales.dtype:
            with torch.inference_mode(False):
                self.packed = self.dequantise()
        return F.linear(x, self.packed, self.bias)


class EpilogueInt8Linear(Int8Linear):
    def forward(self, x):
        return torch.addcmul(self.bias, F.linear(x, self.codes.to(x.dtype)), self.scales)


class FakeQuantLinear(nn.Linear):
    """A linear layer whose input is rounded to int8 on a fixed, calibrated grid."""

    def __init__(self):
        super().__init__(16, 8)
        self.register_buffer("step", torch.tensor(1 / 32))

    def quantise(self, x):
        codes = (x.detach() / self.step).round()
        inside = (codes >= -128) & (codes <= 127)
        return codes.clamp(-128, 127) * self.step + (x - x.detach()) * inside

    def forward(self, x):
        return super().forward(self.quantise(x))


class MaskedRound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        codes = (x / step).round_()
        clipped = codes.clamp(-128, 127)
        ctx.save_for_backward(codes == clipped)
        return clipped * step

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class MaskedFakeQuantLinear(FakeQuantLinear):
    def quantise(self, x):
        return MaskedRound.apply(x, self.step)


class StraightFakeQuantLinear(FakeQuantLinear):
    def quantise(self, x):
        return (x.detach() / self.step).round_().clamp_(-128, 127) * self.step + (x - x.detach())


class Codebook(nn.Module):
    """A vector quantiser whose codes follow moving averages of the inputs assigned to them."""

    def __init__(self, size=8, width=8):
        super().__init__()
        self.register_buffer("sums", torch.randn(size, width))
        self.register_buffer("counts", torch.ones(size))
        self.decay = 0.9

    def update(self, flat, nearest):
        if self.training:
            members = F.one_hot(nearest, len(self.counts)).to(flat.dtype)
            self.counts.mul_(self.decay).add_(members.sum(0), alpha=1 - self.decay)
            self.sums.mul_(self.decay).add_(members.T @ flat, alpha=1 - self.decay)

    def forward(self, x):
        flat = x.detach().reshape(-1, x.shape[-1])
        codes = self.sums / self.counts[:, None].clamp_min(1e-5)
        nearest = (flat[:, None] - codes).square().sum(-1).argmin(-1)
        self.update(flat, nearest)
        chosen = codes[nearest].view(x.shape)
        return chosen + (x - x.detach()), F.mse_loss(x, chosen)


class ScatterCodebook(Codebook):
    def accumulate(self, flat, nearest):
        counts = torch.bincount(nearest, minlength=len(self.counts)).to(self.counts.dtype)
        self.counts.lerp_(counts, 1 - self.decay)
        self.sums.lerp_(torch.zeros_like(self.sums).index_add_(0, nearest, flat), 1 - self.decay)

    def update(self, flat, nearest):
        if self.training:
            self.accumulate(flat, nearest)


class GradModeCodebook(ScatterCodebook):
    def update(self, flat, nearest):
        if torch.is_grad_enabled():
            self.accumulate(flat, nearest)


class SpectralLinear(nn.Linear):
    def __init__(self):
        super().__init__(16, 8)
        self.register_buffer("left", F.normalize(torch.randn(8), dim=0))

    @torch.no_grad()
    def singular_vectors(self):
        right = F.normalize(self.weight.T @ self.left, dim=0)
        if self.training:
            self.left.copy_(F.normalize(self.weight @ right, dim=0))
        return self.left.clone(), right

    def forward(self, x):
        left, right = self.singular_vectors()
        return F.linear(x, self.weight / (left @ self.weight @ right), self.bias)


class OutputScaledSpectralLinear(SpectralLinear):
    def forward(self, x):
        left, right = self.singular_vectors()
        return F.linear(x, self.weight) / (self.weight * torch.outer(left, right)).sum() + self.bias


class OnePassSpectralLinear(SpectralLinear):
    def forward(self, x):
        with torch.no_grad():
            left, right = self.singular_vectors()
            sigma = left @ self.weight @ right
        return F.linear(x, self.weight) / sigma + self.bias


ENTRIES = [
    *modules(
        Int8Linear,
        activations((4, 16)),
        faulty=(
            "prepacked_int8_linear",
            PrepackedInt8Linear,
            "The weight unpacked in the first call survives the loading of another checkpoint.",
        ),
        sound=(
            "epilogue_int8_linear",
            EpilogueInt8Linear,
            "The channel scales are applied after the product with the integer codes.",
        ),
    ),
    *modules(
        FakeQuantLinear,
        activations((4, 16)),
        faulty=(
            "straight_fake_quant_linear",
            StraightFakeQuantLinear,
            "The gradient also passes through inputs that were clipped to the int8 range.",
        ),
        sound=(
            "masked_fake_quant_linear",
            MaskedFakeQuantLinear,
            "The straight-through backward saves only a mask of unclipped inputs.",
        ),
    ),
    *modules(
        Codebook,
        activations((2, 6, 8)),
        faulty=(
            "grad_mode_codebook",
            GradModeCodebook,
            "The moving averages follow grad mode rather than the training flag.",
        ),
        sound=(
            "scatter_codebook",
            ScatterCodebook,
            "The moving averages use a bin count and an indexed sum.",
        ),
    ),
    *modules(
        SpectralLinear,
        activations((4, 16)),
        faulty=(
            "one_pass_spectral_linear",
            OnePassSpectralLinear,
            "The spectral norm is computed without a graph, so the weight's gradient lacks a term.",
        ),
        sound=(
            "output_scaled_spectral_linear",
            OutputScaledSpectralLinear,
            "The output, rather than the weight, is divided by the spectral norm.",
        ),
    ),
]
