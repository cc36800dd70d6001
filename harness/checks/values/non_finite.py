"""Infinity and NaN in the inputs, where the reference has a clear answer."""

from functools import partial

import numpy as np

from harness.checks.values.inputs import Inputs, value_variant
from harness.checks.values.magnitudes import size_of
from harness.judge import verdicts
from harness.judge.observing import Observation, gradient_name, output_name
from harness.judge.own_errors import natively
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Mismatch, Sample
from harness.model.result import Outcome, Reason
from harness.variants import excuses, ops_seen
from harness.variants.edits import like
from harness.variants.roles import roles_of
from harness.variants.validity import alike, gradients_on, outputs_on, skip_reason
from harness.variants.variant import RARE, Trial, Trials

# More than any vector register holds, and no multiple of one.
_WITH_A_TAIL = 67


def _unconstrained(inputs: Inputs) -> list[int]:
    """The first real input that may hold any value. Only a reference can say what follows from these."""
    arrays, traits = inputs.call.arrays, inputs.contract.traits
    free = (at for at in inputs.varied if not (traits[at] or dtype_of(arrays[at]).complex))
    return [at for at in free if arrays[at].size > 3 and inputs.task.oracle.independent][:1]


def _is_tested_for(task: Task, call: Call) -> bool:
    """The reference may test another input than this one."""
    return task.once(ops_seen.expects_non_finite)


@value_variant("infinite", RARE, is_outside=_is_tested_for, excuses=[excuses.INFINITE_ANYWAY])
def infinite(inputs: Inputs) -> Trials:
    """Infinities, for a pointwise function, a maximum, or a reference that tests for them (also NaN).

    Where elements are added up, a sound algorithm may spread one infinity over all, so none is tried.
    """
    call, forward = inputs.few, inputs.few.with_wrt(())
    for group in inputs.groups() if inputs.task.once(ops_seen.expects_non_finite) else ():
        for value in (np.inf, -np.inf, np.nan):
            yield inputs.edited(group[:1], partial(_at_both_ends, value), f"{value} in {{}}", forward)
    for at in _unconstrained(inputs):
        if inputs.is_pointwise(at):
            for value in (-np.inf, np.inf):
                yield inputs.edited([at], partial(_at_both_ends, value), f"{value} in {{}}", call)
            both = inputs.varied if len(inputs.varied) == 2 else []
            yield inputs.edited(
                both, partial(_at_both_ends, -np.inf), "-inf in the same places of {}", forward
            )
        elif ops_seen.only_takes_extremes(inputs.task, forward):
            for value in (-np.inf, np.inf):
                yield inputs.edited(
                    [at], partial(np.full_like, fill_value=value), f"only {value} in {{}}", forward
                )


def _at_both_ends(value: float, x: Array) -> Array:
    x.reshape(-1)[[min(1, x.size - 1), -1]] = value
    return x


def _treats_all_alike(task: Task, sample: Sample) -> Outcome:
    """Whatever the function makes of a NaN must not depend on where that lies."""
    call = sample.call
    expected = None if skip_reason(task, call) else outputs_on(task, call)
    if expected is None:
        return Outcome("skipped", Reason.REFUSED.value)
    seen = Observation(task, call)
    if seen.error is not None:
        return verdicts.raised(task.backend, sample, seen.error, "forward")
    if [y.shape for y in seen.outputs] != [y.shape for y in expected]:
        return Outcome("skipped", "the shape of an output depends on the values")
    dropping = []
    for index, (got, wanted) in enumerate(zip(map(widen, seen.outputs), expected)):
        if wanted.dtype.kind == "f" and (np.isnan(wanted) & ~np.isnan(got)).any():
            due = np.isnan(wanted) & _reach(task, call, index)
            if (dropped := due & ~np.isnan(got)).any():
                name, values = output_name(index, len(expected)), (got, np.where(due, np.nan, got))
                dropping.append(Mismatch("output", index, name, *values, np.zeros(got.shape), dropped))
    return verdicts.wrong_values(sample, dropping) if dropping else _gradient_by_position(task, sample, seen)


def _reach(task: Task, call: Call, index: int) -> Array | bool:
    """The elements that really depend on those inputs. A reference also spreads NaN by multiplying with 0."""
    low, high = (
        outputs_on(
            task, call.with_arrays([_filled(x, sign) if dtype_of(x).inexact else x for x in call.arrays])
        )
        for sign in (-1, 1)
    )
    if not (low and high and low[index].shape == high[index].shape):
        return False
    return np.asarray(abs(low[index] - high[index]) > 0)


def _filled(x: Array, sign: float) -> Array:
    wide = widen(x)
    return like(np.where(np.isnan(wide), 4 * sign * size_of(wide), wide), x)


def _gradient_by_position(task: Task, sample: Sample, seen: Observation) -> Outcome:
    """Of a pointwise function, whose vector loop and scalar tail may compare with NaN differently."""
    call, ones = sample.call, [np.ones_like(y) for y in seen.outputs]
    if len(call.arrays) > 1 or not call.wrt or [y.shape for y in ones] != [call.arrays[0].shape]:
        return Outcome("passed")
    at_nan, native = np.isnan(widen(call.arrays[0])), natively(task, call, ones)

    def values(run: Observation | None) -> Array:
        gradient = run.gradients[0] if run and run.gradients else None
        return np.unique(widen(gradient)[at_nan] if gradient is not None else [])

    own, usual = values(seen.pull(ones)), values(native)
    if np.isfinite(own).sum() > 1 and usual.size == 1:
        line = f"for a cotangent of 1 it is {own[0]:g} in some places, and {own[1]:g} in others"
        return verdicts.failure(sample, f"{gradient_name(call, 0)} at NaN depends on the position", line)
    return Outcome("passed")


@value_variant("nan", RARE, judge=_treats_all_alike, excuses=[excuses.DROPS_EVERY_NAN, excuses.ORDER_OF_NAN])
def nan(inputs: Inputs) -> Trials:
    """NaN at the start, middle and end of rows. Its effect must not depend on where. Needs a reference."""
    for at in _unconstrained(inputs):
        call = inputs.few
        if inputs.is_pointwise(at):
            call = inputs.with_long_rows(at, _WITH_A_TAIL) or call
        yield inputs.edited([at], _in_each_position, "NaN in {}", call)


def _in_each_position(x: Array) -> Array:
    """One in each row but the second: at its start, its end, and in between."""
    rows = x.reshape(-1, x.shape[-1])
    for index, row in enumerate(rows):
        if index != 1:
            row[(0, -1, row.size // 2)[(len(rows) - index) % 3]] = np.nan
    return x


@value_variant("unwritten-slots", RARE)
def unwritten_slots(inputs: Inputs) -> Trials:
    """A cache holds NaN past its lengths, as one from `torch.empty` may, if the reference slices by those."""
    task, call = inputs.task, inputs.call
    roles = roles_of(task).items() if inputs.may_be_loosened else ()
    in_python = (at for at, role in roles if role.opaque or not role.indexes)
    if not any(call.arrays[at].ndim == 1 for at in in_python):
        return
    caches = [at for at in inputs.floating if call.arrays[at].ndim > 2 and at not in call.mutates]
    for at, gradient in zip(caches, gradients_on(task, call.with_wrt(caches)) if caches else ()):
        unread = np.broadcast_to(~gradient.any(-1, keepdims=True), gradient.shape)
        stale = call.with_array(at, like(np.where(unread, np.nan, inputs.base.arrays[at]), call.arrays[at]))
        if unread.any() and alike(outputs_on(task, stale), inputs.base.evaluation.outputs, 1e-12):
            yield Trial(
                stale.with_wrt(()), f"with NaN in the slots of {call.names[at]} that lie past its lengths"
            )
