"""Making a variant must not itself crash, or make a sound function wrong."""

import torch

import harness
from harness.checks.shapes.guards import Guards
from tests.judge.kernels import judged
from tests.verdicts import raises_failure


def test_an_infinite_slope_in_another_entry_is_no_fault():
    x, exponent = torch.tensor([0.0, 0, 0, 2, 0.5]), torch.tensor([2.0, 3, 2.5, 0, 1])
    assert judged(lambda x, p: x**p, x, exponent, reference=torch.pow, checks=["modes"]).status == "passed"


def test_a_dispatch_mode_of_ours_keeps_the_conjugates_inside_a_kernel():
    x = torch.randn(5, 3, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))
    with Guards():
        watched = torch.linalg.pinv(x)
    assert torch.equal(watched, torch.linalg.pinv(x))


def test_the_largest_integer_has_no_boundary_beyond_it():
    x = torch.tensor([3, 2**31 - 1, 7, 5], dtype=torch.int32)
    assert judged(lambda x: x > 4, x, reference=lambda x: x.gt(4), checks=["values"]).status == "passed"


def test_a_stale_cache_is_found_even_if_it_happens_to_hold_the_examples_values(verdicts_only):
    kept = []

    def with_a_cached_weight(x, weight):
        kept.extend([] if kept else [weight.detach().clone()])
        return x * (weight + (kept[0] - weight).detach())

    def fresh(x, weight):
        # As with a cache by address, where every new tensor lands on the old one's.
        return with_a_cached_weight(x, weight) if weight._version else x * weight

    x, weight = torch.randn(4, 8), torch.randn(8, requires_grad=True)
    with_a_cached_weight(x, weight)
    with raises_failure(match="updated in place"):
        harness.check(fresh, x, weight, reference=torch.mul, checks=["output", "gradient", "modes"])
