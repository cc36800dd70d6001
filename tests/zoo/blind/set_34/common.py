"""The entry type and helpers for building examples."""

from collections import namedtuple

import torch

Entry = namedtuple("Entry", ["name", "faulty", "description", "build"])


def entry(example, faulty, description):
    def build():
        torch.manual_seed(0)
        return example()

    return Entry(example.__name__.removeprefix("build_"), faulty, description, build)


def param(*shape, scale=1.0, dtype=torch.float32):
    return (scale * torch.randn(shape)).to(dtype).requires_grad_()


def positive(*shape):
    return (0.5 + torch.rand(shape)).requires_grad_()


def wide(x):
    """Promote half precision to float32, and leave wider types alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def twins(module, reference):
    module.load_state_dict(reference.state_dict())
    return module, reference
