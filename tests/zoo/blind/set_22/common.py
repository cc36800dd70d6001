"""Registration and helpers. Each recipe makes a faulty kernel and a sound one for the same operation."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

INF = float("inf")
HALVES = (torch.float16, torch.bfloat16)
REGISTRY = []


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    description: str
    recipe: Callable

    def build(self, **sizes):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(22)
            fn, reference, args, kwargs = self.recipe(self.faulty, **sizes)
        return widened(fn), widened(reference), args, kwargs


def pair(fault, soundness):
    def register(recipe):
        for faulty, text in ((True, fault), (False, soundness)):
            tag = hashlib.sha1(text.encode()).hexdigest()[:4]
            REGISTRY.append(Entry(f"{recipe.__name__}_{tag}", faulty, text, recipe))
        return recipe

    return register


def widened(fn):
    """Compute 16-bit inputs in float32 and round the result once, as GPU kernels do."""
    if getattr(fn, "handles_dtypes", False):
        return fn

    def is_half(value):
        return torch.is_tensor(value) and value.dtype in HALVES

    @functools.wraps(fn)
    def call(*args, **kwargs):
        dtype = next(
            (v.dtype for v in (*args, *kwargs.values()) if torch.is_tensor(v) and v.is_floating_point()), None
        )
        args = [v.float() if is_half(v) else v for v in args]
        kwargs = {k: v.float() if is_half(v) else v for k, v in kwargs.items()}
        with torch.autocast("cpu", enabled=False):
            out = fn(*args, **kwargs)
        return out.to(dtype) if dtype in HALVES and out.is_floating_point() else out

    return call


def handles_dtypes(fn):
    fn.handles_dtypes = True
    return fn


def fused(forward, backward, *inputs):
    """Run forward as an autograd.Function whose gradients are backward(grad, out, *inputs)."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            out = forward(*tensors)
            ctx.save_for_backward(out, *tensors)
            return out

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Kernel.apply(*inputs)


def leaf(*shape):
    return torch.randn(*shape).requires_grad_()


def row_sum(x):
    return x.sum(-1, keepdim=True)


def row_mean(x):
    return x.mean(-1, keepdim=True)


def positions(x, dim):
    return torch.arange(x.shape[dim], device=x.device)
