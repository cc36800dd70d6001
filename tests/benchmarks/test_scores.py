"""The harness and today's tools on the zoo: faults caught, sound functions flagged, and causes named."""

import warnings
from collections import Counter
from functools import partial

import pytest
import torch

from tests.failures.hints import diagnosed
from tests.zoo import FAULTY, SOUND

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# The whole Jacobian of a larger example takes too long, and too much memory.
LARGEST_JACOBIAN = 5000


def leaves(entry, dtype):
    inputs = entry.example(dtype)
    if dtype is torch.float64:
        inputs = [x.to(torch.complex128) if torch.is_tensor(x) and x.is_complex() else x for x in inputs]
    inexact = (torch.is_tensor(x) and (x.is_floating_point() or x.is_complex()) for x in inputs)
    return [x.requires_grad_() if wanted else x for x, wanted in zip(inputs, inexact)]


def gradcheck(entry, dtype, fast_mode):
    """In float64 whatever the dtype, as its documentation asks."""
    inputs = leaves(entry, torch.float64)
    if fast_mode or inputs[0].numel() <= LARGEST_JACOBIAN:
        check = torch.autograd.gradgradcheck if entry.options.get("order") == 2 else torch.autograd.gradcheck
        check(entry.fn, inputs, fast_mode=fast_mode, check_undefined_grad=False)


def assert_close(entry, dtype):
    """Outputs, and gradients for a random cotangent, beside the reference in the same dtype."""
    sides = []
    for fn in (entry.fn, entry.reference):
        inputs = leaves(entry, dtype)
        outputs = fn(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        cotangents = [torch.randn(each.shape, dtype=each.dtype) for each in outputs]
        wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
        sides.append([*outputs, *torch.autograd.grad(outputs, wanted, cotangents, materialize_grads=True)])
    torch.testing.assert_close(*sides)


TOOLS = {
    "harness.check": lambda entry, dtype: entry.check(dtype),
    "harness.check, no reference": lambda entry, dtype: entry.check(dtype, alone=True),
    "gradcheck": partial(gradcheck, fast_mode=False),
    "gradcheck(fast_mode=True)": partial(gradcheck, fast_mode=True),
    "assert_close": assert_close,
}


def flags(tool, entry, dtype):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            tool(entry, dtype)
    except NotImplementedError:
        return False
    except (AssertionError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("name", TOOLS)
def test_score(name, benchmark, note, verdicts_only):

    def score():
        caught = Counter(entry.kind for entry in FAULTY if flags(TOOLS[name], entry, entry.dtype))
        return caught, sum(any(flags(TOOLS[name], entry, dtype) for dtype in DTYPES) for entry in SOUND)

    caught, flagged = benchmark.pedantic(score)
    note(**{f"{name} caught": caught.total()}, of=len(FAULTY), flagged=flagged, of_sound=len(SOUND), **caught)


def test_diagnoses(benchmark, note):
    named = benchmark.pedantic(lambda: [(entry, diagnosed(entry)) for entry in FAULTY])
    given = [set(causes) <= set(entry.causes) for entry, causes in named if causes]
    note(faults=len(named), diagnosed=len(given), right=sum(given))
