"""A labelled kernel with its reference and one example."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    why: str
    build: Callable


def sound(name, why, make, reference, example, **settings):
    return Entry(name, False, why, _builder(name, lambda: make(None), reference, example, settings))


def faulty(name, why, make, fault, reference, example, **settings):
    return Entry(name, True, why, _builder(name, lambda: make(fault), reference, example, settings))


def _builder(name, make, reference, example, settings):
    def build(**changes):
        """Return (fn, reference, args, kwargs). Only confirm.py changes the example's settings."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(name.encode()))
            fn, plain = make(), reference
            if isinstance(fn, torch.nn.Module):
                plain = reference()
                plain.load_state_dict(fn.state_dict())
            return fn, plain, *example(**settings | changes)

    return build
