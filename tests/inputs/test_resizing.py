"""The same call at other sizes."""

from harness import Case, cases, normal, reference
from harness.inputs.resizing import equal_axes, with_sizes


def test_axes_that_grow_together_do_not_exhaust_memory():
    call = cases(reference.exp, ones=Case(normal(1, 1, 1, 1))).build("ones", "float16")
    (group,) = equal_axes(call)
    assert with_sizes(call, {group: 7}).arrays[0].shape == (7, 7, 7, 7)
    assert with_sizes(call, {group: 60}) is None
