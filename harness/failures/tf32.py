"""Telling when a float32 failure comes from TF32."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness import engine
from harness.failures.patterns import Clue
from harness.failures.reruns import Reruns
from harness.model.dtypes import Array, as_array
from harness.model.finding import Finding
from harness.variants.edits import like

# TF32's last bit, in units of float32's.
_STEP = 2**13
_TRITON = '. Triton\'s tl.dot uses TF32 unless it is given input_precision="ieee"'
_MOST_INPUTS = 6


def tf32_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    """Many small faults are within TF32's bound. Only rounding ignores an input's last bits."""
    task, sample, call = reruns.task, finding.sample, finding.sample.call
    if task.dtype != "float32" or task.settings.precision or finding.kind not in ("output", "gradient"):
        return None
    declared = replace(task, settings=replace(task.settings, precision="tf32"), is_rerun=True)
    if reruns.spent or engine.recheck(declared, sample).status != "passed":
        return None

    def result(position: int, change: Callable[[Array], Array]) -> Array:
        array = call.arrays[position]
        changed = like(np.asarray(change(array.view(np.int32)), np.int32).view(np.float32), array)
        return reruns.computed(
            replace(sample, call=call.with_array(position, changed)), finding.mismatches[0]
        )

    fine = (
        at for at, x in enumerate(call.arrays) if x.dtype == np.float32 and (x.view(np.int32) % _STEP).any()
    )
    for at in list(fine)[:_MOST_INPUTS]:
        own, without, control = (result(at, change) for change in (np.copy, _without_last_bits, _nudged))
        if np.array_equal(own, without) and not np.array_equal(own, control):
            text = f"it ignores the last bits of {call.names[at]}, as TF32 and float16 do"
            text += ', and passes with precision="tf32"'
            return Clue("tf32", text + (_TRITON if call.device.startswith("cuda") else ""))
    return None


def _without_last_bits(bits: Array) -> Array:
    """Values that become the same in TF32, whether that truncates or rounds to nearest."""
    return as_array(bits & -(_STEP // 2) | (bits % (_STEP // 2) > 0))


def _nudged(bits: Array) -> Array:
    return as_array(np.where(bits, bits ^ _STEP, 0))
