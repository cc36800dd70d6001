"""Variants reach every tensor, cotangents and values of every size, and no index that would crash."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn import functional

from harness import check
from harness.engine import variants_of
from harness.variants.grouping import groups_of
from tests.variants.checking import failure
from tests.zoo.entries import custom

EXAMPLE = ["output", "gradient"]


@pytest.fixture
def x(verdicts_only):
    torch.manual_seed(0)
    return torch.randn(4, 8)


def as_if_dense(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


@pytest.mark.parametrize("count", [0, 16, 17, 40, 300])
def test_each_of_many_is_in_a_group_without_any_other(count):
    groups = list(map(set, groups_of(range(count))))
    assert len(groups) < 30
    assert all({one} == set.intersection(*(each for each in groups if one in each)) for one in range(count))


@pytest.mark.parametrize("count", [9, 20])
def test_the_last_of_many_inputs_is_varied(x, count):
    inputs, options = [x + at / 8 for at in range(count)], {"reference": lambda xs: sum(xs)}
    check(lambda xs: sum(xs[::-1]), inputs, checks=[*EXAMPLE, "layout"], **options)
    failure(check, lambda xs: sum(xs[:-1]) + as_if_dense(xs[-1]), inputs, checks=["layout"], **options)
    failure(check, lambda xs: sum(xs[:-1]) + xs[-1].clamp(max=150), inputs, checks=["values"], **options)


def test_the_last_of_many_outputs_is_used_alone(x):
    def backward(*given):
        *cotangents, _ = given
        return sum(cotangents) * any(each.any() for each in cotangents[:-1])

    def copies(x):
        return tuple(x.clone() for _ in range(6))

    result = failure(check, custom(copies, backward), x, reference=copies, checks=[*EXAMPLE, "modes"])
    assert "only output 5" in result.message


@pytest.mark.parametrize("layout", ["stepped", "offset"])
def test_an_argument_that_is_written_keeps_its_layout(x, layout):
    def step(view):
        @torch.no_grad()
        def update(p, g):
            view(p).sub_(g)

        return update

    def from_the_start(p):
        return p.as_strided(p.shape, p.stride(), 0)

    options = {
        "reference": lambda p, g: p - g,
        "mutates": ["p"],
        "checks": ["layout"],
        "skip": ["transposed"],
    }
    check(step(lambda p: p), x, x.cos(), **options)
    wrong = step(as_if_dense if layout == "stepped" else from_the_start)
    assert failure(check, wrong, x, x.cos(), **options).finding.sample.variant == layout


@pytest.mark.parametrize("reference", [torch.sin, None])
@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (lambda g: g.clamp(-10, 10), torch.float32),
        (lambda g: g.clamp(-10, 10), torch.float16),
        (lambda g: g * (g.abs() > 1e-7), torch.float32),
        (lambda g: g.half().to(g.dtype), torch.bfloat16),
    ],
    ids=["clamped", "clamped in float16", "flushed", "through float16"],
)
def test_cotangents_take_the_sizes_of_real_training(x, change, dtype, reference):
    options = {"reference": reference, "checks": [*EXAMPLE, "values"]}
    check(custom(torch.sin, lambda g, x: g * x.cos()), x.to(dtype), **options)
    kernel = custom(torch.sin, lambda g, x: change(g) * x.cos())
    assert failure(check, kernel, x.to(dtype), **options).finding.sample.variant == "cotangents"


def test_bfloat16_has_more_range_than_float16(x):
    options = {"reference": lambda x: x * 3, "checks": ["output", "values"], "skip": ["gradient"]}
    check(lambda x: (x.float() * 3).to(x.dtype), x.bfloat16(), **options)
    result = failure(check, lambda x: (x.half() * 3).to(x.dtype), x.bfloat16(), **options)
    assert result.finding.sample.variant == "range"


@pytest.mark.parametrize("seed", range(3))
def test_a_tie_is_given_cotangents_of_both_signs(seed):
    def largest(x):
        return torch.segment_reduce(x, "max", lengths=torch.tensor([2]))

    failure(check, largest, torch.tensor([3.0, 3.0]), seed=seed)


def by_hand(counts):
    def loss(x, t):
        kept = counts(t)
        return -(x.log_softmax(-1).gather(1, (t * kept)[:, None])[:, 0] * kept).sum() / kept.sum()

    return loss


@pytest.mark.parametrize(
    "reference",
    [functional.cross_entropy, "cross_entropy", by_hand(lambda t: t != -100), by_hand(lambda t: t >= 0)],
)
def test_a_label_that_the_reference_names_must_be_ignored(x, reference):
    inputs, options = (x, torch.tensor([1, 7, 3, 3])), {"reference": reference, "checks": ["values"]}
    check(lambda x, t: functional.cross_entropy(x, t), *inputs, **options)
    result = failure(check, lambda x, t: functional.cross_entropy(x, t.clamp(min=0)), *inputs, **options)
    assert "set to -100" in result.message


def test_an_index_that_nothing_checks_stays_in_range(x):
    strayed = []

    def raw(x, index):
        strayed.append(not all(0 <= each < len(x) for each in index.tolist()))
        index.data_ptr()
        return x[index % len(x)]

    for reference in (None, lambda x, index: raw(x, index) * 1):
        check(raw, torch.randn(7, 3), torch.tensor([3, 1, 3, 2, 1]), reference=reference, skip=["very-long"])
    assert strayed and not any(strayed)


@pytest.mark.slow
def test_ctc_loss_does_not_crash_the_process():
    script = """
import torch, harness
from torch.nn.functional import ctc_loss

def loss(x, *rest):
    return ctc_loss(x.log_softmax(-1), *rest)

torch.manual_seed(0)
x, lengths = torch.randn(12, 3, 6), (torch.tensor([12, 10, 11]), torch.tensor([4, 3, 2]))
# PyTorch's kernel ignores the stride of concatenated targets, and loses digits over thousands of frames.
real_faults = ["stepped", "long", "very-long"]
for targets, skip in ((torch.randint(1, 6, (3, 4)), []), (torch.randint(1, 4, (9,)), real_faults)):
    for reference in (None, lambda x, *rest: ctc_loss(x - x.logsumexp(-1, True), *rest)):
        harness.check(loss, x, targets, *lengths, reference=reference, skip=skip)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_last_of_many_sizes_is_varied():
    def whole_blocks(x):
        return x.sin() * (torch.arange(len(x)) < 64)

    torch.manual_seed(0)
    inputs, others = [torch.randn(5 + at) for at in range(20)], set(variants_of("shapes")) - {"size-65"}
    options = {"reference": lambda xs: torch.cat(xs).sin(), "checks": ["shapes"], "skip": sorted(others)}
    with mock.patch("harness.checks.shapes._at_size", return_value=[]):
        check(
            lambda xs: torch.cat([x.sin() for x in xs]), inputs, **options | {"checks": ["output", "shapes"]}
        )
        failure(
            check, lambda xs: torch.cat([*map(torch.sin, xs[:-1]), whole_blocks(xs[-1])]), inputs, **options
        )
