"""The entry type, and decorators that register entries."""

from collections import namedtuple

import torch

Entry = namedtuple("Entry", "name faulty description build")
REGISTRY = []
FAULTY, SOUND = True, False


def randn(*shape):
    return torch.randn(*shape, requires_grad=True)


def module(name, faulty, description):
    """Register a module. Its base class is the reference and supplies the example."""

    def register(cls):
        def build():
            torch.manual_seed(23)
            reference, fn = cls.__base__(), cls()
            fn.load_state_dict(reference.state_dict())
            return fn, reference, reference.example(), {}

        REGISTRY.append(Entry(name, faulty, description, build))
        return cls

    return register


def step(name, faulty, reference, example, description):
    def register(fn):
        def build():
            torch.manual_seed(23)
            return (fn, reference, *example())

        REGISTRY.append(Entry(name, faulty, description, build))
        return fn

    return register
