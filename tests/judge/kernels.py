"""Short ways to run one check, and kernels that several of these tests share."""

import warnings
from functools import partial

import torch

import harness
from tests.zoo.entries import custom, vjp_of

EXAMPLE_ONLY = ("output", "gradient")
# By allowance: what judges its sound kernel or, given `wrong`, the faulty one.
KERNELS = {}


def needs(allowance):
    return partial(KERNELS.setdefault, allowance)


def judged(fn, *inputs, checks=EXAMPLE_ONLY, **options):
    """The Result, whatever its status."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return harness.check(fn, *inputs, checks=checks, **options)
    except harness.VerificationError as error:
        return error.result


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def with_backward_times(factor, fn):
    backward = vjp_of(fn)
    return custom(fn, lambda g, *inputs: tuple(factor * each for each in backward(g, *inputs)))
