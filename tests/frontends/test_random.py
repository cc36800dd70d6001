"""Random functions are judged by replaying the generator."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.frontends.checking import fails, passes, unproved
from tests.zoo.entries import custom


def plain(x, keep=0.7):
    return x * (torch.rand_like(x) < keep) / keep


def fused(mask_in_backward):
    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = torch.get_rng_state()
            ctx.mask = torch.rand_like(x) < 0.7
            return x * ctx.mask / 0.7

        @staticmethod
        def backward(ctx, g):
            return g * mask_in_backward(ctx, g) / 0.7

    return Dropout.apply


def redrawn(ctx, like):
    with torch.random.fork_rng():
        torch.set_rng_state(ctx.state)
        return torch.rand_like(like) < 0.7


def seeded_inside(x):
    torch.manual_seed(3)
    return functional.dropout(x, 0.3)


GENERATOR = torch.Generator()
SOUND = {
    "stock": lambda x: functional.dropout(x, 0.3),
    "native": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "seeded inside": seeded_inside,
    "noise": lambda x: x * torch.randn_like(x),
    "own generator": lambda x: x * torch.rand(x.shape, generator=GENERATOR),
    "numpy": lambda x: x * float(np.random.rand() + 1),
    "module": nn.Sequential(nn.Tanh(), nn.Dropout(0.2)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_random_function_passes(x, name):
    passes(SOUND[name], x, skip=["shapes", "values"])


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("reference", [None, plain])
def test_the_backward_must_use_the_forwards_mask(reference, dtype):
    x, options = torch.linspace(-2, 2, 2000).view(40, 50).to(dtype), {"reference": reference}
    passes(fused(lambda ctx, g: ctx.mask), x, **options, skip=["shapes", "values"])
    passes(fused(lambda ctx, g: redrawn(ctx, torch.empty_like(ctx.mask, dtype=g.dtype))), x, **options)
    fails(
        "the backward draws random numbers of its own",
        fused(lambda ctx, g: torch.rand_like(g) < 0.7),
        x,
        **options,
    )
    fails("transposed", fused(redrawn), x, **options, skip=["shapes", "values"])


def test_a_reference_that_draws_the_same_numbers_judges_the_output(x):
    passes(lambda x: x * (torch.rand(x.shape) < 0.7) / 0.7, x, reference=plain, skip=["shapes", "values"])
    fails("the output is wrong", lambda x: plain(x) * 0.7, x, reference=plain)
    fails("the output is wrong", lambda x: functional.dropout(x, 0.4), x, reference=SOUND["stock"])


def test_a_reference_that_draws_other_numbers_is_compared_in_distribution(x):
    assert "compared in distribution" in passes(SOUND["stock"], x, reference=plain).notes[0]


def test_the_same_numbers_may_be_used_in_another_way(x):
    passes(lambda x: x * (torch.rand_like(x) > 0.3) / 0.7, x, reference=plain)
    fails("the output is wrong", lambda x: x * (torch.rand_like(x) > 0.7) / 0.7, x, reference=plain)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: functional.dropout(x, 0.3) * 0.7, "the mean of the output"),
        (lambda x: functional.dropout(x, 0.4), "the mean square of the output"),
        (lambda x: x * functional.dropout(torch.ones(()), 0.3), "vary more in step"),
        (lambda x: functional.dropout(x, 0.3) * 1.005, "takes other values"),
    ],
    ids=["unscaled", "another rate", "one draw for all", "slightly mis-scaled"],
)
def test_another_distribution_fails(x, fn, words):
    fails(words, fn, x, reference=plain)


def test_randomness_that_no_seed_controls_is_unproved_without_a_reference(x):
    unproved("random whatever the seed", lambda x: plain(x) * np.random.default_rng().normal(), x)


def unseeded(in_backward, keep=0.7, inner=torch.clone, late=False):
    def mask(like):
        # A new seed for each call, which the harness cannot reset.
        return torch.from_numpy(np.random.default_rng(next(seeds)).random(like.shape) < keep) / keep

    seeds = itertools.count()

    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask, ctx.another = mask(x), mask(x)
            return x * ctx.mask

        @staticmethod
        def backward(ctx, g):
            return g * in_backward(ctx.mask, mask(g) if late else ctx.another)

    return lambda x: inner(Dropout.apply(x))


@pytest.mark.parametrize("inner", [torch.clone, lambda y: y + y.roll(1, -1)], ids=["elementwise", "mixed"])
def test_a_mask_that_no_seed_controls_is_still_followed_into_the_backward(x, inner):
    options = {"reference": lambda x: inner(plain(x))}
    assert "whatever the seed" in passes(unseeded(lambda own, new: own, inner=inner), x, **options).notes[0]
    fails("gradient to x", unseeded(lambda own, new: new, inner=inner), x, **options)
    fails("in a second backward", unseeded(lambda own, new: new, inner=inner, late=True), x, **options)
    fails("gradient to x", unseeded(lambda own, new: own * 0.7, inner=inner), x, **options)
    fails("of the output", unseeded(lambda own, new: own, 0.5, inner), x, **options)


def test_an_unseeded_mask_that_cannot_be_followed_is_unproved(x):
    def saturated(y):
        return y.cumsum(-1).tanh()

    fn = unseeded(lambda own, new: own, inner=saturated)
    unproved("pass the mask or the noise in", fn, x, reference=lambda x: saturated(plain(x)))


@pytest.mark.parametrize("reference", [None, plain])
@pytest.mark.parametrize("fresh", [False, True])
def test_a_generator_of_its_own_must_give_the_backward_the_same_mask(x, reference, fresh):
    def mask(like):
        generator = torch.Generator() if fresh else GENERATOR
        if fresh:
            generator.seed()
        return (torch.rand(like.shape, generator=generator) < 0.7) / 0.7

    fails("gradient to", custom(lambda x: x * mask(x), lambda g, x: g * mask(x)), x, reference=reference)


def with_a_seed(x, seed, keep=0.7, scale=1 / 0.7):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) < keep) * scale


def test_a_seed_that_never_advances_fails(x):
    passes(lambda x: with_a_seed(x, int(torch.randint(1 << 30, ()))), x, reference=plain)
    fails("every call draws the same", lambda x: with_a_seed(x, torch.initial_seed()), x, reference=plain)


def test_a_seed_argument_is_varied(x):
    options = {"reference": lambda x, seed: plain(x)}
    passes(with_a_seed, x, 7, **options, skip=[])
    fails("the output", partial(with_a_seed, keep=0.65, scale=1 / 0.65), x, 7, **options)
    fails("the output", partial(with_a_seed, keep=0.65), x, 7, **options)


def test_a_fixed_seed_gives_one_sample_which_must_be_large(x):
    large = x.repeat(16, 8)
    unproved("the example is too small", partial(with_a_seed, seed=7), x, reference=plain)
    passes(partial(with_a_seed, seed=7), large, reference=plain)
    fails("the output", partial(with_a_seed, seed=7, keep=0.6), large, reference=plain)
    fails("the output", partial(with_a_seed, seed=7, scale=1.4), large, reference=plain)


def test_stochastic_rounding_with_other_draws_and_a_straight_through_gradient(x):
    def rounded(factor):
        return custom(lambda x: x.floor() + (torch.rand_like(x) < x - x.floor()), lambda g, x: factor * g)

    def reference(x):
        return x + ((x + torch.rand_like(x)).floor() - x).detach()

    passes(rounded(1.0), x, reference=reference)
    fails("is wrong|is not the reference's", rounded(1.1), x, reference=reference)
