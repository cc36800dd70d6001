"""A float32 example in half precision, if the code shows that it is meant for that too."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from harness.checks.shapes.axes import LONG, Axes, resized
from harness.checks.values.formats import coarse_step
from harness.checks.values.inputs import Inputs
from harness.checks.values.magnitudes import enlarged
from harness.judge.comparison import Comparison
from harness.judge.own_errors import natively
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import DTYPES, dtype_of, round_to, widen
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.oracles.native_run import NativeRun
from harness.oracles.op_log import tensors_in
from harness.variants import torch_contexts
from harness.variants.controls import compare
from harness.variants.integers import Consecutive
from harness.variants.traits import has
from harness.variants.validity import alike, outputs_on, probe, probing, runs_no_raw_kernel
from harness.variants.variant import RARE, Trial, Trials, always, variant

# As shares of an output's norm: the most that is only rounding, and the least that is a gross error.
_ROUNDING, _GROSS = 0.02, 0.05
_MOST_AXES = 4


def _cast(call: Call, name: str) -> Call:
    arrays = [round_to(widen(x), DTYPES[name]) if x.dtype == np.float32 else x for x in call.arrays]
    return call.with_arrays(arrays).with_wrt(())


class _Widenings(TorchFunctionMode):
    """It sees the code's own calls, and not the casts inside a stock op, which its caller may not know of."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) in (torch.float32, torch.float64):
            self.found |= {x.dtype for x in tensors_in([args, *(kwargs or {}).values()])} == {torch.bfloat16}
        return result


def _is_meant(task: Task, call: Call) -> bool:
    """Whether either side widens a half-precision tensor, or the function narrows whole numbers."""
    if probing(task, call, NativeRun(task.fn, call).run, widenings := _Widenings()).error:
        return False
    task.oracle.run_natively(call, widenings)
    return widenings.found or bool(coarse_step(task, Sample("values", call), 2))


def _if_gross(task: Task, sample: Sample) -> Outcome:
    """The example does not say how exact the function is in half precision."""
    call = sample.call
    expected, native = outputs_on(task, call), natively(task, call, None)
    if native is None or not alike(native.outputs, expected, _ROUNDING):
        return Outcome("skipped", "the reference itself is inexact there")
    if alike(probe(task, call).outputs, expected, _GROSS):
        return Outcome("passed")
    wide = call.with_arrays([x.astype(np.float32) if dtype_of(x).half else x for x in call.arrays])
    if not alike(probe(task, wide).outputs, expected, _ROUNDING):
        return Outcome("skipped", "the two sides differ there in float32 too")
    if (outcome := compare(task, sample)).finding and not outcome.finding.mismatches:
        return Outcome("unsupported", outcome.headline)
    return outcome


@variant("half-precision", RARE, judge=_if_gross, is_outside=always)
def half_precision(base: Comparison) -> Trials:
    """If either side of a float32 example widens half precision, or the function narrows whole numbers, its
    outputs may not be grossly wrong in bfloat16, also on long axes, nor in float16 on large values."""
    task = base.task
    applies = task.oracle.independent and torch_contexts.can_look_inside(task) and not task.settings.precision
    if not (applies and task.dtype == "float32" and task.once(runs_no_raw_kernel)):
        return
    if not _is_meant(task, narrow := _cast(base.call, "bfloat16")):
        return
    yield Trial(narrow, "in bfloat16")
    inputs = base.once(Inputs)
    large = inputs.edited(inputs.varied[:1], partial(enlarged, 300), "{} scaled to a few hundred")
    yield Trial(large.call and _cast(large.call, "float16"), f"in float16, {large.detail}")
    positions = [at for at, traits in enumerate(inputs.contract.traits) if has(traits, Consecutive)]
    trials = [inputs.edited(positions, partial(np.add, 1000), "{} greater by 1000")]
    for axis in base.once(Axes).all[:_MOST_AXES] if task.settings.skip.isdisjoint(["shapes", "long"]) else ():
        if (sizes := axis.affordable(LONG)) and (call := axis.axes.valid_at(sizes)):
            trials.append(resized(call, [position for position, _ in axis.group.axes]))
    for trial in trials:
        yield Trial(trial.call and _cast(trial.call, "bfloat16"), f"in bfloat16, {trial.detail}")
