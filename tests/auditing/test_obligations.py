"""A call of an ATen op counts only if its comparison could have failed."""

from functools import partial

import torch
from torch import nn

from harness.auditing import formulas
from tests.auditing.planting import (
    entry,
    failing,
    layers,
    overridden,
    passing,
    rough_silu_backward,
    silu_backward,
    train,
    unproved,
    wrong,
)


def test_a_kernel_under_a_head_of_zeros_is_run_on_a_cotangent_of_ours():
    model = layers(nn.SiLU(), nn.Identity())
    nn.init.zeros_(model[2].weight)
    passing(partial(train, model), model)
    with overridden("silu_backward", rough_silu_backward):
        assert "the step gave it zeros" in failing(partial(train, model), model).result.message


def test_a_gradient_that_cancels_is_judged_on_a_cotangent_of_ours():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3))

    def step():
        torch.manual_seed(0)
        model(torch.randn(4, 2, 5)).sin().sum().backward()

    def without_bias(g, x, weight, *_):
        return None, torch.einsum("bol,bilk->oik", g, x.unfold(2, 2, 1)), torch.zeros(3)

    passing(step)
    with overridden("convolution_backward", without_bias):
        assert "the cotangent is the audit's own" in failing(step).result.message


def test_eigenvectors_of_another_sign_are_unproved():
    x = torch.tensor([[1.0, 2], [3, 4]])
    values, vectors = torch.linalg.eig(x)
    with overridden("linalg_eig", lambda _: (values, -vectors)):
        unproved(lambda: torch.linalg.eig(x), "phase of eigenvectors")


def test_zero_cotangents_do_not_use_up_the_calls():
    x = torch.randn(5, requires_grad=True)

    def step():
        for scale in (0, 0, 0, 0, 100):
            nn.functional.silu(x).backward(torch.full([5], float(scale)))

    with overridden("silu_backward", lambda g, x: silu_backward(g.clamp(max=10), x).to(x.dtype)):
        assert wrong(failing(step)) == [("aten.silu_backward", "", "backward")]


def test_an_op_that_had_only_empty_tensors_is_unproved():
    unproved(lambda: (torch.ones(3).sin(), torch.ones(0).exp()), r'empty; waive it with skip=\["aten.exp"\]')
    passing(lambda: (torch.ones(3).exp(), torch.ones(0).exp()))


def test_a_call_that_cannot_be_read_is_unproved_whatever_other_calls_show():
    x = torch.eye(3)
    sparse = x.to_sparse()
    unproved(lambda: (x @ x, sparse @ x), r'aten.mm.*skip=\["sparse tensors"\]')
    assert entry(passing(lambda: (x @ x, sparse @ x), skip=["sparse tensors"]), "aten.mm").judged == 1


def test_a_copy_of_nothing_owes_nothing():
    passing(lambda: (torch.ones(3).exp(), torch.ones(0).clone()))
    assert entry(passing(lambda: torch.cat([torch.ones(0), torch.ones(3)])), "aten.cat").judged == 1


def test_an_op_that_absorbs_a_nan_or_an_infinity_is_judged():
    x = torch.tensor([1.0, torch.nan, torch.inf])
    passing(lambda: (x.nan_to_num(), x[:2].nansum(), torch.minimum(x[2:], x[:1])))
    with overridden("nan_to_num", lambda x, *_: torch.ones_like(x)):
        failing(x.nan_to_num)
    with overridden("minimum", lambda x, y: 2 * y):
        unproved(lambda: torch.minimum(x[2:], x[:1]), "aten.minimum.*infinity")


def test_no_other_reference_covers_for_a_formula_that_raises(monkeypatch, formula_errors):
    monkeypatch.setitem(formulas.FORMULAS, "rsub", lambda misnamed: None)
    unproved(lambda: 1 - torch.ones(3).exp(), "own formula for it raised TypeError")
    assert formula_errors.pop()
