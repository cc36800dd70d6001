"""The entry type, and the helpers that build entries."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch


@dataclass(frozen=True)
class Entry:
    """A labelled candidate; `build()` returns `(candidate, reference, args, kwargs)`."""

    name: str
    faulty: bool
    description: str
    build: Callable[[], tuple]


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def widen(x):
    """Promote half precision to float32, and leave float64 alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rows(x):
    return x.reshape(-1, x.shape[-1])


def _instantiate(definition):
    torch.manual_seed(11)
    return definition() if isinstance(definition, type) else definition


def _build(candidate, reference, example):
    with torch.random.fork_rng(devices=[]):
        pair = _instantiate(candidate), _instantiate(reference)
        torch.manual_seed(12)
        return *pair, example(), {}


def family(reference, example, *, sound, faulty):
    """Make two entries that share a reference, described by the candidates' docstrings."""
    return [
        Entry(
            re.sub(r"(?<=[a-z])(?=[A-Z])", "_", candidate.__name__).lower(),
            candidate is faulty,
            candidate.__doc__,
            partial(_build, candidate, reference, example),
        )
        for candidate in (sound, faulty)
    ]
