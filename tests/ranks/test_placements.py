"""What each rank is given, and how the ranks' results are put together."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard

import harness
from harness.model.dtypes import DTYPES, round_to, widen
from harness.model.layouts import LAYOUTS, layout_of, relayout
from harness.process import pickling
from harness.ranks import shares
from tests.ranks.layers import LAYERS, averaged, gathered, kept, paired, sliced, summed

R = Replicate()
EXAMPLE = ["output", "gradient"]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def sent(array):
    return pickle.loads(pickling.dumps(array))


def fails(pattern):
    return pytest.raises(harness.VerificationError, match=f"(?s){pattern}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_shard_keeps_the_layout_of_the_whole(layout):
    whole = relayout(np.arange(4 * 3 * 4 * 5.0).reshape(4, 3, 4, 5), layout)
    parts = [sent(each) for each in shares.split(whole, Shard(0), 2)]
    assert [layout_of(each) for each in parts] == [layout] * 2
    assert np.array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_partial_terms_add_up_exactly(op, dtype):
    whole = round_to([*np.random.default_rng(0).normal(size=99), np.inf, 6e4], DTYPES[dtype])
    terms = shares.split(whole, Partial(op), 3)
    assert np.array_equal(widen(shares.join("x", terms, Partial(op), 0)), widen(whole))
    assert not np.array_equal(terms[0], terms[1])


@pytest.mark.parametrize(("op", "reduce"), [("sum", (summed, kept)), ("avg", (averaged, lambda g: g / 2))])
def test_a_partial_input_shows_a_function_applied_before_the_reduction(op, reduce):
    sound = harness.sharded(lambda x: paired(x, *reduce).sin(), [Partial(op)], [R])
    assert harness.check(sound, randn(4, 5), reference=torch.sin, checks=EXAMPLE).status == "passed"
    early = harness.sharded(lambda x: paired(x.sin(), *reduce), [Partial(op)], [R])
    with fails("the output is wrong"):
        harness.check(early, randn(4, 5), reference=torch.sin, checks=["output"], skip=["shapes", "values"])


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_partial_terms_and_cotangents_keep_the_layout_of_the_whole(layout, op):
    whole = relayout(np.arange(4 * 3 * 4 * 5.0).reshape(4, 3, 4, 5), layout)
    terms = shares.split(whole, Partial(op), 2)
    cotangents = shares.split_cotangent(whole, Partial(op), [whole.shape] * 2)
    assert [layout_of(sent(each)) for each in terms + cotangents] == [layout] * 4
    assert np.array_equal(shares.join("x", terms, Partial(op), 0), whole)
    assert np.array_equal(cotangents[1], whole / 2 if op == "avg" else whole)


def summed_into_a_temporary(x):
    total = x.clone()
    dist.all_reduce(total.contiguous())
    return total


@pytest.mark.parametrize(
    ("declared", "function", "words"),
    [
        (([Partial()], [R]), lambda reduce, x: paired(x, reduce, kept), "with x transposed"),
        (([R], [Partial("avg")]), lambda reduce, x: paired(x, kept, reduce), "the cotangent transposed"),
    ],
    ids=["input", "cotangent"],
)
def test_an_all_reduce_into_a_temporary_fails(declared, function, words):
    def check(reduce):
        whole = harness.sharded(lambda x: function(reduce, x), *declared)
        return harness.check(whole, randn(4, 5), reference=kept, checks=[*EXAMPLE, "layout"])

    assert check(summed).checks["layout"].status == "passed"
    with fails(words):
        check(summed_into_a_temporary)


def test_a_backward_that_reduces_its_cotangent_in_place_fails_unless_that_is_waived():
    def in_place(g):
        dist.all_reduce(g)
        return g

    whole = harness.sharded(lambda x: paired(x, kept, in_place), [R], [Partial("avg")])
    options = {"reference": kept, "checks": [*EXAMPLE, "state"]}
    with fails(r'overwrote the cotangent.*skip=\["mutation"\]'):
        harness.check(whole, randn(4, 5), **options)
    assert harness.check(whole, randn(4, 5), skip=["mutation"], **options).status == "passed"


def test_the_whole_is_an_ordinary_differentiable_function():
    def fn(pair, scale, *, bias):
        return {"y": pair[0] * pair[1] * scale + bias, "ranks": dist.get_world_size(), "total": pair[0].sum()}

    whole = harness.sharded(fn, [[Shard(-2), R], None], [Shard(0), Partial()], {"bias": Partial()})
    x, w, bias = randn(4, 3).requires_grad_(), randn(3), randn(3).requires_grad_()
    got = whole([x, w], 2.0, bias=bias)
    (got["y"].sum() + got["total"]).backward()
    torch.testing.assert_close(got, {"y": x * w * 2 + bias, "ranks": 2, "total": x.sum()})
    torch.testing.assert_close([x.grad, bias.grad], [(2 * w + 1).expand(4, 3), torch.full((3,), 4.0)])


def test_a_gradient_that_is_reduced_later_can_be_declared_partial():
    layer = LAYERS["norm"]
    whole = layer.whole(2, "never reduced", gradients=[None, Partial("sum")])
    assert (
        harness.check(whole, *layer.example(), reference=layer.reference, checks=EXAMPLE).status == "passed"
    )


def off_on_rank_1(x, by):
    return x.exp() * (1 + by * dist.get_rank())


@pytest.mark.parametrize("reference", [torch.exp, None])
def test_replicas_may_differ_by_rounding_and_no_more(reference):
    def check(by):
        whole = harness.sharded(lambda x: off_on_rank_1(x, by), [R], [R])
        return harness.check(
            whole, randn(4, 5), reference=reference, checks=EXAMPLE, skip=["shapes", "values"]
        )

    assert check(1.2e-7).status == "passed"
    with fails("on rank 1 of 2" if reference else "differs between ranks 0 and 1"):
        check(1e-4 if reference else 1e-2)


def test_replicas_that_differ_raise_outside_a_check():
    with pytest.raises(RuntimeError, match=r"declared Replicate.*ranks 0 and 1"):
        harness.sharded(lambda x: off_on_rank_1(x, 0.1), [R], [R])(randn(3))


@pytest.mark.parametrize("reference", [torch.exp, None])
def test_replicas_that_differ_on_a_variant_alone_fail(reference):
    whole = harness.sharded(lambda x: off_on_rank_1(x, 0.1 * (not x.is_contiguous())), [R], [R])
    with fails('variant "transposed"'):
        harness.check(whole, randn(4, 5), reference=reference, checks=["layout"], skip=["shapes", "values"])


def test_a_fault_in_a_partial_block_of_a_shard_is_found_and_its_rank_named():
    def fn(x):
        y = x * 2
        if len(x) > 64 and dist.get_rank() == 1:
            y[64:] = 0
        return y

    whole = harness.sharded(fn, [Shard(0)], [Shard(0)], world_size=3)
    with fails(r"on rank 1 of 3.*shapes check"):
        harness.check(whole, randn(6), reference=lambda x: x * 2, checks=["shapes"], skip=["values"])


def test_uneven_shards_are_tried_only_where_they_are_allowed():
    def check(**options):
        whole = harness.sharded(lambda x: x.sum() / max(len(x), 1), [Shard(0)], [Partial("avg")], **options)
        return harness.check(whole, randn(6), reference=lambda x: x.sum() / max(len(x), 1), checks=["shapes"])

    assert check().status == "passed"
    with fails("the output is wrong"):
        check(uneven=True)


def test_an_axis_that_only_the_function_splits_stays_even():
    whole = harness.sharded(lambda x: paired(x, sliced, gathered).sin(), [R], [Shard(0)])
    result = harness.check(whole, randn(6), reference=torch.sin, checks=["shapes"])
    assert result.status == "passed" and not result.checks["shapes"].refused


def test_a_shard_that_is_scattered_again_stays_even():
    def scatter(x):
        return summed(x).narrow(0, len(x) // 2 * dist.get_rank(), len(x) // 2)

    def added(x):
        return x.unflatten(0, (2, len(x) // 2)).sum(0)

    result = check_rows(lambda x: paired(x, scatter, gathered), randn(8), reference=added, checks=["shapes"])
    assert result.status == "passed" and not result.checks["shapes"].refused


def test_an_input_that_a_rank_overwrites_is_seen():
    whole = harness.sharded(lambda x, y: y.mul_(x), [Shard(0)] * 2, [Shard(0)])
    x, y = randn(4, 3).requires_grad_(), randn(4, 1).repeat(1, 3)
    with fails("overwrote the input y"):
        harness.check(whole, x, y, reference=torch.mul, checks=["state"], skip=["shapes", "values"])
    result = harness.check(
        whole, x, y.requires_grad_(), reference=lambda x, y: y.mul_(x), mutates=["y"], checks=EXAMPLE
    )
    assert result.status == "passed"


def check_rows(fn, x, **options):
    return harness.check(harness.sharded(fn, [Shard(0)], [Shard(0)]), x, **options)


@pytest.mark.slow
def test_a_random_function_is_checked_against_its_own_differences():
    dropout = torch.nn.functional.dropout
    assert check_rows(dropout, randn(8, 9), skip=["shapes", "values"]).status == "passed"
    with fails("the gradient to x is wrong"):
        check_rows(lambda x: paired(x, dropout, dropout), randn(8, 9), skip=["shapes", "values"])
    options = {"reference": dropout, "skip": ["shapes", "values"]}
    assert check_rows(lambda x: dropout(x), randn(8, 9), **options).status == "passed"
    with pytest.raises(harness.VerificationError) as caught:
        check_rows(lambda x: dropout(x, 0.4), randn(8, 9), **options)
    assert caught.value.result.status == "failed"


@dataclass
class Scaled:
    values: torch.Tensor
    scale: float


def test_the_tensors_in_objects_are_placed_too():
    def fn(given):
        return Scaled(given.values.sin() * given.scale, len(given.values))

    x = randn(4, 3)
    got = harness.sharded(fn, [Shard(0)], [Shard(0)])(Scaled(x, 2.0))
    torch.testing.assert_close(vars(got), {"values": 2 * x.sin(), "scale": 2})


def test_the_callers_assumption_holds_too_and_a_waiver_names_only_what_failed():
    def fn(x):
        return x * (2 if x.stride(0) >= x.stride(1) else 3)

    options = {"reference": lambda x: x * 2, "checks": ["layout"], "skip": ["shapes"]}
    assert (
        check_rows(fn, randn(4, 3), assume=lambda x: x.stride(0) >= x.stride(1), **options).status == "passed"
    )
    with fails(r'skip=\["shapes", "transposed"'):
        check_rows(fn, randn(4, 3), **options)


def test_a_captured_parameter_is_unproved_until_it_is_frozen():
    def check(linear):
        weight = linear.weight.detach()
        return check_rows(lambda x: linear(x), randn(4, 3), reference=lambda x: x @ weight.T, checks=EXAMPLE)

    with pytest.raises(harness.Unproved, match=r"not compared.*\(5, 3\).*freeze"):
        check(torch.nn.Linear(3, 5, bias=False))
    assert check(torch.nn.Linear(3, 5, bias=False).requires_grad_(False)).status == "passed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [Shard(2)]}, r"Shard\(2\) does not fit x, of shape \(4, 3\)"),
        ({"inputs": [Shard(1)]}, r"Shard\(1\) does not fit x.*uneven=True"),
        ({"world_size": [2, 3]}, "3 ranks cannot share 4 evenly"),
        ({"inputs": [R, R]}, "inputs has 2 placements"),
        ({"inputs": {"y": R}}, "unknown argument or parameter 'y'"),
        ({"inputs": ["rows"]}, r"inputs\[0\] must be Shard"),
        ({"outputs": [Partial("max")]}, r"outputs\[0\] must be"),
        ({"outputs": [Shard(2)]}, r"Shard\(2\) does not fit .*the output"),
        ({"outputs": [R, R]}, "outputs has 2 placements for the 1"),
        (
            {"fn": lambda x: x[dist.get_rank() :], "outputs": [R]},
            r"Replicate\(\) does not fit the output.*rank 1",
        ),
        ({"gradients": [R]}, r"gradients: Replicate\(\) does not fit x"),
        ({"world_size": 0}, "world_size"),
        ({"world_size": []}, "world_size"),
        ({"world_size": 1000}, "from 1 to 64"),
        ({"timeout": 0}, "timeout"),
        ({"prepare": print}, "prepare"),
        ({"fn": lambda x, unpicklable=(each for each in ()): x}, "cannot be sent to the ranks"),
    ],
)
def test_what_does_not_fit_is_a_usage_error(options, message):
    arguments = {"fn": lambda x: x * 2, "inputs": [Shard(0)], "outputs": [Shard(0)]} | options
    with pytest.raises(harness.UsageError, match=message):
        harness.check(harness.sharded(**arguments), randn(4, 3), reference=lambda x: x * 2)
