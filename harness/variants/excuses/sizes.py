"""Excuses for variants of other sizes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to
from harness.model.finding import Finding
from harness.oracles.op_log import OpLog
from harness.variants import ops_seen, torch_contexts
from harness.variants.dimensions import Resizer
from harness.variants.excuses.rule import Excuse, excuse, when
from harness.variants.judging import is_sound
from harness.variants.resizing import Group
from harness.variants.validity import alike, is_valid, outputs_on

# Small, since work may grow as a high power of a size.
_PRIMES = (11, 13, 17, 19, 23)


@excuse(allowances.EMPTY_ROW)
def EMPTY_SUM(task: Task, finding: Finding) -> str | None:
    """PyTorch's convolution over no channels is empty, not zero. A loop of no steps may lose its batch."""
    call = finding.sample.call
    expected, seen = outputs_on(task, call), Observation(task, call)
    if finding.raised and not seen.error and task.treatment.infers_contract:
        return "the backward raises on an empty axis"
    if seen.error or expected is None or not all(map(_has_only_lost_an_axis, expected, seen.outputs)):
        return None
    ones = [x if x.size else np.zeros([size or 1 for size in x.shape], x.dtype) for x in call.arrays]
    of_zeros = outputs_on(task, call.with_arrays(ones)) or ()
    usual = [y.shape for y in of_zeros]
    # An axis of 1 where the input is empty is a row that the function has made up.
    same = usual == [y.shape for y in seen.outputs] and all(
        size > 1 for shape, y in zip(usual, expected) for size, own in zip(shape, y.shape) if not own
    )
    same = same and (
        not any(y.any() for y in seen.outputs) or alike(seen.outputs, of_zeros, 8 * call.roundoff)
    )
    same = same or all(y.size for y in expected)
    return when(same, "the reference drops an axis of its output where it sums over nothing")


def _has_only_lost_an_axis(expected: Array, actual: Array) -> bool:
    if not expected.size:
        return True
    lost = actual.ndim > expected.ndim and actual.shape[actual.ndim - expected.ndim :] == expected.shape
    return lost and bool((round_to(expected, dtype_of(actual)) == actual).all())


@excuse(allowances.FIXED_SIZE)
def EQUAL_SIZES(task: Task, finding: Finding) -> str | None:
    """Self-attention takes the length from one tensor, and never reads the surplus of another."""
    call, why = finding.sample.call, "the function takes these sizes to be equal, as they are in the example"
    if not finding.mismatches:
        return why
    arrays = [array.copy() for array in call.arrays]
    shapes = [(now.shape, before.shape) for now, before in zip(arrays, task.call.arrays)]
    for array, (now, before) in zip(arrays, shapes):
        for axis in range(len(now)) if dtype_of(array).inexact else ():
            sizes = (a[axis] for a, b in shapes if axis < len(a) == len(b) and b[axis] == before[axis])
            np.moveaxis(array, axis, 0)[min(sizes, default=now[axis]) :] = np.nan
    plain, changed = (Observation(task, given) for given in (call, call.with_arrays(arrays)))
    return when(changed.error is None and alike(changed.outputs, plain.outputs, 8 * call.roundoff), why)


@excuse(allowances.FIXED_SIZE)
def ONE_SHORTER(task: Task, finding: Finding) -> str | None:
    """A convolution's state is one shorter than its filter, so that its output is as long as its input."""
    example, call = task.call, finding.sample.call
    if finding.mismatches or finding.raised or not task.treatment.infers_contract:
        return None
    pairs = zip(example.arrays, call.arrays)
    sizes = {(old.shape[-1], new.shape[-1]) for old, new in pairs if old.ndim and new.ndim}
    if not any(a == b + 1 and now != other + 1 for a, now in sizes for b, other in sizes):
        return None

    def keeps_shape(given: Call, outputs: Sequence[Array] | None) -> bool:
        return [y.shape for y in outputs or ()][:1] == [given.arrays[0].shape]

    kept = keeps_shape(example, outputs_on(task, example)) and not keeps_shape(call, outputs_on(task, call))
    parted = kept and keeps_shape(call, Observation(task, call).outputs)
    return when(parted, "the function takes two sizes to differ by one, as they do in the example")


@excuse(allowances.FIXED_SIZE)
def HALVED_AXIS(task: Task, finding: Finding) -> str | None:
    """An axis that the reference cuts in two, as for rotary pairs or preference pairs, must be even."""
    call = finding.sample.call
    sizes = {
        (at, axis): pair
        for at, (now, before) in enumerate(zip(call.arrays, task.call.arrays))
        for axis, pair in enumerate(zip(now.shape, before.shape))
    }
    for now, before in set(sizes.values()) if task.treatment.infers_contract else ():
        if now % 2 and not before % 2:
            group = Group(now, tuple(axis for axis, pair in sizes.items() if pair == (now, before)))
            forms = (replace(group, in_arguments=in_arguments) for in_arguments in (False, True))
            taken = {size for x in call.arrays for size in x.shape}
            half = next((prime for prime in _PRIMES if taken.isdisjoint([prime, 2 * prime])), _PRIMES[0])
            if any(_cuts_in_two(task, Resizer(task, call).at({form: 2 * half}), half) for form in forms):
                return "the reference cuts this axis in halves, so it must be even"
    return None


def _cuts_in_two(task: Task, call: Call | None, half: int) -> bool:
    with OpLog() as log:
        valid = is_valid(task, call)
    cuts = (entry for entry in log.entries if entry.name in ("slice", "split", "split_with_sizes"))
    return valid and any(
        (2 * half, half) in zip(cut.args[0].shape, part.shape) for cut in cuts for part in cut.results
    )


@excuse(allowances.FIXED_SIZE)
def FIXED_RANK(task: Task, finding: Finding) -> str | None:
    """`x[:, 0]` is right for the example. But if a forward holds at another rank, so must its backward."""
    why = "the forward is written for ranks and equal shapes like the example's"
    return when(finding.kind != "gradient" and not finding.raised, why)


@excuse(allowances.FIXED_SIZE)
def ONE_RANK(task: Task, finding: Finding) -> str | None:
    """As FIXED_RANK, but not for wrong values at a higher rank, if the code is meant for several."""
    own, theirs = task.once(ops_seen.rank_uses)
    is_higher = any(now.ndim > old.ndim for now, old in zip(finding.sample.call.arrays, task.call.arrays))
    is_meant = is_higher and finding.mismatches and (theirs.asks or own.asks or own.from_the_end)
    return None if is_meant else FIXED_RANK.reason(task, finding)


def components(size: int) -> Excuse:
    """For a short axis such as x, y, z, which fails at twice its size."""
    return Excuse(allowances.FIXED_SIZE, lambda *_: f"the function is written for a size of {size}")


@excuse(allowances.SHORT_ROWS)
def SHORT_ROWS(task: Task, finding: Finding) -> str | None:
    """The faults that only a very long axis shows are gross."""
    near = (mismatch.is_within(allowances.SHORT_ROWS.size) for mismatch in finding.mismatches)
    return when(finding.mismatches and all(near), "it misses its bound only narrowly")


@excuse(allowances.STOCK_HALF_SUM)
def STOCK_HALF_SUM(task: Task, finding: Finding) -> str | None:
    """That is a fault, but not the user's: it fails only if their own example shows it."""
    sample, mode = finding.sample, torch_contexts.StockBackwardInFloat32()
    grown = any(now.size > before.size for now, before in zip(sample.call.arrays, task.call.arrays))
    suspect = (grown or sample.policy.resized) and any(dtype_of(x).half for x in sample.call.arrays)
    if not (suspect and finding.kind == "gradient" and torch_contexts.can_look_inside(task)):
        return None
    seen = observe(torch_contexts.inside(task, mode), sample)
    why = f"PyTorch's own {', '.join(sorted(mode.kernels))} sums in half precision"
    return when(mode.kernels and is_sound(Comparison(task, sample, seen)), why)
