"""Small helpers that the kernels and their examples share."""

import torch


def randn(*shape):
    return torch.randn(*shape, requires_grad=True)


def uniform(low, high, *shape):
    return torch.empty(*shape).uniform_(low, high).requires_grad_()


def require(condition, message):
    if not condition:
        raise ValueError(message)


def require_full_precision(*tensors):
    dtypes = {tensor.dtype for tensor in tensors}
    require(dtypes in ({torch.float32}, {torch.float64}), "inputs must be all float32 or all float64")


def widen(x):
    """Promote half precision to float32, and keep float64."""
    require(x.is_floating_point(), "expected a real floating-point tensor")
    return x.to(torch.promote_types(x.dtype, torch.float32))


def tiles(length, size):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
