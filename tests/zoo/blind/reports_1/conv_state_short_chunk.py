"""A causal convolution misroutes its final state's gradient for chunks shorter than the width less one."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/fla-org/flash-linear-attention/issues/1140"
FIX = "The final state's gradient reaches the tokens and old slots that it came from."


def reference(x, weight, state):
    length, width = x.shape[-1], weight.shape[-1]
    history = torch.cat([state, x], -1)
    out = sum(history[..., tap + 1 : tap + 1 + length] * weight[:, tap, None] for tap in range(width))
    return out, history[..., length:]


def make(faulty):
    class FinalState(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.length = x.shape[-1]
            return torch.cat([state, x], -1)[..., ctx.length :].clone()

        @staticmethod
        def backward(ctx, grad):
            length, width = ctx.length, grad.shape[-1]
            if faulty and length < width - 1:
                return grad[..., 1 : 1 + length], torch.zeros_like(grad)
            history = F.pad(grad, (length, 0))
            return history[..., width:], history[..., :width]

    def causal_conv1d(x, weight, state):
        """x is (batch, channel, time), weight (channel, width) and state (batch, channel, width)."""
        tokens, state = widen(x), widen(state)
        windows = torch.cat([state, tokens], -1).unfold(-1, weight.shape[-1], 1)[..., 1:, :]
        out = (windows * widen(weight)[:, None]).sum(-1)
        return out.to(x.dtype), FinalState.apply(tokens, state).to(x.dtype)

    return causal_conv1d


def example():
    return (leaf(2, 8, 16), leaf(8, 4), leaf(2, 8, 4)), {}


def trigger():
    return (leaf(2, 8, 2), leaf(8, 4), leaf(2, 8, 4)), {}
