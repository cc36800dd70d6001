"""Hooks, checkpointing and other code that runs during the backward."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from .common import faulty, leaf, modules, sound


class NormBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.linear = nn.Linear(width, width)

    def tail(self, x):
        return torch.tanh(self.linear(x))

    def forward(self, x):
        return self.tail(self.norm(x))


class CheckpointedTail(NormBlock):
    def forward(self, x):
        return checkpoint(self.tail, self.norm(x), use_reentrant=False)


class CheckpointedNormBlock(NormBlock):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@sound("Only the stateless part is recomputed, so the running statistics move once per step.")
def checkpoint_after_batch_norm():
    return modules(CheckpointedTail(6), NormBlock(6), leaf(12, 6))


@faulty("Recomputation in the backward updates the running statistics a second time.")
def checkpoint_updates_batch_norm_twice():
    return modules(CheckpointedNormBlock(6), NormBlock(6), leaf(12, 6))


class DropoutBlock(nn.Linear):
    def forward(self, x):
        return x + F.dropout(F.gelu(super().forward(x)), 0.25, self.training)


class CheckpointedDropoutBlock(DropoutBlock):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class FastCheckpointedDropoutBlock(DropoutBlock):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False, preserve_rng_state=False)


@sound("Checkpointing restores the random state, so the backward sees the forward's mask.")
def checkpoint_replays_dropout():
    return modules(CheckpointedDropoutBlock(12, 12), DropoutBlock(12, 12), leaf(8, 12))


@faulty("In training the backward recomputes dropout with a new mask; the example is in eval mode.")
def checkpoint_redraws_dropout():
    return modules(FastCheckpointedDropoutBlock(12, 12).eval(), DropoutBlock(12, 12).eval(), leaf(8, 12))


class SlowLinear(nn.Linear):
    """A linear layer whose weight receives a quarter of its gradient."""

    def forward(self, x):
        return F.linear(x, self.weight.detach() + 0.25 * (self.weight - self.weight.detach()), self.bias)


class ViewHookLinear(nn.Linear):
    def forward(self, x):
        weight = self.weight.view_as(self.weight)
        if torch.is_grad_enabled() and weight.requires_grad:
            weight.register_hook(lambda grad: None if grad is None else 0.25 * grad)
        return F.linear(x, weight, self.bias)


class ParameterHookLinear(nn.Linear):
    def forward(self, x):
        if torch.is_grad_enabled() and self.weight.requires_grad:
            self.weight.register_hook(lambda grad: None if grad is None else 0.25 * grad)
        return F.linear(x, self.weight, self.bias)


@sound("The hook that scales the gradient sits on a fresh view, so it runs once per call.")
def gradient_scale_hook_on_view():
    return modules(ViewHookLinear(7, 5), SlowLinear(7, 5), leaf(4, 7))


@faulty("Every call adds another hook to the parameter, so its gradient shrinks from the second step on.")
def gradient_scale_hooks_pile_up():
    return modules(ParameterHookLinear(7, 5), SlowLinear(7, 5), leaf(4, 7))


class GatedLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.gate = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return super().forward(x) * (1 + self.gate)


class HookGatedLinear(GatedLinear):
    forward = nn.Linear.forward

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_forward_hook(self.apply_gate)

    @staticmethod
    def apply_gate(module, args, output):
        return torch.addcmul(output, output, module.gate)


@sound("A forward hook applies the adapter that the reference applies inline.")
def adapter_in_forward_hook():
    return modules(HookGatedLinear(7, 5), GatedLinear(7, 5), leaf(4, 7))


class RecomputedSwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, up):
        ctx.save_for_backward(x, gate, up)
        return F.silu(x @ gate) * (x @ up)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, gate, up = (saved.detach().requires_grad_() for saved in ctx.saved_tensors)
        with torch.enable_grad():
            return torch.autograd.grad(F.silu(x @ gate) * (x @ up), (x, gate, up), grad)


@sound("Recomputes the forward inside its backward and calls autograd there.")
def swiglu_manual_recompute():
    def reference(x, gate, up):
        hidden = x @ gate
        return hidden * hidden.sigmoid() * (x @ up)

    return RecomputedSwiGlu.apply, reference, (leaf(5, 8), leaf(8, 12), leaf(8, 12)), {}


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


@sound("The gradient is meant to disagree with finite differences, and the reference reverses it too.")
def gradient_reversal():
    def reference(x, strength):
        return x.detach() - strength * (x - x.detach())

    return ReverseGradient.apply, reference, (leaf(6, 9), 0.3), {}
