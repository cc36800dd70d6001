"""References that give no gradient, that share a kernel with the function, or that are the function."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.frontends.checking import NO_VARIANTS, doubled_gradient, fails, passes, unproved
from tests.zoo.entries import custom

GRAPHLESS = {
    "no_grad": torch.no_grad()(torch.sin),
    "detached": lambda x: torch.from_numpy(np.sin(x.detach().numpy())),
    "numpy": lambda x: torch.from_numpy(np.sin(x.numpy())),
    "array": lambda x: np.sin(x.numpy()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", GRAPHLESS)
def test_a_reference_without_a_gradient_is_differenced(x, name, dtype):
    x, reference = x.to(dtype), GRAPHLESS[name]
    assert "finite differences" in passes(torch.sin, x, reference=reference).notes[0]
    fails("gradient to x is wrong", lambda x: doubled_gradient(x).sin(), x, reference=reference)
    fails("the output is wrong", lambda x: x.cos(), x, reference=reference)


def test_a_reference_that_is_partly_numpy_is_told_what_to_do(x):
    def reference(x, w):
        return GRAPHLESS["detached"](x) * w

    fails("no gradient to x. .* under no_grad", lambda x, w: x.sin() * w, x, x[0], reference=reference)
    passes(lambda x, w: x.sin() * w, x, x[0], reference=torch.no_grad()(reference))


def test_a_differenced_reference_serves_the_variants_too(x):
    def reference(x, w):
        return torch.from_numpy(np.maximum(x.numpy() + w.numpy(), 0).sum(-1))

    def wrong_if_strided(x, w):
        return ((x if x.is_contiguous() else doubled_gradient(x)) + w).relu().sum(-1)

    passes(lambda x, w: (x + w).relu().sum(-1), x, x[0] + 1, reference=reference, skip=["shapes"])
    fails("transposed", wrong_if_strided, x, x[0] + 1, reference=reference, skip=["shapes", "values"])


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("factor", [1, 2])
def test_a_replaced_kernel_that_both_sides_run(x, factor):
    library = torch.library.Library("aten", "IMPL")
    library.impl("silu_backward", lambda g, x: factor * g * x.sigmoid() * (1 + x * (-x).sigmoid()), "CPU")
    try:
        verdict = unproved if factor == 1 else fails
        verdict(
            "replaced kernel for aten::silu_backward",
            lambda x: functional.silu(x),
            x,
            reference=functional.silu,
        )
        if factor == 1:
            passes(functional.silu, x, reference=lambda x: x * x.sigmoid())
    finally:
        library._destroy()
    passes(lambda x: functional.silu(x), x, reference=functional.silu)


def test_a_custom_backward_that_both_sides_run_must_be_confirmed(x):
    sine = custom(torch.sin, lambda g, x: g * x.cos())
    passes(lambda x: 2 * sine(x), x, reference=lambda x: sine(x) + sine(x))
    both = (lambda x: 2 * doubled_gradient(x), x)
    unproved("share the backward", *both, reference=lambda x: doubled_gradient(x) * 2)
    passes(*both, reference=lambda x: doubled_gradient(x) * 2, skip=[*NO_VARIANTS, "gradcheck"])


def test_the_function_as_its_own_reference_is_no_reference(x):
    unproved("the reference is the function itself", torch.sin, x, reference=torch.sin)
    fails("gradient to input 0 is wrong", doubled_gradient, x, reference=doubled_gradient)


def test_an_input_that_the_reference_refuses_a_gradient_to_is_named(x):
    def loss(x, weight):
        return functional.cross_entropy(x, torch.arange(4), weight)

    result = passes(lambda x, weight: loss(x, weight), x, x[0].abs(), reference=loss)
    assert "refuses a gradient to weight" in result.notes[0]
    unproved("refuses a gradient to weight", loss, x, x[0].abs())
