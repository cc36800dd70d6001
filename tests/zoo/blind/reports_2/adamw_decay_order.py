"""AdamW decays the parameter after the Adam update, so the update is decayed too."""

import torch

from .common import widen

SOURCE = "https://github.com/huggingface/transformers/issues/14539"
FIX = "The decay is taken from the parameter as it was before the step."


def reference(param, grad, mean, square, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0):
    mean = betas[0] * mean + (1 - betas[0]) * grad
    square = betas[1] * square + (1 - betas[1]) * grad**2
    update = mean / (1 - betas[0] ** step) / ((square / (1 - betas[1] ** step)).sqrt() + eps)
    return param - lr * (update + weight_decay * param), mean, square


def make(faulty):
    def adamw_step(param, grad, mean, square, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0):
        old, grad = widen(param), widen(grad)
        mean = betas[0] * widen(mean) + (1 - betas[0]) * grad
        square = betas[1] * widen(square) + (1 - betas[1]) * grad.square()
        denominator = (square / (1 - betas[1] ** step)).sqrt() + eps
        new = old - lr / (1 - betas[0] ** step) * mean / denominator
        new = new - lr * weight_decay * (new if faulty else old)
        return new.to(param.dtype), mean.to(param.dtype), square.to(param.dtype)

    return adamw_step


def example():
    return (torch.randn(4, 8), torch.randn(4, 8), torch.zeros(4, 8), torch.zeros(4, 8), 1), {}


def trigger():
    return example()[0], {"lr": 0.1, "weight_decay": 0.5}
