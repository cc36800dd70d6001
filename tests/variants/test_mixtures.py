"""What a mixture's failure says, and sound functions that one made-up input is no fair test of."""

from itertools import combinations, product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import harness
from harness.checks.values.covering import covering
from tests.variants.checking import failure
from tests.variants.mixtures import damped, hard_targets
from tests.variants.test_special_inputs import only
from tests.zoo.entries import custom

pytestmark = [
    pytest.mark.usefixtures("verdicts_only"),
    pytest.mark.filterwarnings("ignore:.*no variant applies"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def passes(variant, fn, *inputs, **options):
    return harness.check(fn, *inputs, **only(variant), **options, strict=False).status == "passed"


@pytest.mark.parametrize("seed", range(3))
def test_a_failure_names_only_the_changes_that_it_needs(seed):
    def kernel(x, step, dampening=0.0):
        return x - x * dampening

    result = failure(
        harness.check, kernel, torch.randn(6, 8), 5, reference=damped, seed=seed, **only("combined")
    )
    assert result.finding.sample.detail == "with dampening set to 0.25, and argument 1 set to 1"


def test_a_waived_size_is_not_mixed_in():
    def kernel(x, doubled=False):
        return x * (1 + doubled) * (len(x) > 1)

    options = {"reference": lambda x, doubled=False: x * (1 + doubled), "checks": ["output", "values"]}
    assert failure(harness.check, kernel, torch.randn(6, 8), **options).finding.sample.variant == "combined"
    assert harness.check(kernel, torch.randn(6, 8), **options, skip=["size-1"]).status == "passed"


def test_the_order_of_a_norm_is_known_by_its_use():
    def total(a, b, order, outer=None):
        norms = torch.stack([torch.linalg.vector_norm(x, order) for x in (a, b)])
        return torch.linalg.vector_norm(norms, min(order, outer or order))

    def plain(a, b, order):
        return torch.linalg.vector_norm(torch.cat([a, b]), order)

    inputs = (*torch.randn(2, 7), 2.0)
    assert passes("arguments", total, *inputs, reference=plain)
    assert passes("far-arguments", total, *inputs, reference=plain)
    failure(harness.check, lambda *given: total(*given, 9), *inputs, reference=plain, **only("far-arguments"))


def test_sizes_that_the_reference_only_zips_stay_equal():
    def plain(rows, weights):
        return sum(row * weight for row, weight in zip(rows, weights)) / weights.sum()

    def kernel(rows, weights):
        weights = weights[: len(rows)]
        return weights @ rows / weights.sum()

    assert passes("size-7", kernel, torch.randn(4, 3), torch.rand(4) + 1, reference=plain)


def test_an_empty_row_is_not_of_unit_length():
    def plain(a, b):
        return (a[:, None] - b).square().sum(-1)

    rows, options = [functional.normalize(torch.randn(count, 6)) for count in (4, 7)], only("size-0")
    options["skip"].append("gradient")
    assert harness.check(lambda a, b: 2 - 2 * a @ b.T, *rows, reference=plain, **options).status == "passed"


def test_a_backward_may_raise_on_an_empty_axis_but_not_on_another():
    def check(variant, least):
        kernel = custom(torch.sin, lambda g, x: g * x.cos() if len(x) >= least else g.new_zeros(9, 9))
        return harness.check(kernel, torch.randn(4, 3), reference=torch.sin, **only(variant))

    assert check("size-0", 1).checks["shapes"].excused
    failure(check, "size-1", 2)


def test_sorted_rows_of_a_table_are_no_offsets():
    def kernel(table, rows, grads):
        return table.index_copy(0, rows, table[rows] + grads)

    inputs = torch.randn(12, 3), torch.tensor([0, 2, 3, 7, 9]), torch.randn(5, 3)
    assert passes(
        "empty-sequence", kernel, *inputs, reference=lambda table, rows, g: table.index_add(0, rows, g)
    )


def test_dividing_by_a_count_does_not_ask_for_half_precision():
    def kernel(x, labels):
        assert x.dtype != torch.float16
        return (x / (labels >= 0).sum()).sum(0)

    result = harness.check(
        kernel,
        torch.randn(6, 8),
        torch.arange(6),
        reference=lambda x, labels: x.sum(0) / (labels >= 0).count_nonzero(),
        checks=["output", "values"],
    )
    assert not any(name.startswith("half-precision") for name in result.checks["values"].refused)


def test_an_average_of_parameters_owes_no_gradient():
    def average(share):
        @torch.no_grad()
        def update(means, params):
            for mean, p in zip(means, params):
                mean.lerp_(p, share)

        return update

    inputs = [torch.randn(3, 4), torch.randn(3)], list(nn.Linear(4, 3).parameters())
    options = {"reference": average(0.1), "skip": ["shapes", "values"]}
    assert harness.check(average(0.1), *inputs, **options).status == "passed"
    failure(harness.check, average(0.11), *inputs, **options)


def test_a_step_may_write_only_every_few_calls():
    def step(rate):
        @torch.no_grad()
        def accumulate(p, g, total, state):
            total += g
            state["calls"] += 1
            if state["calls"] % 4 == 0:
                p.sub_(total, alpha=rate)

        return accumulate

    inputs, options = (
        (*torch.randn(3, 5), {"calls": 1}),
        {"reference": step(0.1), "checks": ["output", "state", "modes"]},
    )
    assert harness.check(step(0.1), *inputs, **options).status == "passed"
    assert "is wrong" in failure(harness.check, step(0.2), *inputs, **options).message


class Counted(nn.Module):
    def __init__(self, reads=None):
        super().__init__()
        self.reads = reads
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        if self.reads is not None:
            self.seen = getattr(self, "seen", int(self.calls) - 1 if self.reads else 0) + 1
        return x / getattr(self, "seen", int(self.calls))


def test_a_fresh_module_resumes_from_a_checkpoint():
    assert passes("loaded", Counted(True), torch.randn(4, 3), reference=Counted())
    result = failure(harness.check, Counted(False), torch.randn(4, 3), reference=Counted(), **only("loaded"))
    assert "in a fresh module" in result.message


def test_an_odd_size_is_looked_into_at_a_small_even_one():
    seen = []

    def reference(x):
        seen.append(x.shape[-1])
        return x.sin()

    failure(
        harness.check,
        lambda x: x.sin() + x.shape[-1] % 2,
        torch.randn(2, 8),
        reference=reference,
        **only("size-7"),
    )
    assert max(seen) < 50


@pytest.mark.parametrize("fn, shapes", [(torch.pdist, [(5, 3)]), (torch._weight_norm, [(5, 3), (5, 1)])])
def test_a_kernel_that_crashes_on_nothing_gets_no_empty_axis(fn, shapes):
    result = harness.check(fn, *map(torch.randn, shapes), **only("size-0"), strict=False)
    assert "would kill the process" in str(result.checks["shapes"].not_checked)


def test_positions_keep_their_range_although_they_ignore_a_shift():
    def apart(x):
        return x[:, None] - x

    def kernel(x):
        return apart(x.clamp(0, 1))

    assert passes("scaled", kernel, torch.rand(9), reference=apart)
    logits = torch.rand(4, 9)
    failure(
        harness.check,
        lambda x: x.clamp(0, 1).softmax(-1),
        logits,
        reference=lambda x: x.softmax(-1),
        **only("scaled"),
    )


@pytest.mark.parametrize("counts", [[2, 2], [5, 3, 2, 5, 4], [2] * 12])
def test_every_pair_of_changes_meets(counts):
    rows = list(covering(counts, np.random.default_rng(0)))
    for a, b in combinations(range(len(counts)), 2):
        assert {(row[a], row[b]) for row in rows} >= set(product(range(1, counts[a]), range(1, counts[b])))
    assert len(rows) < 32


def test_a_loss_that_is_not_linear_in_its_targets_may_take_them_to_be_hard():
    def focal(x, target):
        right = torch.where(target == 1, x.sigmoid(), 1 - x.sigmoid())
        return -((1 - right) ** 2 * right.log()).mean()

    def kernel(x, target):
        logit = x * (2 * target - 1)
        return (logit.neg().sigmoid().square() * functional.softplus(-logit)).mean()

    assert passes("loosened", kernel, *hard_targets(), reference=focal)


def test_infinity_may_stand_for_a_pole_but_not_for_a_large_number():
    def check(least):
        def reference(x, gap):
            return x / (gap + least)

        return harness.check(
            lambda x, gap: x / (gap and gap + least),
            torch.randn(4, 3),
            0.5,
            reference=reference,
            **only("arguments"),
        )

    assert "as good as infinite" in str(check(1e-18).checks["values"].excused)
    failure(check, 1e-6)


def test_a_size_that_has_failed_alone_is_not_mixed_in():
    def kernel(x, doubled=False):
        return x * (1 + doubled) * (x.numel() > 1)

    options = {"reference": lambda x, doubled=False: x * (1 + doubled), "skip": ["gradient"]}
    assert failure(harness.check, kernel, torch.randn(6, 8), **options).failed_checks == ["shapes"]


def test_a_step_must_reach_the_last_of_many_tensors():
    def step(most):
        def update(params, grads):
            for start in range(0, min(len(params), most), 8):
                torch._foreach_sub_(params[start : start + 8], grads[start : start + 8])

        return torch.no_grad()(update)

    @torch.no_grad()
    def plain(params, grads):
        for p, g in zip(params, grads):
            p -= g

    inputs = [[torch.randn(3, 4), torch.randn(3)] for _ in range(2)]
    options = {"reference": plain, "checks": ["output", "modes"]}
    assert harness.check(step(1000), *inputs, **options).status == "passed"
    assert "lists of about 70" in failure(harness.check, step(64), *inputs, **options).message


def test_an_edge_list_keeps_its_two_rows():
    def product(x, edges):
        return x[edges[0]] * x[edges[1]]

    inputs = torch.randn(6), torch.tensor([[0, 1, 1, 3, 5], [1, 2, 2, 4, 0]])
    assert passes("size-7", lambda x, edges: x[edges].prod(0), *inputs, reference=product)


def test_two_single_indices_are_no_graph():
    def kernel(x, rows, columns):
        return x[rows, columns] + (rows.ndim == 0)

    inputs = torch.randn(9, 9), torch.tensor([0, 4, 4, 8, 2]), torch.tensor([3, 1, 7, 7, 5])
    assert passes("batch-axes", kernel, *inputs, reference=lambda x, rows, columns: x[rows, columns])
