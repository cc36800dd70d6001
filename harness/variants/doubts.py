"""Why a function that fails on other values may still be sound. Each doubt gives its reason, or None."""

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model.dtypes import dtype_of, widen
from harness.model.finding import Finding
from harness.variants import arguments, controls, indexing, rescaling
from harness.variants.contract import contract_of
from harness.variants.judging import judge, observe
from harness.variants.roles import USUAL_IGNORED_LABEL, roles_of
from harness.variants.traits import Normalised, has
from harness.variants.validity import outputs_on


def at_the_end_of_a_range(task: Task, finding: Finding) -> str | None:
    traits = contract_of(task.call).traits
    for before, after, own in zip(task.call.arrays, finding.sample.call.arrays, traits):
        bounded = rescaling.range_in(own)
        open_end = 0 in (bounded.low, bounded.high) and not has(own, Normalised) and widen(before).all()
        if open_end and not widen(after).all() and controls.gave_no_value(finding):
            return "the example has one sign and no zeros, and at zero the function has no value"
    return None


def by_convention(task: Task, finding: Finding) -> str | None:
    """A reference gives a row with nothing in it some value. That binds the function only if it was meant."""
    first = finding.mismatches[0] if finding.mismatches else None
    if first is None or first.kind != "output":
        return None
    blank = not np.nan_to_num(first.actual[first.wrong]).any()
    arbitrary = np.ndim(first.expected) > 1 and first.expected[first.wrong].all()
    # PyTorch's own attention gives zeros, whether or not its caller has thought of it.
    if blank and (arbitrary or (getattr(task.oracle, "attends", False) and controls.gave_no_value(finding))):
        return "the two sides have other conventions for a row with nothing in it"
    return None


def equal_sizes(task: Task, finding: Finding) -> str | None:
    """Self-attention takes the length from one tensor, and never reads the surplus of another."""
    call = finding.sample.call
    if not finding.mismatches or controls.gave_no_value(finding):
        return "the function takes these sizes to be equal, as they are in the example"
    arrays = [each.copy() for each in call.arrays]
    shapes = [(now.shape, before.shape) for now, before in zip(arrays, task.call.arrays)]
    for array, (now, before) in zip(arrays, shapes):
        for axis in range(len(now)) if dtype_of(array).inexact else ():
            alike = (a[axis] for a, b in shapes if len(a) == len(now) == len(b) and b[axis] == before[axis])
            np.moveaxis(array, axis, 0)[min(alike, default=now[axis]) :] = np.nan
    seen = Observation(task, call.with_arrays(arrays))
    unread = seen.error is None and not any(np.isnan(widen(each)).any() for each in seen.outputs)
    return "the function takes these sizes to be equal, as they are in the example" if unread else None


def outside_the_range(task: Task, finding: Finding) -> str | None:
    return (
        "the function has no value outside the example's range" if controls.gave_no_value(finding) else None
    )


def infinite_anyway(task: Task, finding: Finding) -> str | None:
    """Masking a label's own logit makes the loss infinite. The gradients still show how -inf is handled."""
    no_answer = controls.gave_no_value(finding) and not any(
        np.isfinite(each.expected[each.wrong]).any() for each in finding.mismatches
    )
    if no_answer and judge(Comparison(task, finding.sample), outputs=False).status == "passed":
        return "the reference is infinite there"
    return None


def takes_unit_length(task: Task, finding: Finding) -> str | None:
    """If its forward normalises the input, its backward must too."""
    of_gradients = finding.mismatches and finding.mismatches[0].kind == "gradient"
    return None if of_gradients else "the function takes the input to be normalised, as it is in the example"


def unknown_label(task: Task, finding: Finding) -> str | None:
    """If no op of the reference names the usual label, the function must show that it knows it."""
    sample, usual = finding.sample, USUAL_IGNORED_LABEL
    labelled = any(each.dtype.kind == "i" and (each == usual).any() for each in sample.call.arrays)
    named = any(usual in role.labels for role in roles_of(task).values())
    if named or not labelled or usual in indexing.declared_labels(task.call):
        return None
    if finding.mismatches and finding.mismatches[0].kind == "gradient":
        return None
    seen = observe(task, sample)
    for gradient in (widen(each) for each in seen.gradients or () if each is not None and each.ndim > 1):
        for labels in (each.reshape(-1) for each in sample.call.arrays if each.dtype.kind == "i"):
            rows = gradient.reshape(-1, gradient.shape[-1])
            if len(rows) == labels.size and (labels == usual).any() and not rows[labels == usual].any():
                return None
    return f"the function does not seem to know {usual} as a label to ignore"


def unheeded_argument(task: Task, finding: Finding) -> str | None:
    """An argument that the reference ignores, such as a tolerance, may make the function less exact."""
    call = finding.sample.call
    before = arguments.with_arguments(call, arguments.plain_arguments(task.call))
    first, second = (outputs_on(task, each) for each in (call, before))
    ignored = first is not None and second is not None and controls.alike(first, second, 0.0)
    wrong_output = finding.mismatches and finding.mismatches[0].kind == "output"
    return "the reference ignores that argument" if ignored and wrong_output else None


def overwritten_repeats(task: Task, finding: Finding) -> str | None:
    unordered = indexing.depends_on_order(task, finding.sample.call)
    return "with repeats, the reference's answer depends on their order" if unordered else None
