"""Adapters and conditioned blocks."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import activations, modules


def rows(t):
    return t.reshape(-1, t.shape[-1])


class LoRA(nn.Module):
    def __init__(self, width=16, rank=4, alpha=8):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(rank, width), a=5**0.5))
        self.up = nn.Parameter(torch.zeros(width, rank))
        self.scale = alpha / rank

    def forward(self, x):
        return self.base(x) + self.scale * (x @ self.down.T @ self.up.T)


class MergingLoRA(LoRA):
    merged = None

    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return super().forward(x)
        if self.merged is None or self.merged.dtype != self.up.dtype:
            self.merged = torch.addmm(self.base.weight, self.up, self.down, alpha=self.scale)
        return F.linear(x, self.merged, self.base.bias)


class SnapshotLoRA(LoRA):
    merged = None
    snapshot = ()

    def is_current(self, sources):
        return self.merged is not None and all(
            old.dtype == new.dtype and old.device == new.device and torch.equal(old, new)
            for old, new in zip(self.snapshot, sources)
        )

    def forward(self, x):
        if self.training or torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        sources = (self.base.weight, self.up, self.down)
        if not self.is_current(sources):
            self.snapshot = tuple(t.clone() for t in sources)
            self.merged = sources[0] + self.up @ self.down * self.scale
        return F.linear(x, self.merged, self.base.bias)

    @property
    def scale(self):
        return self._scale

    @scale.setter
    def scale(self, value):
        self._scale, self.merged = value, None


class LowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, down, up, scale):
        ctx.save_for_backward(x, down, up)
        ctx.scale = scale
        return x @ down.T @ up.T * scale

    @staticmethod
    def backward(ctx, grad):
        x, down, up = ctx.saved_tensors
        inner = grad @ up * ctx.scale
        return inner @ down, rows(inner).T @ rows(x), rows(grad).T @ rows(x @ down.T) * ctx.scale, None


class LateScaledLowRank(LowRank):
    @staticmethod
    def backward(ctx, grad):
        x, down, up = ctx.saved_tensors
        inner = grad @ up
        grad_up = rows(grad).T @ rows(x @ down.T) * ctx.scale
        return inner @ down * ctx.scale, rows(inner).T @ rows(x), grad_up, None


class FusedLoRA(LoRA):
    def forward(self, x):
        return self.base(x) + LowRank.apply(x, self.down, self.up, self.scale)


class LateScaledLoRA(LoRA):
    def forward(self, x):
        return self.base(x) + LateScaledLowRank.apply(x, self.down, self.up, self.scale)


class AdaptiveBlock(nn.Module):
    """A diffusion transformer's MLP block, whose modulation starts at zero."""

    def __init__(self, width=16):
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))

    def forward(self, x, condition):
        shift, scale, gate = self.modulation(F.silu(condition))[:, None].chunk(3, -1)
        return x + gate * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)


class AddcmulAdaptiveBlock(AdaptiveBlock):
    def forward(self, x, condition):
        scale, shift, gate = self.modulation(F.silu(condition))[:, None].chunk(3, -1)
        modulated = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)
        return torch.addcmul(x, gate, self.mlp(modulated))


class FoldedAdaptiveBlock(AdaptiveBlock):
    def forward(self, x, condition):
        shift, scale, gate = self.modulation(F.silu(condition))[:, None].chunk(3, -1)
        first, activation, last = self.mlp
        hidden = F.layer_norm(x, x.shape[-1:]) @ (first.weight * (1 + scale)).mT + first(shift)
        return torch.addcmul(x, gate, last(activation(hidden)))


class Bottleneck(nn.Module):
    def __init__(self, width=16, inner=8):
        super().__init__()
        self.down, self.up = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.up(torch.tanh(self.down(x)))


class LinearTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        y = torch.tanh(F.linear(x, weight, bias))
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, weight, y = ctx.saved_tensors
        grad = grad * (1 - y * y)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            grad @ weight if needs_x else None,
            rows(grad).T @ rows(x) if needs_weight else None,
            rows(grad).sum(0) if needs_bias else None,
        )


class JointLinearTanh(LinearTanh):
    @staticmethod
    def backward(ctx, grad):
        x, weight, y = ctx.saved_tensors
        grad = grad * (1 - y * y)
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_weight, grad_bias = rows(grad).T @ rows(x), rows(grad).sum(0)
        return grad @ weight, grad_weight, grad_bias


class SelectiveBottleneck(Bottleneck):
    def forward(self, x):
        return x + self.up(LinearTanh.apply(x, self.down.weight, self.down.bias))


class JointBottleneck(Bottleneck):
    def forward(self, x):
        return x + self.up(JointLinearTanh.apply(x, self.down.weight, self.down.bias))


TOKENS = activations((2, 5, 16))

ENTRIES = [
    *modules(
        LoRA,
        TOKENS,
        faulty=(
            "merging_lora",
            MergingLoRA,
            "The weight merged for the first evaluation is reused after more training.",
        ),
        sound=(
            "snapshot_lora",
            SnapshotLoRA,
            "The merged inference weight is rebuilt whenever its sources differ from a snapshot.",
        ),
    ),
    *modules(
        LoRA,
        TOKENS,
        faulty=(
            "late_scaled_lora",
            LateScaledLoRA,
            "The down projection's gradient lacks the scale, which a zero up projection hides.",
        ),
        sound=("fused_lora", FusedLoRA, "A hand-written backward recomputes the low-rank activation."),
    ),
    *modules(
        AdaptiveBlock,
        activations((2, 5, 16), (2, 16)),
        faulty=(
            "addcmul_adaptive_block",
            AddcmulAdaptiveBlock,
            "Shift and scale are unpacked in the wrong order, which the zero initialisation hides.",
        ),
        sound=(
            "folded_adaptive_block",
            FoldedAdaptiveBlock,
            "Each sample's modulation is folded into the first linear layer.",
        ),
    ),
    *modules(
        Bottleneck,
        TOKENS,
        faulty=(
            "joint_bottleneck",
            JointBottleneck,
            "The bias gets no gradient when the weight is frozen, as in bias-only fine-tuning.",
        ),
        sound=(
            "selective_bottleneck",
            SelectiveBottleneck,
            "A fused linear and tanh computes only the gradients that are needed.",
        ),
    ),
]
