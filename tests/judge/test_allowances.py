"""Each allowance has a sound kernel that fails without it, and a wrong one just beyond it."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

import harness
from harness.model.allowances import ALLOWANCES, withheld
from tests.comparing import loops  # noqa: F401  It adds to KERNELS.
from tests.judge import unfair_variants  # noqa: F401  It adds to KERNELS.
from tests.judge.kernels import KERNELS, judged, needs, randn
from tests.tasks import excused  # noqa: F401  It adds to KERNELS.
from tests.verdicts import raises_failure
from tests.zoo.entries import custom


@needs("floor")
def tanh_from_sigmoid(wrong):
    return judged(lambda x: 2 * torch.sigmoid(2 * x) - 1 + wrong * 3e-6, randn(512), reference=torch.tanh)


@needs("underflow")
def flushing_exp(wrong):
    least = torch.finfo(torch.float32).tiny * (4 if wrong else 1)
    x = torch.linspace(-95, -84, 64)
    return judged(lambda x: x.exp() * (x.exp() >= least), x, reference=torch.exp, checks=["output"])


@needs("quantisation")
def cast_to_8_bits(wrong):
    def kernel(x):
        return (x * (1 - wrong / 64)).to(torch.float8_e4m3fn)

    def reference(x):
        return x * 1.0 if x.dtype == torch.float64 else x.to(torch.float8_e4m3fn)

    return judged(kernel, randn(256), reference=reference)


@needs("hard-values")
def sigmoid_from_tanh(wrong):
    def kernel(x):
        return (1 + torch.tanh(x / 2)) / 2 + wrong * 1e-5 * (x < -15)

    return judged(kernel, -randn(8, 32).abs() - 1, reference=torch.sigmoid, checks=["values"])


@needs("other-sizes")
def rougher_when_long(wrong):
    def kernel(x):
        return x * (1 + (x.shape[-1] > 64) * (2e-5 if wrong else 4e-6))

    return judged(kernel, randn(4, 32), reference=lambda x: x * 1.0, checks=["shapes"])


@needs("declared-precision")
def product_in_tf32(wrong):
    def product(a, b):
        dtype = torch.bfloat16 if wrong else torch.float16
        return a.to(dtype).float() @ b.to(dtype).float()

    inputs = randn(64, 64), randn(64, 64, seed=1)
    return judged(product, *inputs, reference=torch.mm, precision="tf32", checks=["output"])


@needs("slack")
def approximate_exp(wrong):
    error = 1e-3 if wrong else 1e-4
    return judged(lambda x: x.exp() * (1 + error), randn(64), reference=torch.exp, slack=100)


@needs("narrow-reference")
def through_bfloat16(wrong):
    def kernel(x):
        return x.bfloat16().sin().float() * (1.1 if wrong else 1)

    return judged(kernel, randn(64), reference=lambda x: x.bfloat16().sin().to(x.dtype))


@needs("long-sum")
def one_term_at_a_time(wrong):
    def kernel(x):
        return torch.from_numpy(x.detach().numpy().cumsum(-1)[..., -1].copy()) * (1 + wrong * 1e-4)

    return judged(kernel, randn(16, 1 << 17).abs(), reference=lambda x: x.sum(-1), checks=["output"])


@needs("equal-terms")
def the_same_term_again_and_again(wrong):
    def kernel(x):
        terms = x.detach().numpy().repeat(1 << 14, -1)
        return torch.from_numpy(terms.cumsum(-1)[..., -1].copy()) * (1 + wrong * 1e-2)

    return judged(kernel, randn(16, 1), reference=lambda x: x.expand(-1, 1 << 14).sum(-1), checks=["output"])


@needs("logsumexp")
def softmax_from_logsumexp(wrong):
    def kernel(x):
        return (x - x.logsumexp(-1, keepdim=True)).exp() * (1 + wrong * 1e-2)

    x = randn(16, 16) + 1000 + 10 * torch.eye(16)
    return judged(kernel, x, reference=lambda x: x.softmax(-1), checks=["output"])


@needs("factorization")
def small_eigenvalues(wrong):
    scales = torch.logspace(-2, 1, 8)
    a = randn(8, 8, 8)
    a = (a @ a.mT) * scales * scales[:, None]
    values = torch.linalg.eigvalsh
    return judged(lambda a: values(a) + wrong * 0.02, a, reference=values, checks=["output"])


@needs("fused-norm")
def groups_of_one(wrong):
    def norm(x, weight):
        return torch.native_group_norm(x, weight, None, 8, 4, 1, 4, 1e-5)[0]

    def kernel(x, weight):
        scale = weight[:, None] * 1e-5**-0.5
        return x * scale - x * weight[:, None] * 1e-5**-0.5 + wrong * 0.01

    return judged(kernel, randn(8, 4, 1), randn(4, seed=1), reference=norm, checks=["output"])


@needs("coordinates")
def stretch(wrong):
    resize = partial(functional.interpolate, size=1777, mode="linear")
    return judged(lambda x: resize(x) + wrong * 1e-2, randn(1, 1, 1000), reference=resize)


@needs("overflow")
def exp_in_float16(wrong):
    def kernel(x):
        return x.exp().where(x.exp() < 50_000, math.inf) if wrong else x.exp()

    x = torch.linspace(8, 11.5, 64).half()
    return judged(kernel, x, reference=torch.exp, checks=["output"])


@needs("undefined")
def no_slope_outside_the_domain(wrong):
    kernel = custom(torch.log, lambda g, x: (g / x).where(x > wrong * 0.1, 0))
    return judged(kernel, torch.linspace(-0.2, 2, 32), reference=torch.log)


@needs("tie")
def relu_with_a_slope_at_zero(wrong):
    kernel = custom(torch.relu, lambda g, x: g * ((x > 0) + (x == 0) * (1.1 if wrong else 1)))
    return judged(kernel, torch.arange(-8.0, 8), reference=torch.relu)


@needs("wide-tie")
def median_of_equals(wrong):
    def backward(g, x):
        return (torch.arange(len(x)) == 17) * g * (1.1 if wrong else 1)

    x = torch.cat([torch.ones(101), torch.linspace(2, 3, 50), torch.linspace(-1, 0, 50)])
    return judged(custom(torch.median, backward), x, reference=torch.median)


@needs("near-kink")
def relu_of_a_rounded_sum(wrong):
    def reference(x, y):
        return (x + y - 1).relu()

    def backward(g, x, y):
        passed = g * ((x + y) - 1 > wrong * 0.1)
        return passed, passed

    x = torch.linspace(0.9, 1.1, 64).bfloat16()
    y = torch.linspace(1e-3, 3e-3, 64).bfloat16()
    return judged(custom(reference, backward), x, y, reference=reference)


@needs("other-algorithm")
def scan_in_logarithms(wrong):
    def recurrence(gate, x):
        states = [torch.zeros_like(x[0])]
        for decay, term in zip(gate, x):
            states.append(decay * states[-1] + term)
        return torch.stack(states[1:])

    def kernel(gate, x):
        total, later = gate.log().cumsum(0), torch.ones(12, 12, dtype=torch.bool).tril()
        weights = (total[:, None] - total).masked_fill(~later[..., None], -math.inf).exp()
        return (weights * x).sum(1) * (1 + wrong * 1e-5)

    return judged(kernel, randn(12, 64).sigmoid(), randn(12, 64, seed=1), reference=recurrence)


@needs("derivative-formula")
def tangent_of_a_cube(wrong):
    def tangent(t, x):
        return t * (3 * ((x + 8) ** 2 - 16 * x - 64)) * (1.01 if wrong else 1)

    kernel = custom(lambda x: x**3, lambda g, x: 3 * g * x**2, tangent)
    return judged(kernel, randn(64), reference=lambda x: x**3, checks=["forward-mode"])


@needs("approximation")
def root_by_iteration(wrong):
    def root(x):
        y = torch.ones_like(x)
        while ((y * y - x).abs() > 1e-9).any():
            y = y + (x - y * y) / 4
        return y

    kernel = custom(root, lambda g, x: g / (2 * x.sqrt()) * (1 + wrong * 1e-6))
    return judged(kernel, randn(32, dtype=torch.float64).abs() / 4 + 1, checks=["gradcheck"])


@needs("symmetric")
def solve_by_cholesky(wrong):
    def kernel(a, b):
        if wrong:
            return torch.linalg.solve(a + (a.mT - a) / 2 - (a.mT - a).detach() / 2, b)
        return torch.cholesky_solve(b, torch.linalg.cholesky(a))

    root = randn(4, 4)
    inputs = root @ root.T + torch.eye(4), randn(4, 2, seed=1)
    return judged(kernel, *inputs, reference=torch.linalg.solve, checks=["gradient"])


def test_every_allowance_is_tested():
    assert KERNELS.keys() == ALLOWANCES.keys()


@pytest.mark.parametrize("name", KERNELS)
def test_a_sound_kernel_passes_and_the_result_names_the_allowance(name):
    result = KERNELS[name](False)
    assert (result.status, name in result.allowances) == ("passed", True)


@pytest.mark.parametrize("name", KERNELS)
def test_the_sound_kernel_needs_it(name):
    # Two looser rules come last, and would stand in for it.
    with withheld(name, "near-kink", "other-algorithm"):
        assert KERNELS[name](False).status == "failed"


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_just_beyond_it_fails(name):
    assert KERNELS[name](True).status == "failed"


def test_a_nan_that_is_excused_is_listed_as_excused():
    outcome = KERNELS["no-answer"](False).checks["values"]
    assert [why.split(":")[0] for why in outcome.excused.values()] == ["no-answer"] * 2
    assert not outcome.excused.keys() & outcome.not_checked.keys()


def test_squares_that_overflow_float16_are_no_near_kink():
    def norm(x):
        return x / x.square().sum(-1, keepdim=True).sqrt()

    x = (400 * torch.linspace(0.7, 1.3, 32)).reshape(4, 8).half()
    options = {"reference": norm, "checks": ["output"]}
    assert harness.check(lambda x: norm(x.float()).half(), x, **options).status == "passed"
    with raises_failure():
        harness.check(lambda x: norm(x), x, **options)
