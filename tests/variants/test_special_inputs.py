"""Faults that need a rare input, and sound functions that inputs of our making once failed."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional

import harness
from tests.variants import mixtures, options  # noqa: F401
from tests.variants.checking import failure
from tests.variants.test_variants import CHECK_OF
from tests.variants.unshown import PAIRS
from tests.zoo.entries import custom, vjp_of


def only(variant):
    checks = [CHECK_OF[variant], *["state"] * (variant == "no-grad")]
    needs = {
        "combined": ["flags", "arguments", "far-arguments", "scaled"],
        "arguments": ["flags"],
        "optional-tensors": ["flags"],
    }
    needs |= {
        "defaults": ["flags"],
        "ignored-labels": ["arguments"],
        "empty-sequence": ["flags"],
        "whole-blocks": ["long"],
        "size-65": ["constants"],
        "no-grad": ["constants", "interleaved"],
    }
    kept = (variant, "mutation", *needs.get(variant, []))
    checks += sorted({CHECK_OF[name] for name in needs.get(variant, [])} - set(checks))
    others = [name for name in CHECK_OF if CHECK_OF[name] in checks and name not in kept]
    return {"checks": ["output", "gradient", *checks], "skip": others}


@pytest.mark.filterwarnings("ignore:.*no variant applies")
@pytest.mark.parametrize("faulty, sound", PAIRS, ids=[faulty.name for faulty, _ in PAIRS])
def test_the_variant_tells_the_two_apart(faulty, sound, verdicts_only):
    assert failure(faulty.check, **only(faulty.kind)).finding.sample.variant == faulty.kind
    assert sound.check(**only(sound.kind), strict=False).status == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("faulty, sound", PAIRS, ids=[faulty.name for faulty, _ in PAIRS])
def test_the_failure_replays_and_the_sound_one_passes_everything(faulty, sound, tmp_path):
    saved = failure(faulty.check, error_dir=tmp_path, **only(faulty.kind)).saved
    assert failure(harness.replay, saved, faulty.fn, reference=faulty.reference).finding.sample.variant
    assert harness.replay(saved, sound.fn, reference=sound.reference).status == "passed"
    assert sound.check().status == "passed"


@pytest.mark.filterwarnings("ignore:.*no variant applies")
def test_a_forward_may_rely_on_the_sign_or_the_order_that_its_example_has():
    def by_logarithms(x):
        return x.clamp_min(1e-30).log().cumsum(-1).exp()

    def by_runs(x, ids):
        return x.repeat_interleave(ids.bincount(minlength=len(x)), 0)

    gates, ids = torch.linspace(0.5, 0.9, 24).view(4, 6), torch.arange(12) // 3
    for variant, fn, reference, inputs in (
        ("negative", by_logarithms, lambda x: x.cumprod(-1), [gates]),
        ("reordered", by_runs, lambda x, ids: x[ids], [gates - 0.7, ids]),
    ):
        kernel = custom(fn, vjp_of(fn))
        assert (
            harness.check(kernel, *inputs, reference=reference, **only(variant), strict=False).status
            == "passed"
        )


def loss_in_base_two(x, labels):
    return (x * 1.442695041).mul(0.693147181).logsumexp(-1).sub(x.gather(1, labels[:, None])[:, 0]).mean()


def projected_loss(h, w, labels):
    return (h @ w.T).logsumexp(-1) - (h * w[labels]).sum(-1)


def token_loss(h, w, labels):
    return (h @ w.T).log_softmax(-1).gather(-1, labels[..., None]).mean()


def chunked_token_loss(h, w, labels):
    return sum(token_loss(rows, w, own) for rows, own in zip(h.split(1), labels.split(1))) / len(h)


def bags_in_a_loop(table, ids, offsets):
    ends = [*offsets.tolist(), len(ids)]
    return torch.stack([table[ids[start:end]].sum(0) for start, end in pairwise(ends)])


def bags_by_searching(table, ids, offsets):
    owners = torch.bucketize(torch.arange(len(ids)), offsets, right=True) - 1
    return table.new_zeros(len(offsets), table.shape[1]).index_add(0, owners, table[ids])


def expanded_square(x, y):
    return (x * x).sum(-1) - 2 * (x * y).sum(-1) + (y * 3 * y / 3).sum(-1)


def bags():
    return torch.tensor([1, 2, 4, 5, 4, 3, 2, 9]), torch.tensor([0, 4])


def alignment():
    return torch.randint(1, 6, (3, 4)), torch.tensor([12, 10, 11]), torch.tensor([4, 2, 3])


ONCE_FLAGGED = {
    "one_class": lambda: (
        loss_in_base_two,
        functional.cross_entropy,
        torch.randn(64, 1),
        torch.zeros(64).long(),
    ),
    "certain_labels": lambda: (
        projected_loss,
        lambda h, w, labels: functional.cross_entropy(h @ w.T, labels, reduction="none"),
        *(torch.randn(6, 8), torch.randn(10, 8), torch.randint(10, (6,))),
    ),
    "distance_to_itself": lambda: (
        expanded_square,
        lambda x, y: (x - y).square().sum(-1),
        *(x := torch.randn(16, 8), x.clone()),
    ),
    "labels_stay_with_their_rows": lambda: (
        chunked_token_loss,
        token_loss,
        *(torch.randn(3, 5, 8), torch.randn(11, 8), torch.randint(11, (3, 5))),
    ),
    "stock_bags": lambda: (nn.EmbeddingBag(10, 3), None, *bags()),
    "sparse_bags": lambda: (nn.EmbeddingBag(10, 4, sparse=True), None, bags()[0], torch.tensor([0, 2, 5])),
    "offsets_stay_sorted": lambda: (bags_by_searching, bags_in_a_loop, torch.randn(10, 3), *bags()),
    "offsets_that_add_up_by_chance": lambda: (
        *(bags_by_searching, bags_in_a_loop, torch.randn(10, 3)),
        *(bags()[0][:7], torch.tensor([0, 2, 5])),
    ),
    "stock_ctc": lambda: (
        lambda x, *rest: functional.ctc_loss(x.log_softmax(-1), *rest),
        None,
        *(torch.randn(12, 3, 6), *alignment()),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONCE_FLAGGED)
def test_a_sound_function_does_not_fail(name):
    torch.manual_seed(0)
    fn, reference, *inputs = ONCE_FLAGGED[name]()
    assert harness.check(fn, *inputs, reference=reference).status == "passed"


def test_a_loss_that_should_be_zero_may_not_be_more_than_rounding():
    def biased(x, labels):
        return loss_in_base_two(x, labels) + 1e-4

    inputs = torch.randn(64, 1), torch.zeros(64).long()
    result = failure(harness.check, biased, *inputs, reference=functional.cross_entropy, checks=["output"])
    assert result.failed_checks == ["output"]


def test_a_predicate_need_not_list_the_defaults():
    def kernel(x, dim=-1, mask=None):
        return x.cumsum(dim)

    assert harness.check(kernel, torch.randn(3, 4), assume=lambda x: len(x) < 9).status == "passed"


@pytest.mark.parametrize("wrong", [True, False])
def test_forward_mode_is_tried_with_a_tangent_for_one_input_alone(wrong, verdicts_only):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(False)
            ctx.operands = a, b
            return a * b

        @staticmethod
        def backward(ctx, g):
            return g * ctx.operands[1], g * ctx.operands[0]

        @staticmethod
        def jvp(ctx, of_a, of_b):
            a, b = ctx.operands
            if of_a is None:
                return of_b if wrong else a * of_b
            return of_a * b + (0 if of_b is None else a * of_b)

    check = partial(
        harness.check, Product.apply, *torch.randn(2, 3, 4), reference=torch.mul, checks=["forward-mode"]
    )
    assert (failure(check) if wrong else check()).status == ("failed" if wrong else "passed")


def test_a_step_on_lists_is_not_asked_for_a_gradient_that_nobody_marked():
    def step(params, grads):
        scale = (1 / torch.stack(torch._foreach_norm(grads)).norm()).clamp(max=1)
        return torch._foreach_sub(params, torch._foreach_mul(grads, scale))

    def plain(params, grads):
        norm = sum(g.square().sum() for g in grads).sqrt()
        return [p - g * (1 / norm).clamp(max=1) for p, g in zip(params, grads)]

    params, grads = ([torch.randn(3, 4), torch.randn(4)] for _ in range(2))
    assert harness.check(step, params, grads, reference=plain, skip=["shapes", "values"]).status == "passed"
