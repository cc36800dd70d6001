"""`shapes`: each size at 0, at 1, either side of a block, and long; and guards after the tensors' ends."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.checks.shapes import proportions
from harness.checks.shapes.axes import LONG, RESIZED, RESIZING, VERY_LONG, WHOLE_BLOCKS, Axes, Axis, resized
from harness.checks.shapes.batch_axes import batch_axes, broadcast
from harness.checks.shapes.growth import MOST_ELEMENTS
from harness.checks.shapes.guards import guarded
from harness.checks.shapes.overflow import large_indices
from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of
from harness.model.finding import Policy
from harness.model.result import Outcome
from harness.variants import excuses, ops_seen
from harness.variants.contract import example_contract
from harness.variants.dimensions import MANY_SIZES
from harness.variants.indexing import has_a_new_zero
from harness.variants.variant import LeftOut, Trial, Trials, Variant, always, by_name, variant

# Axes that can only change together, and those after the first few, get just these sizes.
_FEW_SIZES, _FULLY_VARIED = (1, 7, 65), 8
# These kernels of PyTorch's kill the process.
_CRASH_IF_EMPTY = ("_pdist_forward", "_weight_norm_interface")
_RARE, _UNSIGNED = replace(RESIZED, rare=True), replace(RESIZED, signed=False)
_MORE = dict.fromkeys((1, 65), ", and then several axes at once") | {
    WHOLE_BLOCKS[0]: " (less if that costs too much), so that the last block of any usual size is full",
    LONG: " (less if that costs too much), with values of one sign, which finds a narrow accumulator",
    VERY_LONG[0]: " (less if that costs too much); in half precision, also with values of one sign",
}


@variant("cut-down", RESIZED, view=Axes)
def cut_down(axes: Axes) -> Trials:
    """A smaller copy of a large example."""
    if axes.call is not axes.base.call:
        yield resized(axes.call)


def _each_axis(name: str, size: int, axes: Axes) -> Trials:
    # Of many axes, the later ones take the size together, and each alone only if that does not pass.
    later = axes.generic(axes.wholes[MANY_SIZES:]) if size in _FEW_SIZES else []
    together = later and axes.valid_at(dict.fromkeys(later, size), MOST_ELEMENTS // 16)
    if together:
        yield (trial := resized(together, [at for group in later for at, _ in group.axes]))
    covered = set(later) if together and trial.outcome and trial.outcome.status == "passed" else set()
    for at, axis in enumerate(axes.all):
        if axis.group in covered:
            continue
        if size in _FEW_SIZES or (axis.group in axes.finest and at < _FULLY_VARIED):
            yield from _at_size(name, size, axis)
        elif axis.group in axes.finest:
            yield LeftOut(f"other sizes ({axis.name})", f"only {_FULLY_VARIED} axes get every size")
    if size == 65 and (several := axes.past_a_block()):
        yield resized(several)
    if size == 1 and len(groups := axes.generic(axes.wholes)) > 1:
        yield resized(call) if (call := axes.valid_at(dict.fromkeys(groups, 1))) else Trial(None)


def _at_size(name: str, size: int, axis: Axis) -> Trials:
    task, positions = axis.task, [position for position, _ in axis.group.axes]
    if axis.spelt_out:
        yield LeftOut(axis.name, axis.spelt_out)
        return
    if not size and task.treatment.looks_inside and axis.axes.base.once(_crashes_if_empty):
        yield LeftOut(f"{name} ({axis.name})", "a kernel of PyTorch's would kill the process")
        return
    if (sizes := axis.affordable(size)) is None:
        yield LeftOut(f"{name} ({axis.name})", "it would be too large")
        return
    outcome = Outcome("skipped", "no valid input has that size")
    for call in axis.axes.near(sizes, axis.group):
        trial = resized(_of_one_sign(task, call) if size == LONG else call, positions)
        trial.label, trial.is_costly = axis.name, partial(axis.is_costly, size)
        yield trial
        if (outcome := trial.outcome or outcome).status != "skipped":
            break
    if outcome.status == "skipped" and not outcome.excused:
        yield LeftOut(f"{name} ({axis.name})", outcome)
    elif size > LONG and outcome.status == "passed" and _may_stall(task, call):
        policy, detail = replace(_UNSIGNED, rare=True), f"{trial.detail}, of one sign"
        yield replace(trial, call=_of_one_sign(task, call), detail=detail, label=None, policy=policy)


def _crashes_if_empty(base: Comparison) -> bool:
    task, forward = base.task, replace(base.sample, cotangents=None)
    names = task.once(ops_seen.of_the_example) | ops_seen.of_the_function(task, forward)
    return not names.isdisjoint(_CRASH_IF_EMPTY)


def _may_stall(task: Task, call: Call) -> bool:
    """A user's kernel that adds up whole tiles in half precision stalls only after hundreds of them."""
    return task.treatment.looks_inside and any(dtype_of(array).half for array in call.arrays)


def _of_one_sign(task: Task, call: Call) -> Call:
    """A long sum of mixed signs stays small, and hides an accumulator that is too narrow."""
    contract = example_contract(task)
    free = [at for at in call.wrt if at not in call.pinned and not contract.traits[at]]
    real = [at for at in free if call.arrays[at].dtype.kind != "c"]
    return contract.edited(call, real, lambda x: np.where(np.isfinite(x), np.abs(x), x)) or call


def _without_whole_blocks(task: Task) -> str | None:
    if not task.treatment.looks_inside:
        return "an op has cases of its own for that"
    return "`long` is waived" if "long" in task.settings.skip else None


def _size(name: str, size: int, policy: Policy = RESIZED, *more: excuses.Excuse, **parts: Any) -> Variant:
    trials = partial(_each_axis, name, size)
    doc = f"Each axis in turn has size {size:,}{_MORE.get(size, '')}."
    return Variant(name, trials, policy, view=Axes, excuses=[*more, *RESIZING], doc=doc, **parts)


VARIANTS = by_name(
    cut_down,
    *(_size(f"size-{size}", size) for size in (64, 7, 65, 63, 2, 257)),
    # Integers that fit an axis are brought inside it, and may be lengths that count another one.
    _size("size-1", 1, is_outside=has_a_new_zero),
    _size("long", LONG, _UNSIGNED),
    _size("whole-blocks", WHOLE_BLOCKS[0], skip_reason=_without_whole_blocks),
    proportions.linked,
    proportions.in_other_ratios,
    proportions.equal,
    proportions.unequal,
    batch_axes,
    broadcast,
    guarded,
    large_indices,
    _size("very-long", VERY_LONG[0], _RARE, excuses.SHORT_ROWS),
    _size("size-0", 0, _RARE, excuses.EMPTY_AXIS, is_outside=always),
)
