"""The harness and today's tools on each blind set. Every tool gets the same example, and no option."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch.autograd.gradcheck import GradcheckError
from torch.utils import _pytree as pytree

import harness
from tests.zoo.blind import SETS

# The whole Jacobian of a larger example takes too long, so gradcheck gets its fast mode.
LARGEST_JACOBIAN = 1000


def check(fn, reference, args, kwargs, **options):
    harness.check(fn, *args, kwargs=kwargs, reference=reference, **options)


def wanting_gradients(*trees):
    return [each for each in pytree.tree_leaves(trees) if getattr(each, "requires_grad", False)]


def assert_close(fn, reference, args, kwargs):
    """Outputs, and gradients for a random cotangent, beside the reference in the same dtype."""
    sides = []
    for each in (fn, reference):
        torch.manual_seed(0)
        own_args, own_kwargs = copy.deepcopy((args, kwargs))
        outputs = pytree.tree_leaves(each(*own_args, **own_kwargs))
        parameters = list(each.parameters()) if isinstance(each, torch.nn.Module) else []
        tracked, leaves = wanting_gradients(outputs), wanting_gradients(own_args, own_kwargs, parameters)
        torch.manual_seed(1)
        cotangents = [torch.randn(output.shape, dtype=output.dtype) for output in tracked]
        gradients = tracked and torch.autograd.grad(tracked, leaves, cotangents, materialize_grads=True)
        sides.append([*outputs, *gradients])
    torch.testing.assert_close(*sides)


def gradcheck(fn, reference, args, kwargs):
    """In float64, as its documentation asks. A kernel that refuses float64 is not judged."""

    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    leaves, layout = pytree.tree_flatten(pytree.tree_map_only(torch.Tensor, widened, (args, kwargs)))
    fn = fn.double() if isinstance(fn, torch.nn.Module) else fn

    def flat(*leaves):
        args, kwargs = pytree.tree_unflatten(list(leaves), layout)
        return tuple(wanting_gradients(fn(*args, **kwargs)))

    size = sum(each.numel() for each in wanting_gradients(leaves))
    try:
        if size:
            torch.autograd.gradcheck(
                flat, leaves, fast_mode=size > LARGEST_JACOBIAN, check_undefined_grad=False
            )
    except GradcheckError as error:
        raise AssertionError from error
    except (AssertionError, RuntimeError, TypeError, ValueError):
        pass


TOOLS = {
    "check": check,
    "check_without_variants": partial(check, checks=["output", "gradient"]),
    "assert_close": assert_close,
    "gradcheck": gradcheck,
}


def rejects(tool, entry):
    """An unproved check counts against the harness both ways: it catches no fault, and is a false alarm."""
    example = entry.build()
    try:
        with warnings.catch_warnings(action="ignore"):
            tool(*example)
    except harness.Unproved:
        return not entry.faulty
    except (AssertionError, RuntimeError, harness.UsageError):
        return True
    return False


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("name", SETS)
def test_score(name, tool, benchmark, note, verdicts_only):
    rejected = benchmark.pedantic(lambda: [each for each in SETS[name] if rejects(TOOLS[tool], each)])
    faulty, caught = (sum(each.faulty for each in entries) for entries in (SETS[name], rejected))
    note(caught=caught, of=faulty, flagged=len(rejected) - caught, of_sound=len(SETS[name]) - faulty)
