"""The same call at other sizes."""

from harness import Case, cases, normal, reference
from harness.inputs.resizing import equal_axes, with_sizes


def test_axes_that_grow_together_do_not_exhaust_memory():
    call = cases(reference.exp, ones=Case(normal(1, 1, 1, 1))).build("ones", "float16")
    (group,) = equal_axes(call)
    assert with_sizes(call, {group: 7}).arrays[0].shape == (7, 7, 7, 7)
    assert with_sizes(call, {group: 60}) is None


def test_an_empty_batch_is_no_licence_for_huge_matrices():
    call = cases(reference.cholesky, empty=Case(normal(0, 3, 3))).build("empty", "float32")
    (group,) = equal_axes(call)
    assert with_sizes(call, {group: 65}).arrays[0].shape == (0, 65, 65)
    assert with_sizes(call, {group: 65_539}) is None
