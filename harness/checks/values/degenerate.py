"""Vectors along one axis, and matrices with repeated eigenvalues, where formulas divide by zero."""

from collections.abc import Callable
from functools import partial

import numpy as np

from harness.checks.values.inputs import Inputs, value_variant
from harness.checks.values.magnitudes import size_of
from harness.judge import verdicts
from harness.judge.bounds import mean
from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Refusal
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome, Reason
from harness.oracles.rounding.noise import pattern
from harness.variants.contract import example_contract
from harness.variants.controls import compare
from harness.variants.matrices import Orthogonal, Symmetric, is_square
from harness.variants.traits import Normalised, has
from harness.variants.variant import Trials

_MOST_COMPONENTS = 8
# Far enough from the singular point for float64, and near enough for the gradient to be its limit.
_STEP = 2.0**-16
# Only a gross difference from that limit counts.
_GROSS = 2.0**-5
_POLICY = Policy(extreme=True, rare=True)


def _beside_the_limit(task: Task, sample: Sample) -> Outcome:
    """Autograd may give NaN where the function is smooth. The gradients nearby then say what is right."""
    try:
        comparison = Comparison(task, sample)
    except Refusal as refusal:
        return Outcome("skipped", f"{Reason.REFUSED}: {refusal}")
    if comparison.broken or comparison.seen.gradients is None:
        return compare(task, sample)
    expectation = comparison.expectation
    first = expectation.output_count
    if task.oracle.independent and all(np.isfinite(value).all() for value in expectation.values[first:]):
        return compare(task, sample)
    nearby = [
        expectation.reference.at(_nudged(comparison, draw), comparison.seen.cotangents) for draw in (1, 2)
    ]
    if nearby[0] is None or nearby[1] is None:
        return Outcome("skipped", Reason.NO_VALUE.value)
    outcome = Outcome("skipped", Reason.NO_VALUE.value)
    for index, gradient in enumerate(comparison.seen.gradients, first):
        limit, other = nearby[0][index], nearby[1][index]
        bound = _GROSS * task.settings.slack * (abs(limit) + mean(abs(limit) ** 2) ** 0.5)
        if gradient is None or not limit.any() or not (abs(limit - other) <= bound / 8).all():
            continue
        # NaN is no worse than the reference's own answer.
        if (wrong := abs(widen(gradient) - limit) > bound).any():
            mismatch = comparison.mismatch(index, widen(gradient), limit, bound, wrong)
            line = "autograd has no value here; the expected one is that of every nearby point"
            return verdicts.wrong_values(comparison.sample, [mismatch], [line])
        outcome = Outcome("passed") if np.isfinite(widen(gradient)).all() else outcome
    return outcome


def _nudged(comparison: Comparison, draw: int) -> list[Array]:
    arrays, traits = list(comparison.arrays), example_contract(comparison.task).traits
    for at in comparison.call.wrt:
        arrays[at] = arrays[at] + _STEP * size_of(arrays[at]) * pattern(arrays[at].shape, 9973 * draw + at)
        for trait in traits[at]:
            arrays[at] = trait.restore(arrays[at]) if isinstance(trait, Symmetric) else arrays[at]
    return arrays


@value_variant("axis-aligned", _POLICY)
def axis_aligned(inputs: Inputs) -> Trials:
    """Short or normalised rows are unit vectors along one axis, in either direction.

    Such rows are the poles of a sphere. They also give a tall matrix orthogonal columns of one length.
    """
    call, traits = inputs.few, inputs.contract.traits

    def suits(at: int) -> bool:
        x = call.arrays[at]
        short = x.ndim and 1 < x.shape[-1] <= _MOST_COMPONENTS and not traits[at]
        return bool(short or has(traits[at], Normalised)) and not dtype_of(x).complex

    for group in inputs.groups(suits)[:3]:
        yield inputs.edited(group, _along_the_axes, "every row of {} a unit vector along one axis", call)


def _along_the_axes(x: Array) -> Array:
    """The last axis and the negative direction first, for an input of few rows."""
    width = x.shape[-1]
    units = np.concatenate([-np.eye(width)[::-1], np.eye(width)]) + 0.0
    return np.resize(units, x.shape)


@value_variant("repeated-eigenvalues", _POLICY, judge=_beside_the_limit)
def repeated_eigenvalues(inputs: Inputs) -> Trials:
    """A square matrix is diagonal with equal pairs, or a rotation is the identity or a half turn. Where
    autograd gives NaN, the gradient must be the one that all nearby points have."""
    call, traits = inputs.few, inputs.contract.traits
    squares = [at for at in call.wrt if at in inputs.floating and is_square(call.arrays[at])]
    for at in [at for at in squares if call.arrays[at].shape[-1] > 1][:2]:
        changes: dict[str, Callable[[int], Array]] = {"diagonal, with pairs of equal entries": _in_pairs}
        if has(traits[at], Orthogonal):
            changes = {"the identity": np.ones, "a half turn": _half_turn}
        for words, diagonal in changes.items():
            trial = inputs.edited([at], partial(_diagonal, diagonal), f"{{}} {words}", call)
            # Which basis an eigenvector has there is open, and so is all that follows from it.
            if inputs.passes("repeated-eigenvalues", trial.call):
                yield trial


def _diagonal(entries: Callable[[int], Array], x: Array) -> Array:
    return np.zeros_like(x) + np.diag(entries(x.shape[-1]))


def _half_turn(size: int) -> Array:
    return np.where(np.arange(size) < 2, -1.0, 1.0)


def _in_pairs(size: int) -> Array:
    return np.asarray(0.5 + np.arange(size) // 2 / size)
