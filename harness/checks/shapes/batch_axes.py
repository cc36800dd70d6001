"""One batch axis more, one fewer, and an operand that broadcasts."""

from collections.abc import Collection, Iterator

import numpy as np

from harness.checks.shapes.axes import RESIZED, Axes, resized
from harness.judge.task import Task
from harness.model.call import Call
from harness.variants import excuses
from harness.variants.arguments import unpinned
from harness.variants.dimensions import may_part
from harness.variants.edits import free_positions, other_values
from harness.variants.ranks import ranks_meant
from harness.variants.resizing import Group
from harness.variants.validity import alike, outputs_on, runs_no_raw_kernel
from harness.variants.variant import Trials, always, variant

_TWO_AXES, _MOST_ELEMENTS = (2, 3), 1 << 14


@variant("batch-axes", RESIZED, view=Axes, is_outside=always, excuses=[excuses.ONE_RANK])
def batch_axes(axes: Axes) -> Trials:
    """One leading axis more, and one fewer. If the forward is right there, the backward must be. Code that
    reads a rank, or counts axes from the end, must be right at higher ranks too.

    Only where the reference gives the same rows at the other rank, so that it leaves the rank open.
    """
    leading = [group for group in axes.finest if not any(axis for _, axis in group.axes)]
    for group in leading[:2] if may_part(axes.task) else ():
        for size, shape in ((6, _TWO_AXES), (1, ())):
            if (call := axes.valid_at({group: size}, _MOST_ELEMENTS)) is None:
                continue
            # A raw kernel would take the features for rows as well, and run past the end.
            if (shape or axes.task.once(runs_no_raw_kernel)) and (
                other := _split(axes.task, call, group, shape)
            ):
                yield resized(other, [position for position, _ in group.axes])
    if may_part(axes.task):
        yield from map(resized, _with_an_axis_more(axes))


def _with_an_axis_more(axes: Axes) -> Iterator[Call]:
    """Every input stacked, as the parameters of several layers are; then channels with a length."""
    task, call = axes.task, axes.call
    meant = task.once(ranks_meant)
    if not (any(meant) and task.once(runs_no_raw_kernel)):
        return
    tensors = {at: x for at, x in unpinned(call).items() if x.ndim}
    other = other_values(task, call, [at for at in free_positions(call) if at in tensors])

    def stacked(positions: Collection[int], axis: int) -> Call:
        pairs = enumerate(zip(call.arrays, other.arrays))
        return call.with_arrays([np.stack(pair, axis) if at in positions else pair[0] for at, pair in pairs])

    found, usual = outputs_on(task, batch := stacked(tensors, 0)), outputs_on(task, call) or ()
    if found and axes.contract.holds(batch):
        firsts = [y[0] if y.ndim > row.ndim else y for y, row in zip(found, usual)]
        if alike(firsts, usual, max(1e-9, 8 * task.oracle.own_roundoff)):
            yield batch
        elif meant.stacked:
            # A shared input may fit the others only by chance, and then has no such gradient.
            yield batch.with_wrt(())
    images = [at for at, x in tensors.items() if x.ndim > 1 and x.shape == call.arrays[0].shape]
    if images and meant.trailing:
        yield from filter(axes.contract.holds, [stacked(images, -1)])


def _split(task: Task, call: Call, group: Group, leading: tuple[int, ...]) -> Call | None:
    """With `leading` in place of the group's axes, if the reference then computes the same."""
    arrays = enumerate(call.arrays)
    other = call.with_arrays(
        [x.reshape(leading + x.shape[1:]) if (at, 0) in group.axes else x for at, x in arrays]
    )
    if not (found := outputs_on(task, other)):
        return None
    flat = [[y.reshape(-1) for y in outputs] for outputs in (found, outputs_on(task, call) or ())]
    return other if alike(flat[0], flat[1], max(1e-9, 8 * task.oracle.own_roundoff)) else None


@variant("broadcast", RESIZED, view=Axes, is_outside=always, excuses=[excuses.FIXED_RANK])
def broadcast(axes: Axes) -> Trials:
    """Of two inputs of one shape, the later gets an axis of 1 or loses its first, if that broadcasts."""
    task, call = axes.task, axes.call
    shapes = {at: x.shape for at, x in unpinned(call).items() if x.size > 1 and at not in call.mutates}
    later = [
        at for at in shapes if call.wrt and any(shapes[other] == shapes[at] for other in shapes if other < at)
    ]
    for at in (
        later[-1:] if task.oracle.independent and may_part(task) and task.once(runs_no_raw_kernel) else ()
    ):
        for axis in {0, len(shapes[at]) - 1, *[1] * (len(shapes[at]) > 2 and task.has_own_backward)}:
            thin = call.with_array(at, call.arrays[at].take([0], axis))
            repeated = call.with_array(at, thin.arrays[at].repeat(shapes[at][axis], axis))
            found = outputs_on(task, thin) if axes.contract.holds(repeated) else None
            if found and alike(found, outputs_on(task, repeated), max(1e-9, 8 * task.oracle.own_roundoff)):
                yield resized(thin, [at])
                if axis == 0 and len(shapes[at]) > 1 and task.has_own_backward:
                    shared = call.with_array(at, thin.arrays[at][0].copy())
                    yield from [resized(shared, [at])] * alike(outputs_on(task, shared), found, 1e-9)
