"""Helpers shared by the kernels and their examples."""

import torch


def tiles(length, size):
    """Slices that cover range(length) in steps of size."""
    if size < 1:
        raise ValueError("tile size must be positive")
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def wide(x):
    """Promote half precision to float32, and leave wider types alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rows(x):
    return x.reshape(-1, x.shape[-1])


def sum_by(values, index, size):
    """Add each row of values to the output row that index names."""
    return values.new_zeros(size, *values.shape[1:]).index_add(0, index, values)


def leaf(x):
    return x.detach().requires_grad_()


def param(*shape, scale=1.0):
    return leaf(torch.randn(shape) * scale)


def half(*shape):
    return leaf(torch.randn(shape).bfloat16())


def positive(*shape):
    return leaf(torch.rand(shape) + 0.5)


def uniform(*shape):
    return leaf(torch.rand(shape) * 0.9 + 0.05)


def ints(high, *shape):
    return torch.randint(high, shape)


def twins(module_type, reference_type, *args):
    """A module and its reference, with the same weights."""
    module, reference = module_type(*args), reference_type(*args)
    reference.load_state_dict(module.state_dict())
    return module, reference
