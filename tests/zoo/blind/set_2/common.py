"""Helpers that the kernels share. A kernel's `fault` names the mistake it makes; None is sound."""

import torch
from torch.autograd.function import once_differentiable

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
INF = float("inf")


def kernel(cls):
    """Run a Function outside autocast, once differentiable, with None for the trailing gradients.

    Backward may return wide gradients: autograd rounds each to its input's dtype.
    """
    forward, backward = cls.forward, cls.backward

    def run_forward(ctx, *args):
        floats = {a.dtype for a in args if torch.is_tensor(a) and a.is_floating_point()}
        require(len(floats) == 1, "floating inputs must share one dtype")
        with torch.autocast("cpu", enabled=False):
            return forward(ctx, *args)

    def run_backward(ctx, *grads):
        with torch.autocast("cpu", enabled=False):
            result = backward(ctx, *grads)
        return *result, *[None] * (len(ctx.needs_input_grad) - len(result))

    cls.forward = staticmethod(run_forward)
    cls.backward = staticmethod(once_differentiable(run_backward))
    return cls


def require(condition, message):
    if not condition:
        raise ValueError(message)


def wide(t):
    """Convert to the accumulation dtype: float32, or float64 for float64."""
    return t.to(torch.promote_types(t.dtype, F32))


def widen(*tensors):
    return [wide(t) for t in tensors]


def tiles(length, size, start=0):
    return [slice(i, min(i + size, length)) for i in range(start, length, size)]


def rows(t):
    require(t.ndim >= 1 and t.shape[-1] > 0, "the last dimension must not be empty")
    return t.reshape(-1, t.shape[-1])


def as_if_contiguous(t):
    """Read what a kernel reads when it takes the data pointer and ignores the strides."""
    stored = t.untyped_storage().nbytes() // t.element_size() - t.storage_offset()
    count = min(stored, t.numel())
    memory = t.as_strided((count,), (1,))
    return torch.cat([memory, t.new_zeros(t.numel() - count)]).view(t.shape)


def finite_or_zero(peak):
    """Make a running maximum safe to subtract while all of its row is still masked."""
    return peak.masked_fill(peak == -INF, 0)


def leaf(t, dtype):
    return t.to(dtype).requires_grad_()


def randn(*shape, dtype=F32, scale=1.0, shift=0.0):
    return leaf(torch.randn(shape) * scale + shift, dtype)
