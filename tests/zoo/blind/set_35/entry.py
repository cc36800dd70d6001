"""The entry type, and the builders that turn an implementation and an example into one."""

import re
from collections import namedtuple
from functools import partial

import torch

Entry = namedtuple("Entry", "name faulty description build")


def build_module(cls, example):
    """Instantiate `cls` and its base class, which is the reference, with the same weights."""
    torch.manual_seed(35)
    reference, fn = cls.__base__(), cls()
    fn.load_state_dict(reference.state_dict())
    return fn, reference, example(), {}


def build_step(fn, reference, example):
    torch.manual_seed(35)
    return fn, reference, *example()


def modules(example, *rows):
    return [
        Entry(
            re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower(),
            faulty,
            description,
            partial(build_module, cls, example),
        )
        for cls, faulty, description in rows
    ]


def steps(reference, example, *rows):
    return [
        Entry(fn.__name__, faulty, description, partial(build_step, fn, reference, example))
        for fn, faulty, description in rows
    ]
