"""Feed-forward blocks and mixtures of experts."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .entry import activations, modules


class Experts(nn.Module):
    def __init__(self, width=8, inner=16, count=4):
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.Parameter(torch.randn(count, width, inner) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, inner, width) / inner**0.5)

    def expert(self, index, tokens):
        return F.gelu(tokens @ self.up[index]) @ self.down[index]

    def mix(self, tokens, gates, choices):
        return sum(
            (gates * (choices == index)).sum(-1, keepdim=True) * self.expert(index, tokens)
            for index in range(len(self.up))
        )

    def forward(self, x):
        tokens = x.reshape(-1, x.shape[-1])
        logits, choices = self.router(tokens).topk(2)
        return self.mix(tokens, logits.softmax(-1), choices).reshape(x.shape)


class SortedExperts(Experts):
    def mix(self, tokens, gates, choices):
        order = choices.flatten().argsort(stable=True)
        sizes = torch.bincount(choices.flatten(), minlength=len(self.up)).tolist()
        groups = tokens[order // 2].split(sizes)
        results = torch.cat([self.expert(index, group) for index, group in enumerate(groups)])
        return (results[order.argsort()].unflatten(0, (-1, 2)) * gates[..., None]).sum(1)


class SlottedExperts(Experts):
    slots = 32

    def mix(self, tokens, gates, choices):
        y = torch.zeros_like(tokens)
        for index in range(len(self.up)):
            token, rank = (choices == index).nonzero()[: self.slots].unbind(1)
            y = y.index_add(0, token, self.expert(index, tokens[token]) * gates[token, rank, None])
        return y


class DropoutMLP(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 32), nn.Linear(32, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.down(self.dropout(F.gelu(self.up(x))))


def dropout_branch(x, up, up_bias, down, down_bias, rate, training):
    return F.linear(F.dropout(F.gelu(F.linear(x, up, up_bias)), rate, training), down, down_bias)


class CheckpointedMLP(DropoutMLP):
    preserve_rng = True

    def forward(self, x):
        weights = (self.up.weight, self.up.bias, self.down.weight, self.down.bias)
        options = {"use_reentrant": False, "preserve_rng_state": self.preserve_rng}
        return x + checkpoint(dropout_branch, x, *weights, self.dropout.p, self.dropout.training, **options)


class LeanCheckpointedMLP(CheckpointedMLP):
    preserve_rng = False


class SwiGLU(nn.Module):
    def __init__(self, width=16, inner=32):
        super().__init__()
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def gated_gradients(grad, gate, up):
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


class PackedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, packed):
        ctx.save_for_backward(packed)
        gate, up = packed.chunk(2, -1)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        return torch.cat(gated_gradients(grad, *ctx.saved_tensors[0].chunk(2, -1)), -1)


class WorkspaceGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, workspace):
        workspace[0], workspace[1] = gate, up
        ctx.workspace = workspace
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        return *gated_gradients(grad, *ctx.workspace), None


class PackedSwiGLU(SwiGLU):
    def forward(self, x):
        return self.down(PackedGate.apply(F.linear(x, torch.cat([self.gate.weight, self.up.weight]))))


class WorkspaceSwiGLU(SwiGLU):
    workspace = None

    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        old = self.workspace
        if old is None or old.shape[1:] != gate.shape or old.dtype != gate.dtype:
            with torch.inference_mode(False):
                self.workspace = gate.new_empty(2, *gate.shape)
        return self.down(WorkspaceGate.apply(gate, up, self.workspace))


class PreNormMLP(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 32), nn.Linear(32, width)

    def branch(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, x):
        return x + self.branch(x)


class InferenceMLP(PreNormMLP):
    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return super().forward(x)
        return x.add_(self.branch(x))


class ChunkedMLP(PreNormMLP):
    def forward(self, x):
        chunks = x.reshape(-1, x.shape[-1]).split(64)
        return torch.cat([self.branch(chunk) for chunk in chunks]).to(x.dtype).view(x.shape).add_(x)


TOKENS = activations((2, 5, 16))

ENTRIES = [
    *modules(
        Experts,
        activations((2, 5, 8)),
        faulty=(
            "slotted_experts",
            SlottedExperts,
            "An expert silently drops the tokens beyond its 32 slots.",
        ),
        sound=(
            "sorted_experts",
            SortedExperts,
            "Tokens are sorted by expert, processed in groups and put back in order.",
        ),
    ),
    *modules(
        DropoutMLP,
        TOKENS,
        faulty=(
            "lean_checkpointed_mlp",
            LeanCheckpointedMLP,
            "Recomputation draws a new dropout mask, so the gradients do not belong to the output.",
        ),
        sound=(
            "checkpointed_mlp",
            CheckpointedMLP,
            "The branch is recomputed in the backward with the same dropout mask.",
        ),
    ),
    *modules(
        SwiGLU,
        TOKENS,
        faulty=(
            "workspace_swiglu",
            WorkspaceSwiGLU,
            "A second forward before the backward overwrites the activations kept in a shared workspace.",
        ),
        sound=(
            "packed_swiglu",
            PackedSwiGLU,
            "Both projections are one product, and the gate has a hand-written backward.",
        ),
    ),
    *modules(
        PreNormMLP,
        activations((2, 5, 16), dtype=torch.bfloat16),
        dtype=torch.bfloat16,
        faulty=(
            "inference_mlp",
            InferenceMLP,
            "The inference path adds the residual into the caller's input.",
        ),
        sound=(
            "chunked_mlp",
            ChunkedMLP,
            "Tokens are processed in chunks, and the residual is added into the block's own temporary.",
        ),
    ),
]
