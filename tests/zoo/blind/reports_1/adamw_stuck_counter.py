"""AdamW never advances its step counter, so every step gets the first step's bias correction."""

import torch

from .common import widen

SOURCE = "https://github.com/allenai/OLMo-core/pull/317"
FIX = "The step counter advances after each update."


def reference(param, grads, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
    mean = square = 0
    for step, grad in enumerate(grads, 1):
        mean = betas[0] * mean + (1 - betas[0]) * grad
        square = betas[1] * square + (1 - betas[1]) * grad**2
        update = mean / (1 - betas[0] ** step) / ((square / (1 - betas[1] ** step)).sqrt() + eps)
        param = param - lr * (update + weight_decay * param)
    return param


def make(faulty):
    def adamw(param, grads, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        """Take one step for each gradient along the first axis of `grads`."""
        value = widen(param)
        mean = square = taken = 0
        for grad in widen(grads):
            mean = betas[0] * mean + (1 - betas[0]) * grad
            square = betas[1] * square + (1 - betas[1]) * grad.square()
            first, second = (1 - beta ** (taken + 1) for beta in betas)
            value = value - lr * (weight_decay * value + mean / first / ((square / second).sqrt() + eps))
            if not faulty:
                taken += 1
        return value.to(param.dtype)

    return adamw


def example():
    return (torch.randn(4, 8), torch.randn(3, 4, 8)), {}


def trigger():
    return (torch.randn(4, 8), torch.randn(10, 4, 8)), {"lr": 0.1}
