"""Excuses for variants of other sizes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array, dtype_of
from harness.model.finding import Finding
from harness.oracles.op_log import OpLog
from harness.variants import ops_seen, torch_contexts
from harness.variants.dimensions import Resizer
from harness.variants.excuses.rule import Excuse, excuse, when
from harness.variants.judging import is_sound
from harness.variants.ranks import ranks_meant
from harness.variants.resizing import Group
from harness.variants.validity import alike, is_valid, outputs_on

# Small, since work may grow as a high power of a size.
_PRIMES = (11, 13, 17, 19, 23)
_MANY_REPEATS = 1024


@excuse(allowances.EMPTY_ROW)
def EMPTY_AXIS(task: Task, finding: Finding) -> str | None:
    """A sum over nothing must be zero, and an empty batch must stay empty. The rest is convention."""
    call = finding.sample.call
    expected, seen = outputs_on(task, call), Observation(task, call)
    if seen.error or expected is None or not task.treatment.infers_contract:
        return None
    if finding.mismatches:
        weighs = any("softmax" in op or "attention" in op for op in ops_seen.of_the_reference(task, call))
        is_open = finding.has_no_value("gradient") or (weighs and finding.kind == "output")
        is_inner = any(0 in x.shape[1:] for x in call.arrays)
        return when(is_inner and is_open, "a softmax or a mean over nothing has no value")
    pairs = list(zip(expected, seen.outputs))
    lost = any(y.size and not got.size for y, got in pairs)
    made_up = any(y.shape[:1] == (0,) and got.size for y, got in pairs)
    return when(not (lost or made_up), "only a shape differs, and with an empty axis that is a convention")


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
def KEPT_SHAPE(task: Task, finding: Finding) -> str | None:
    """The output has the input's shape only while sizes fit: a state and its filter, or angles and a head."""
    example, call = task.call, finding.sample.call
    if finding.mismatches or not task.treatment.infers_contract:
        return None

    def keeps_shape(given: Call, outputs: Sequence[Array] | None) -> bool:
        return [y.shape for y in outputs or ()][:1] == [given.arrays[0].shape]

    kept = keeps_shape(example, outputs_on(task, example)) and not keeps_shape(call, outputs_on(task, call))
    seen = Observation(task, call)
    parted = kept and not seen.error and (finding.raised or keeps_shape(call, seen.outputs))
    return when(parted, "the function takes its sizes to fit each other, as they do in the example")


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
    # A reference that pads is ready for an odd size.
    valid = valid and "constant_pad_nd" not in log.names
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
    # A replay has the variant for its example, so the ranks may be equal.
    is_lower = any(now.ndim < old.ndim for now, old in zip(finding.sample.call.arrays, task.call.arrays))
    is_meant = not is_lower and finding.mismatches and any(task.once(ranks_meant))
    return None if is_meant else FIXED_RANK.reason(task, finding)


def components(size: int) -> Excuse:
    """For a short axis such as x, y, z, which fails at twice its size."""
    return Excuse(allowances.FIXED_SIZE, lambda *_: f"the function is written for a size of {size}")


@excuse(allowances.SHORT_ROWS)
def SHORT_ROWS(task: Task, finding: Finding) -> str | None:
    """The faults that only a very long axis shows are gross."""
    near = (mismatch.is_within(allowances.SHORT_ROWS.size) for mismatch in finding.mismatches)
    return when(finding.mismatches and all(near), "it misses its bound only narrowly")


@excuse(allowances.EQUAL_TERMS)
def PILED_UP(task: Task, finding: Finding) -> str | None:
    """A long list of indices into a short axis adds the same few rows over and over."""
    indices = [x for x in finding.sample.call.arrays if x.dtype.kind == "i" and x.size > _MANY_REPEATS]
    repeats = max((np.unique(x, return_counts=True)[1].max() for x in indices), default=0)
    share = min(repeats * FLOAT32_ROUNDOFF, allowances.EQUAL_TERMS.size)
    slight = all(alike([wrong.actual], [wrong.expected], share) for wrong in finding.mismatches)
    return when(finding.mismatches and repeats > _MANY_REPEATS and slight, f"an index recurs {repeats} times")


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
