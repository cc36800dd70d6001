"""Feed-forward blocks, adapters and mixtures of experts."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .common import first_order_only, rows, upcast
from .entry import FAULTY, SOUND, module, tokens


class SwiGLU(nn.Module):
    def __init__(self, width=16, hidden=32):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class SiluMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = map(upcast, ctx.saved_tensors)
        sigmoid = gate.sigmoid()
        return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * F.silu(gate)


class PackedSwiGLU(SwiGLU):
    def forward(self, x):
        packed = F.linear(x, torch.cat([self.gate.weight, self.up.weight]))
        return self.down(SiluMul.apply(*packed.chunk(2, -1)))


class WorkspaceSiluMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, workspace):
        ctx.sigmoid = torch.sigmoid(gate, out=workspace)
        ctx.save_for_backward(gate, up)
        return gate * ctx.sigmoid * up

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        (gate, up), sigmoid = ctx.saved_tensors, ctx.sigmoid
        return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid, None


class WorkspaceSwiGLU(SwiGLU):
    workspace = None

    def forward(self, x):
        gate = self.gate(x)
        if self.workspace is None or (self.workspace.shape, self.workspace.dtype) != (gate.shape, gate.dtype):
            self.workspace = torch.empty_like(gate)
        return self.down(WorkspaceSiluMul.apply(gate, self.up(x), self.workspace))


class MLP(nn.Module):
    def __init__(self, width=16, hidden=32):
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(x, bias)
        return F.gelu(x + bias)

    @staticmethod
    def backward(ctx, grad):
        z = upcast(ctx.saved_tensors[0]) + ctx.saved_tensors[1]
        slope = 0.5 * torch.erfc(-z / math.sqrt(2)) + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return grad * slope, rows(grad * slope).sum(0)


class BiasGeluMLP(MLP):
    def forward(self, x):
        return x + self.down(BiasGelu.apply(F.linear(x, self.up.weight), self.up.bias))


class FastGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, grad):
        x = upcast(ctx.saved_tensors[0])
        tanh = torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))
        return grad * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * (0.79788456 + 0.1070322243 * x * x))


class FastGeluMLP(MLP):
    def forward(self, x):
        return x + self.down(FastGelu.apply(self.up(x)))


class ReentrantMLP(MLP):
    def forward(self, x):
        return x + self.down(checkpoint(lambda h: F.gelu(self.up(h)), x, use_reentrant=True))


class Recompute(torch.autograd.Function):
    """Checkpoint `function`, which closes over the parameters that follow `x`."""

    @staticmethod
    def forward(ctx, function, x, *params):
        ctx.function, ctx.params = function, params
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            out = ctx.function(x)
        return None, *torch.autograd.grad(out, (x, *ctx.params), grad)


class DropoutMLP(MLP):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(F.gelu(self.up(x))))


class CheckpointedMLP(DropoutMLP):
    def forward(self, x):
        def branch(h, up_weight, up_bias, down_weight, down_bias):
            return F.linear(self.dropout(F.gelu(F.linear(h, up_weight, up_bias))), down_weight, down_bias)

        params = self.up.weight, self.up.bias, self.down.weight, self.down.bias
        return x + checkpoint(branch, x, *params, use_reentrant=False)


class RecomputedMLP(DropoutMLP):
    def forward(self, x):
        trainable = [param for param in self.parameters() if param.requires_grad]
        return x + Recompute.apply(lambda h: self.down(self.dropout(F.gelu(self.up(h)))), x, *trainable)


class LoRA(nn.Module):
    def __init__(self, width=16, rank=4, alpha=8):
        super().__init__()
        self.base = nn.Linear(width, width)
        self.a = nn.Parameter(torch.randn(rank, width) * 0.1)
        self.b = nn.Parameter(torch.randn(width, rank) * 0.1)
        self.scale = alpha / rank

    def forward(self, x):
        return self.base(x) + self.scale * (x @ self.a.T @ self.b.T)


class MergedLoRA(LoRA):
    def forward(self, x):
        return F.linear(x, torch.addmm(self.base.weight, self.b, self.a, alpha=self.scale), self.base.bias)


class CachedLoRA(LoRA):
    merged = None

    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return self.base(x) + F.linear(F.linear(x, self.a), self.b) * self.scale
        if self.merged is None or self.merged.dtype != self.a.dtype:
            self.merged = torch.addmm(self.base.weight, self.b, self.a, alpha=self.scale)
        return F.linear(x, self.merged, self.base.bias)


class Experts(nn.Module):
    def __init__(self, width=16, experts=4):
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.weight = nn.Parameter(torch.randn(experts, width, width) / math.sqrt(width))

    def route(self, x):
        logits, chosen = self.router(x).topk(2, -1)
        return logits.softmax(-1), chosen

    def forward(self, x):
        gates, chosen = self.route(x)
        outputs = torch.einsum("...i,eio->...eo", x, self.weight).tanh()
        dense = (F.one_hot(chosen, len(self.weight)) * gates[..., None]).sum(-2)
        return (outputs * dense[..., None]).sum(-2)


class SortedExperts(Experts):
    def forward(self, x):
        gates, chosen = self.route(x)
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=len(self.weight)).tolist()
        groups = rows(x)[order // 2].split(counts)
        outputs = torch.cat([group @ weight for group, weight in zip(groups, self.weight, strict=True)])
        outputs = outputs.tanh() * gates.flatten()[order, None]
        return outputs.new_zeros(rows(x).shape).index_add(0, order // 2, outputs).view(x.shape)


class GroupedExperts(Experts):
    def forward(self, x):
        gates, chosen = self.route(x)
        order = chosen.flatten().argsort(stable=True)
        groups = rows(x)[order // 2].split(chosen.unique(return_counts=True)[1].tolist())
        outputs = torch.cat([group @ self.weight[expert] for expert, group in enumerate(groups)])
        outputs = outputs.tanh() * gates.flatten()[order, None]
        return outputs.new_zeros(rows(x).shape).index_add(0, order // 2, outputs).view(x.shape)


ENTRIES = [
    module(
        "swiglu_packed",
        SOUND,
        PackedSwiGLU,
        SwiGLU,
        tokens,
        "SwiGLU with one packed projection and a fused activation.",
    ),
    module(
        "swiglu_workspace",
        FAULTY,
        WorkspaceSwiGLU,
        SwiGLU,
        tokens,
        "A second forward overwrites the workspace that the first one's backward still needs.",
    ),
    module(
        "mlp_bias_gelu",
        SOUND,
        BiasGeluMLP,
        MLP,
        tokens,
        "A residual MLP with the bias fused into an exact GELU.",
    ),
    module(
        "mlp_fast_gelu",
        FAULTY,
        FastGeluMLP,
        MLP,
        tokens,
        "The forward uses the exact GELU and the backward its tanh approximation.",
    ),
    module(
        "mlp_reentrant",
        FAULTY,
        ReentrantMLP,
        MLP,
        tokens,
        "The checkpointed layer's parameters get no gradient when the input does not need one.",
    ),
    module(
        "mlp_dropout_checkpointed",
        SOUND,
        CheckpointedMLP,
        DropoutMLP,
        tokens,
        "A checkpointed MLP with dropout that restores the random state to recompute.",
    ),
    module(
        "mlp_dropout_recomputed",
        FAULTY,
        RecomputedMLP,
        DropoutMLP,
        tokens,
        "The backward recomputes the block with a fresh dropout mask.",
    ),
    module(
        "lora_merged",
        SOUND,
        MergedLoRA,
        LoRA,
        tokens,
        "LoRA that merges the adapter into the weight on every call.",
    ),
    module(
        "lora_cached",
        FAULTY,
        CachedLoRA,
        LoRA,
        tokens,
        "The weight merged for inference is not refreshed after the parameters change.",
    ),
    module(
        "experts_sorted",
        SOUND,
        SortedExperts,
        Experts,
        tokens,
        "A top-2 mixture of experts that sorts the tokens by expert.",
    ),
    module(
        "experts_grouped",
        FAULTY,
        GroupedExperts,
        Experts,
        tokens,
        "An expert that gets no token shifts the later groups onto the wrong weights.",
    ),
]
