"""The example without its initial values, which is what most variants start from.

A gain of ones or a state of zeros hides a fault that needs another size, flag or layout as well.
"""

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of, widen
from harness.variants.contract import example_contract
from harness.variants.edits import like
from harness.variants.indexing import mask_levels
from harness.variants.judging import reduced
from harness.variants.training import if_sound, spread, state_positions, trained
from harness.variants.traits import is_constant


def constant_inputs(task: Task, call: Call) -> list[int]:
    """The floating tensors that hold one finite value, and that are no module's own."""
    return [
        at
        for at, array in enumerate(call.arrays)
        if dtype_of(array).inexact and is_constant(array) and np.isfinite(array.flat[0])
        if at not in (*task.unshared, *state_positions(task, call))
    ]


def without_constants(task: Task, call: Call, positions: list[int]) -> Call | None:
    return example_contract(task).edited(call, positions, lambda x: spread(x, x.size))


def initial_inputs(task: Task, call: Call) -> list[int]:
    """Those of `constant_inputs` that training would change. A mask is none, nor is a setting."""
    contract = example_contract(task)

    def trains(at: int) -> bool:
        x = call.arrays[at]
        return not mask_levels(contract, call, at) if x.size > 1 else at in call.wrt and x.item() in (0, 1)

    return list(filter(trains, constant_inputs(task, call)))


def generic(example: Comparison) -> Comparison:
    """If the two sides disagree on other values, which `parameters` or `constants` reports, those stay."""
    task = example.task
    if not task.treatment.infers_contract or "values" not in task.settings.checks:
        return example.once(reduced)
    base = trained(example)
    call = without_constants(task, base.call, initial_inputs(task, base.call))
    base = if_sound(base, call, "constants") if call else base
    pairs = enumerate(zip(base.call.arrays, example.once(reduced).call.arrays))
    task.context.initial_values = {at: old for at, (new, old) in pairs if new is not old}
    return base


def as_initialised(task: Task, call: Call) -> Call:
    """A call that was made from the generic one, with the example's own values again."""
    arrays = list(call.arrays)
    for at, old in task.context.initial_values.items():
        constant = np.full(arrays[at].shape, widen(old).flat[0])
        arrays[at] = old if at in call.pinned else like(constant, arrays[at])
    return call.with_arrays(arrays)
