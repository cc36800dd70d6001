"""Sound functions on which naive finite differences go wrong, each beside a fault that must still show."""

import numpy as np
import pytest
import torch
from torch import distributions

import harness
from tests.frontends.checking import NO_VARIANTS, doubled_gradient, fails, passes, unproved
from tests.zoo.entries import custom

pytestmark = pytest.mark.usefixtures("verdicts_only")
BOTH_MODES = {"checks": ["output", "gradient", "forward-mode"], "skip": []}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def definite(dtype=torch.float32):
    root = torch.randn(4, 4, dtype=dtype)
    return root @ root.mH + 4 * torch.eye(4)


def by_cholesky(a, b):
    return torch.cholesky_solve(b, torch.linalg.cholesky(a))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("reference", [lambda a, b: torch.linalg.solve((a + a.mH) / 2, b), None])
def test_a_symmetric_matrix_moves_symmetrically(reference, dtype):
    passes(by_cholesky, definite(dtype), torch.randn(4, 2, dtype=dtype), reference=reference, **BOTH_MODES)


def test_a_gradient_that_is_wrong_off_the_diagonal_of_a_symmetric_matrix_fails():
    halved = custom(torch.clone, lambda g, a: g.tril())
    fails("6 of 16 elements(.|\n)*mirror image", lambda a: torch.linalg.cholesky(halved(a)), definite())


def test_a_triangular_matrix_moves_in_its_triangle():
    factor, b = torch.linalg.cholesky(definite()), torch.randn(4, 2)
    passes(torch.cholesky_solve, b, factor)
    fails("10 of 16 elements", lambda b, factor: torch.cholesky_solve(b, doubled_gradient(factor)), b, factor)


def test_a_multiple_of_the_identity_still_moves():
    fails("the gradient", doubled_gradient, 2 * torch.eye(4))


@pytest.mark.parametrize(
    ("draw", "names"),
    [
        (lambda a, b: distributions.Gamma(a, b).rsample(), '"gradient to a"'),
        (lambda a, b: distributions.StudentT(a + 2, b).rsample(), '"gradient to a"'),
        (lambda a, b: distributions.Dirichlet(a).rsample() * b, '"gradient to a"'),
        (lambda a, b: distributions.Beta(a, b).rsample(), '"gradient to a", "gradient to b"'),
    ],
)
def test_a_gradient_through_a_rejection_sampler_is_unproved(draw, names):
    unproved(rf"rejection sampler; waive that with skip=\[{names}\]", draw, *torch.rand(2, 3, 4) + 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [distributions.Gamma, distributions.Normal])
def test_the_other_gradients_of_a_sample_are_checked(kind):
    a, b = torch.rand(2, 3, 4) + 0.5
    skip = [name for name in NO_VARIANTS if name != "modes"]
    passes(lambda a, b: kind(a, b).rsample(), a, b.clone().requires_grad_(), skip=[*skip, "vmap", "autocast"])
    fails("the gradient to b", lambda a, b: kind(a, doubled_gradient(b)).rsample(), a, b)


@pytest.mark.parametrize("reference", [lambda x: torch.from_numpy(np.sin(x.numpy())), None])
def test_a_gradient_need_be_no_more_exact_than_its_dtype(reference):
    def sine(error):
        return custom(torch.sin, lambda g, x: g * x.cos() * (1 + error))

    x = torch.randn(4, 8)
    passes(sine(2**-22), x, reference=reference)
    fails("the gradient", sine(2**-15), x, reference=reference)
    fails("the gradient", sine(2**-22), x.double(), reference=reference)


@pytest.mark.slow
def test_a_very_long_sort_in_float16_has_ties_that_move_alike():
    torch.manual_seed(1)
    others = [name for name in harness.engine.variants_of("shapes") if name != "very-long"]
    options = {"checks": ["gradient", "shapes"], "skip": others}
    assert harness.check(lambda x: x.sort(-1).values, torch.randn(4, 8).half(), **options).status == "passed"
