"""Guards after each tensor's last element, which show a load or a store past its end."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.checks.shapes.axes import RESIZED, Axes, resized
from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.observing import observe
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of
from harness.model.finding import Sample
from harness.model.layouts import view_into
from harness.model.result import Outcome, Reason
from harness.oracles.op_log import ALLOCATING, op_name
from harness.torch_private import Mode, schema_of
from harness.variants import torch_contexts
from harness.variants.controls import compare
from harness.variants.edits import with_tensors
from harness.variants.judging import compare_again, is_sound
from harness.variants.torch_contexts import Function, Tensors
from harness.variants.validity import is_valid
from harness.variants.variant import Trial, Trials, variant

# Elements in a guard: more than a block, so that an overrun stays in our memory.
LENGTH = 4096
_IN_WORDS = ", and NaN after each tensor"


def _followed_by_nan(array: Array) -> Array:
    """A dense copy that is followed by NaN. An index stays in range, so that reading it does not crash."""
    if not array.size:
        return array
    storage = np.full(array.size + LENGTH, np.nan if dtype_of(array).inexact else array.max(), array.dtype)
    storage[: array.size] = array.reshape(-1)
    return view_into(storage, array.shape, [math.prod(array.shape[at + 1 :]) for at in range(array.ndim)], 0)


class Guards(Mode):
    """Puts one after each blank tensor that the function allocates, and keeps watch on all."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        blank = op_name(func) in ALLOCATING and not schema_of(func).is_mutable
        plain = blank and type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta
        if not (plain and result.numel() and result.is_contiguous()) or len(self._watched) > 256:
            return result
        storage = result.new_full([result.numel() + LENGTH], math.nan)
        storage[: result.numel()] = result.reshape(-1)
        self._watch(f"a tensor of shape {tuple(result.shape)} that it allocated", storage[result.numel() :])
        return result.set_(storage.untyped_storage(), 0, result.shape)

    def watching_inputs(self, fn: Function, call: Call, tensors: Tensors) -> list[Any]:
        for name, tensor in zip(call.names, tensors):
            if tensor.untyped_storage().nbytes() == (tensor.numel() + LENGTH) * tensor.element_size():
                self._watch(f"the input {name}", tensor.detach().as_strided([LENGTH], [1], tensor.numel()))
        return fn(tensors)

    def _watch(self, name: str, guard: torch.Tensor) -> None:
        bits = guard.view(torch.uint8)
        self._watched.append((name, bits, bits.clone()))

    def overrun(self) -> str | None:
        """The first tensor whose guard was written to."""
        return next((name for name, now, before in self._watched if not torch.equal(now, before)), None)


def _with_guards(task: Task, sample: Sample) -> Outcome:
    if not torch_contexts.applies(task):
        return Outcome("skipped", "only a torch function can be given guards")
    # Only what the guards change is blamed on them.
    dense = with_tensors(replace(sample, detail=sample.detail.removesuffix(_IN_WORDS)), lambda _, x: x.copy())
    if not is_valid(task, dense.call):
        return Outcome("skipped", Reason.REFUSED.value)
    plain, guards = Comparison(task, dense), Guards()
    if plain.broken or plain.seen.error:
        return compare(task, dense)
    sample = replace(plain.sample, detail=sample.detail)
    sample = with_tensors(sample, lambda at, x: None if at in dense.call.pinned else _followed_by_nan(x))
    watching = torch_contexts.calling(task, guards.watching_inputs)
    seen = observe(torch_contexts.inside(watching, guards, forward=True), sample)
    if victim := guards.overrun():
        return verdicts.failure(replace(sample, detail=""), f"it wrote past the end of {victim}")
    if seen.repeats(plain.seen):
        return Outcome("passed")
    return compare_again(plain, sample, seen) if plain.once(is_sound) else compare(task, dense)


@variant("guarded", RESIZED, view=Axes, judge=_with_guards)
def guarded(axes: Axes) -> Trials:
    """NaN follows each tensor's last element, which finds a load or store past the end."""
    if axes.task.backend.strides:
        for call in filter(None, (axes.base.call, axes.together(axes.generic(axes.wholes), 7))):
            yield Trial(call, resized(call).detail + _IN_WORDS)
