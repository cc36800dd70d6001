"""An op can be called as PyTorch's function is, by name or by position, and still as it was released."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import harness
from harness import Case, cases, normal, reference
from harness.backends.torch_ops import native
from tests.catalogue.inventory import CASES, OPS, differ, evaluate, outputs_of, wide_calls
from tests.verdicts import raises_failure

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures" / "catalogue-1.json").read_text())
# Its parameters are just `*args`.
UNNAMED = {"einsum"}
# Overloads that mean another op, or that choose the output's dtype.
OTHER_OVERLOADS = {
    "addmm.dtype", "baddbmm.dtype", "bmm.dtype", "max.default", "max.other", "min.default", "min.other",
    "gru.data", "lstm.data", "mm.dtype", "repeat_interleave.Tensor", "where.default",
}  # fmt: skip


def pytorch_overloads(name):
    """For each overload, the parameters that may be positional and those that are keyword-only."""
    function = native(name)
    # The pools choose between two functions by `return_indices`.
    function = torch._jit_internal.boolean_dispatched.get(function, {}).get("if_true", function)
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        yield [
            [each.name for each in parameters if (each.kind == each.KEYWORD_ONLY) == only] for only in (0, 1)
        ]
        return
    packet = getattr(torch.ops.aten, function.__name__)
    for overload in (getattr(packet, each) for each in packet.overloads()):
        arguments = overload._schema.arguments
        if (
            torch._C._dispatch_has_kernel(overload.name())
            and overload.__name__ not in OTHER_OVERLOADS
            and not any(each.is_out for each in arguments)
            and "Dimname" not in overload.__name__
            and not any(str(each.type) in ("str", "List[str]") and "dim" in each.name for each in arguments)
        ):
            names = [("input" if each.name == "self" else each.name, each.kwarg_only) for each in arguments]
            yield [[name for name, keyword in names if keyword == only] for only in (0, 1)]


def _takes(spelling, positional, keywords):
    ours = [spelling.renamed.get(each, each) for each in spelling.names]
    theirs = [spelling.renamed.get(each, each) for each in positional]
    return ours[: len(theirs)] == theirs and {spelling.renamed.get(each, each) for each in keywords} <= {
        *ours
    }


@pytest.mark.parametrize("name", [name for name in OPS if native(name) and name not in UNNAMED])
def test_parameters_are_pytorchs_by_name_and_position(name):
    overloads = list(pytorch_overloads(name))
    untaken = [each for each in overloads if not any(_takes(ours, *each) for ours in OPS[name].spellings)]
    assert overloads and not untaken


@pytest.mark.parametrize("name", [name for name in OPS if len(OPS[name].spellings) > 1])
def test_every_case_means_the_same_in_pytorchs_spelling(name):
    op, spelling = OPS[name], OPS[name].spellings[0]
    for call in wide_calls(name).values():
        args, kwargs = op.all_arguments(call, call.arrays)
        given = dict(zip(op.argument_names(len(args)), args)) | kwargs
        own = {each: spelling.renamed.get(each, each) for each in spelling.names}
        spelled = {each: given[own[each]] if own[each] in given else spelling.fixed[each] for each in own}
        # `unbiased` and `correction` are two names of one argument.
        spelled = {
            each: spelled[each] for each in own if each != own[each] or [*own.values()].count(each) < 2
        }
        expected = outputs_of(evaluate(op, call))
        with np.errstate(all="ignore"):
            assert not differ(expected, outputs_of(op(*spelled.values())))
            assert not differ(expected, outputs_of(op(**spelled)))


def _check(fn, op, *args, **kwargs):
    return harness.check(fn, *args, kwargs=kwargs, reference=op, checks=["output", "gradient"])


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


QKV = (_random(1, 2, 4, 8), _random(1, 2, 5, 8), _random(1, 2, 5, 6))
SCORES, LABELS = _random(4, 5), torch.tensor([0, 1, 2, 1])


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("scaled_dot_product_attention", (*QKV, None, 0.0, True), {}),
        ("scaled_dot_product_attention", QKV, {"dropout_p": 0.0, "is_causal": True}),
        ("cross_entropy", (SCORES, LABELS, None, None, 1, None, "sum", 0.1), {}),
        ("relu", (), {"input": SCORES, "inplace": False}),
        ("var", (SCORES, 1, False, True), {}),
        ("var", (SCORES, False), {}),
        ("std", (SCORES,), {"dim": 0, "unbiased": False}),
        ("scatter", (SCORES, 1, LABELS[:, None], 2.0), {}),
    ],
)
def test_pytorchs_own_call_passes_against_the_catalogue(name, args, kwargs):
    assert _check(native(name), OPS[name], *args, **kwargs).status == "passed"


def test_a_kernel_that_ignores_a_positional_flag_fails():
    def never_causal(query, key, value, attn_mask, dropout_p, is_causal):
        return functional.scaled_dot_product_attention(query, key, value)

    with raises_failure():
        _check(never_causal, reference.scaled_dot_product_attention, *QKV, None, 0.0, True)


def test_positions_in_the_ops_own_order_keep_their_meaning():
    def attention(query, key, value, mask, is_causal, scale):
        return functional.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale)

    def loss(x, target, weight, ignore_index, reduction):
        return functional.cross_entropy(x, target, weight, ignore_index=ignore_index, reduction=reduction)

    for causal in (True, False):
        assert (
            _check(attention, reference.scaled_dot_product_attention, *QKV, None, causal, 0.3).status
            == "passed"
        )
    assert _check(loss, reference.cross_entropy, SCORES, LABELS, None, 1, "sum").status == "passed"


def test_a_value_that_the_op_has_no_meaning_for_is_named():
    with pytest.raises(harness.UsageError, match=r"dropout_p only as 0\.0, not 0\.1"):
        _check(
            native("scaled_dot_product_attention"), reference.scaled_dot_product_attention, *QKV, None, 0.1
        )


def test_a_backend_gets_a_case_in_one_form_however_it_is_spelled():
    spelled = cases(reference.softmax, a=Case(normal(3), 0, 3, None), b=Case(input=normal(3), dim=0))
    for call in (spelled.build(name, "float32") for name in "ab"):
        assert (len(call.args), call.kwargs, call.names) == (1, {"dim": 0}, ("x",))


def test_released_cases_and_parameters_are_all_there():
    for name, released in RELEASED.items():
        parameters = [
            str(each.replace(annotation=each.empty)) for each in OPS[name].signature.parameters.values()
        ]
        assert parameters == released["parameters"], name
        assert set(released["cases"].split()) <= set(CASES[name].cases), name
