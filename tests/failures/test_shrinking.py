import pytest
import torch

import harness
from harness import engine
from harness.backends.loading import load_backend
from harness.failures import shrink, store
from harness.failures.explain import explain
from harness.model.layouts import layout_of
from tests.catalogue.inventory import CASES
from tests.failures.conftest import FAULTY
from tests.failures.kernels import long_rows
from tests.verdicts import raises_failure
from tests.zoo import FAULTY as ZOO


def shrunk_inputs(result):
    return store.load(result.saved).shrunk.call.arrays


def test_a_softmax_that_is_wrong_above_four_elements_ends_with_five(fail):
    result = fail("softmax", "partial_block", "bfloat16")
    (x,) = shrunk_inputs(result)
    assert (x.size, x.dtype.name) == (5, "bfloat16")
    assert "still fails with x of shape (5,)" in result.message
    assert store.load(result.saved).call.arrays[0].size > 1000


def test_check_shrinks_too_and_within_its_budget(tmp_path, monkeypatch):
    asked, recheck = [], engine.recheck
    monkeypatch.setattr(engine, "recheck", lambda task, probe: asked.append(1) or recheck(task, probe))
    monkeypatch.setattr("harness.failures.diagnose.diagnose", lambda *_: [])
    with raises_failure() as raised:
        harness.check(
            long_rows, torch.randn(40, 30, 50), kwargs={"dim": 1}, reference="softmax", error_dir=tmp_path
        )
    assert shrunk_inputs(raised.value.result)[0].size <= 12
    assert 0 < len(asked) <= shrink.BUDGET.calls


def test_a_layout_that_is_the_cause_is_kept(fail):
    result = fail("exp", "partial_block")
    (x,) = shrunk_inputs(result)
    assert layout_of(x) != "dense" and x.size <= 4
    assert "the same values pass when dense" in result.hint


def test_the_shrunk_inputs_stay_in_the_references_domain(tmp_path):
    (entry,) = (each for each in ZOO if each.name == "repeated_index_overwrites")
    with raises_failure() as raised:
        entry.check(error_dir=tmp_path)
    x, index = shrunk_inputs(raised.value.result)
    assert index.max() < len(x) and len(set(index.tolist())) < index.size


def test_one_bug_is_one_group_and_is_searched_once(monkeypatch):
    searches, search = [], shrink.shrink
    monkeypatch.setattr(shrink, "shrink", lambda *arguments: searches.append(1) or search(*arguments))
    backend, groups, earlier = load_backend(FAULTY), set(), {}
    for case in ("partial_block", "middle_axis"):
        for dtype in ("float64", "float32", "bfloat16"):
            task = engine.case_task(CASES["softmax"], case, dtype, backend)
            result = engine.run(task)
            explain(task, result, None, [], earlier)
            groups.add(result.group)
    assert (groups, len(searches)) == ({"softmax: the gradient to x"}, 1)


@pytest.mark.slow
def test_the_summary_has_one_entry_for_each_bug(project):
    code, text = project.run("--backend", FAULTY, "--op", "softmax", "--op", "tanh", "--dtype", "float32")
    failed = [each for each in project.record()["results"] if each["status"] == "failed"]
    assert (code, text.count("harness replay ")) == (1, len({each["group"] for each in failed}))
    assert text.count("harness replay ") <= 4 < len(failed)
