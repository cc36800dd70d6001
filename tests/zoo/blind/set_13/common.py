"""Helpers that the candidates share."""

import functools

import torch


def upcast(x):
    """Promote half precision to float32, and leave float32 and float64 alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rows(x):
    return x.reshape(-1, x.shape[-1])


def first_order_only(backward):
    """Refuse `create_graph=True`, which `once_differentiable` sometimes lets through in silence."""

    @functools.wraps(backward)
    def checked(ctx, *grads):
        if torch.is_grad_enabled():
            raise NotImplementedError("This fused backward does not support double backward.")
        return backward(ctx, *grads)

    return checked
