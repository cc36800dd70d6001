"""Limits and conventions: a sound kernel that needs one passes, and a wrong one still fails."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness import Case, UsageError, cases, engine, normal, ragged
from harness.backends.declarations import Conventions, Limits
from harness.backends.torch import TorchBackend
from harness.backends.torch_ops import stock_ops
from harness.failures.explain import explain
from harness.model.settings import LEVELS, Settings
from tests.backends.running import case_sets, verdict
from tests.catalogue.inventory import valid_cases

QUICK = LEVELS["quick"]
TILED = Limits(axis=-1, rank=2, multiple=16, empty=False)


def backend(limits=None, conventions=None, **ops):
    declared = {
        "limits": dict.fromkeys(ops, limits) if limits else {},
        "conventions": conventions or Conventions(),
    }
    return type("Mine", (TorchBackend,), {"ops": ops, **declared})()


def tiled_softmax(x, dim):
    """Outside its limits it does not refuse: it is wrong."""
    fits = dim == -1 and x.ndim == 2 and x.shape[1] % 16 == 0 and x.numel()
    return torch.softmax(x, dim) if fits else x + 42


def test_every_case_with_elements_is_fitted_to_a_tiled_softmax():
    mine = backend(TILED, softmax=tiled_softmax)
    results = {case: verdict(mine, "softmax", case, checks=QUICK) for case in valid_cases("softmax")}
    assert {case for case, result in results.items() if result.status != "passed"} == {
        "empty_batch",
        "empty_axis",
    }
    assert results["empty_axis"].status == "skipped" and "empty=False" in results["empty_axis"].message
    assert results["middle_axis"].notes == [f"fitted to the declared limits {TILED}"]


def test_a_fitted_case_catches_a_wrong_kernel_and_shrinks_inside_the_limits():
    shapes = set()
    mine = backend(TILED, softmax=lambda x, dim: shapes.add(x.shape) or 1.01 * tiled_softmax(x, dim))
    task = engine.case_task(case_sets()["softmax"], "first_axis", "float32", mine, settings=Settings(QUICK))
    result = engine.run(task)
    explain(task, result, None)
    assert result.status == "failed"
    assert all(len(shape) == 2 and shape[1] % 16 == 0 for shape in shapes)


def test_variants_stay_inside_the_limits():
    result = verdict(backend(TILED, softmax=tiled_softmax), "softmax", checks=(*QUICK, "shapes"))
    assert (result.status, result.checks["shapes"].status) == ("passed", "passed")


@pytest.mark.parametrize(
    ("op", "limits", "least"),
    [
        ("layer_norm", Limits(rank=2, multiple=32), 0.6),
        ("matmul", Limits(rank=2, multiple={0: 16, 1: 16}, tensors=("x", "other"), empty=False), 0.4),
        ("cumsum", Limits(axis=0, rank=(2, 3)), 0.9),
        ("cross_entropy", Limits(rank=2, multiple=8), 0.5),
        ("scaled_dot_product_attention", Limits(rank=4, multiple=16, tensors=("query", "key", "value")), 0.7),
    ],
)
def test_most_cases_of_other_ops_are_fitted(op, limits, least):
    mine = backend(limits, **{op: stock_ops()[op]})
    tasks = [engine.case_task(case_sets()[op], case, "float32", mine) for case in valid_cases(op)]
    kept = [task.call.arrays[0] for task in tasks if not task.declared.left_out]
    assert len(kept) >= least * len(tasks)
    assert all(
        x.ndim in limits.ranks and x.shape[-1] % max(limits.multiples.values(), default=1) == 0 for x in kept
    )


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    ("op", "sound", "wrong"),
    [
        ("argmax", torch.argmax, torch.argmin),
        ("sort", torch.sort, lambda x, **k: (torch.sort(x, **k)[0], torch.sort(-x, **k)[1])),
    ],
)
def test_indices_in_the_declared_dtype_are_still_compared(op, sound, wrong, dtype):
    def narrowed(fn):
        def kernel(x, **options):
            result = fn(x, **options)
            return result.int() if op == "argmax" else (result[0], result[1].int())

        return kernel

    def result(fn, index_dtype="int32"):
        return verdict(
            backend(None, Conventions(index_dtype=index_dtype), **{op: fn}), op, None, dtype, QUICK
        )

    passed = result(narrowed(sound))
    assert passed.status == "passed" and "index_dtype='int32'" in passed.notes[0]
    assert result(narrowed(wrong)).status == result(sound).status == "failed"
    assert result(narrowed(sound), "int64").status == "failed"


def test_integer_values_are_not_taken_for_indices():
    mine = backend(None, Conventions(index_dtype="int32"), sum=torch.sum, gather=torch.gather)
    for op in mine.ops:
        result = verdict(mine, op, dtype="int64", checks=QUICK)
        assert (result.status, result.notes) == ("passed", [])


def test_a_dtype_that_an_op_is_told_is_not_taken_for_that_of_indices():
    def full(*, size, fill_value, dtype):
        return torch.full(size, fill_value, dtype=getattr(torch, dtype))

    mine = backend(None, Conventions(index_dtype="int32"), full=full)
    assert verdict(mine, "full", dtype="int64", checks=QUICK).status == "passed"


@pytest.mark.parametrize(
    ("convention", "case"), [("scalar_axis", "zero_dim"), ("empty_inputs", "empty_batch")]
)
def test_a_declared_refusal_is_skipped_and_a_wrong_answer_still_fails(convention, case):
    def refuse(x, dim):
        raise ValueError("no")

    def result(fn, case=case, declared=True):
        mine = backend(None, Conventions(**{convention: not declared}), softmax=fn)
        return verdict(mine, "softmax", case)

    assert result(refuse).status == "skipped" and f"{convention}=False" in result(refuse).notes[0]
    assert result(torch.softmax).status == "passed"
    assert result(lambda x, dim: x.sum() + 42).status == "failed"
    assert result(refuse, declared=False).status == result(refuse, "ties").status == "failed"


def test_without_bounds_checks_only_the_indices_out_of_range_are_left_out():
    mine = backend(None, Conventions(bounds_checks=False), gather=lambda x, dim, index: x)
    invalid = set(case_sets()["gather"].cases) - set(valid_cases("gather"))
    statuses = {verdict(mine, "gather", case).status for case in invalid}
    assert statuses == {"skipped", "failed"}


def bottom_right(query, key, value, attn_mask=None, *, is_causal=False, **options):
    rows, columns = query.shape[-2], key.shape[-2]
    hidden = torch.full((rows, columns), -torch.inf, dtype=query.dtype).triu(columns - rows + 1)
    mask = hidden if attn_mask is None else attn_mask + hidden
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


def packed(attend):
    def kernel(query, key, value, **options):
        parts = (
            [x.transpose(0, 1) for x in each.data.split(np.diff(each.lod()[-1]).tolist())]
            for each in (query, key, value)
        )
        return query.with_data(torch.cat([attend(*each, **options).transpose(0, 1) for each in zip(*parts)]))

    return kernel


@pytest.mark.parametrize(
    ("op", "case"),
    [
        (
            "scaled_dot_product_attention",
            Case(normal(2, 3, 4), normal(2, 7, 4), normal(2, 7, 4), is_causal=True),
        ),
        (
            "scaled_dot_product_attention",
            Case(normal(3, 4), normal(5, 4), normal(5, 4), normal(3, 5), is_causal=True),
        ),
        (
            "varlen_attention",
            Case(ragged([1, 3], 2, 4), ragged([4, 5], 2, 4), ragged([4, 5], 2, 4), is_causal=True),
        ),
    ],
)
def test_causal_alignment_decides_which_kernel_is_right(op, case):
    def status(causal, attend):
        kernel = packed(attend) if op == "varlen_attention" else attend
        mine = backend(None, Conventions(causal=causal), **{op: kernel})
        case_set = cases(case_sets()[op].op, only=case)
        return engine.run(
            engine.case_task(case_set, "only", "float32", mine, settings=Settings(QUICK))
        ).status

    assert status("bottom-right", bottom_right) == "passed"
    assert status("top-left", bottom_right) == "failed"
    assert (
        status(
            "bottom-right", lambda *tensors, **_: F.scaled_dot_product_attention(*tensors[:3], is_causal=True)
        )
        == "failed"
    )


@pytest.mark.parametrize("forward_only", [True, ["exp"]])
def test_a_forward_only_op_has_its_outputs_checked_and_says_so(forward_only):
    def result(fn):
        return verdict(backend(None, Conventions(forward_only=forward_only), exp=fn), "exp")

    passed = result(lambda x: x.detach().exp())
    assert (passed.status, passed.checks["gradient"].status) == ("passed", "skipped")
    assert "forward_only" in passed.notes[0]
    assert result(lambda x: x.detach().exp2()).status == "failed"


@pytest.mark.parametrize(
    "make",
    [
        lambda: Limits(multiple=0),
        lambda: Limits(rank="2"),
        lambda: Limits(empty="no"),
        lambda: Conventions(index_dtype="float32"),
        lambda: Conventions(causal="lower-right"),
        lambda: Conventions(forward_only=1),
    ],
)
def test_a_senseless_declaration_is_refused(make):
    with pytest.raises(UsageError):
        make()


MINE = """
import torch
from harness.backends.declarations import Limits
from harness.backends.torch import TorchBackend

class Mine(TorchBackend):
    ops = {"softmax": torch.softmax}
    dtypes = ("float16",)
    limits = %s
"""


def test_the_report_says_what_was_left_out_and_counts_only_declared_dtypes(project):
    project.write("mine.py", MINE % "{'softmax': Limits(multiple=16, empty=False)}")
    code, text = project.run("--backend", "mine.py:Mine", "--check", "output")
    assert code == 0
    assert "cannot be fitted to the declared limit empty=False" in text
    assert "bfloat16, float32, float64 on Mine: not run" in text
    assert {each["dtype"] for each in project.record()["results"]} == {"float16"}


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ("{'sofmax': Limits(rank=2)}", "did you mean 'softmax'"),
        ("{'softmax': Limits(rank=2, tensors='input')}", "unknown argument 'input'"),
        ("Limits(rank=2)", "`limits` must look like"),
    ],
)
def test_a_mistaken_limit_ends_the_run(project, limits, words):
    project.write("mine.py", MINE % limits)
    code, text = project.run("--backend", "mine.py:Mine")
    assert code == 2 and words in text
