"""A module's parameters and buffers as training would leave them, since initial values hide faults."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Refusal
from harness.model.finding import Policy, Sample
from harness.oracles.rounding.noise import pattern
from harness.variants.edits import like
from harness.variants.histories import is_ordinary
from harness.variants.judging import has_no_value, is_sound, reduced
from harness.variants.torch_contexts import reference_of
from harness.variants.traits import is_constant
from harness.variants.validity import probing, skip_reason

# Below this, a tensor was only initialised so as to do nothing yet, as a layer scale of 1e-5 is.
_DORMANT = 0.01


def state_positions(task: Task, call: Call) -> list[int]:
    """Of the parameters and buffers that the function holds itself."""
    captured = getattr(task.fn, "captured", {})
    return [
        at
        for at in call.pinned
        if call.names[at] in captured and is_ordinary(captured[call.names[at]].tensor)
    ]


def changeable(task: Task, call: Call) -> list[int]:
    return [at for at in state_positions(task, call) if at not in task.unshared and call.arrays[at].size]


def learnt_but_frozen(base: Comparison) -> list[str]:
    """The frozen matrices in both sides' checkpoints that hold no table, and so differ between two."""
    task, call = base.task, base.call
    theirs = getattr(reference_of(task), "captured", {}) if task.oracle.independent else {}
    frozen = (at for at in state_positions(task, call) if at not in call.wrt and call.names[at] in theirs)
    names = [call.names[at] for at in frozen if _is_irregular(call.arrays[at])]
    held = {name: task.fn.captured[name] for name in names if theirs[name].persistent}
    return [name for name in held if held[name].persistent and held[name] not in task.fn.updated_buffers]


def _is_irregular(array: Array) -> bool:
    """A causal mask, a filter or a table of positions has rows that resemble their neighbours."""
    if array.ndim < 2 or min(array.shape[:2]) < 4:
        return False
    x = widen(array) * 1.0
    is_symmetric = x.shape == x.T.shape and np.array_equal(x, x.T)
    return bool(np.isfinite(x).all() and not is_symmetric and _rms(np.diff(x, axis=0)) > 1.15 * x.std() > 0)


def _changed(call: Call, values: dict[int, Array]) -> Call:
    arrays = [like(np.asarray(values[at]), x) if at in values else x for at, x in enumerate(call.arrays)]
    return call.with_arrays(arrays) if values else call


def _noise(x: Array, at: int) -> Array:
    """Between 0.3 and 1 in size, and positive for a scalar."""
    unit = pattern(x.shape, 7919 * at + x.size)
    unit = 0.7 * unit + np.copysign(0.3, unit)
    return np.asarray(unit if x.size > 1 else np.abs(unit))


def _rms(x: Array) -> float:
    return float(np.sqrt(np.mean(np.abs(x) ** 2)))


def _stepped(x: Array, gradient: Array | None, at: int) -> Array:
    """Along the gradient, which keeps what training keeps: a symmetry, pruned weights, a row for padding."""
    size, direction = _rms(x), _noise(x, at)
    if x.size > 1 and gradient is not None and 0 < (steepness := _rms(widen(gradient))) < np.inf:
        direction = widen(gradient) / np.maximum(np.abs(widen(gradient)), steepness)
    elif not is_constant(x):
        direction = direction * (x != 0)
    if x.dtype.kind == "f" and (x.min() > 0 or x.max() < 0):
        # It may be a variance or a decay, so it keeps its sign and does not pass 1.
        return np.asarray(x * (0.65 + 0.3 * direction) * (1 if size > _DORMANT else 0.5 / np.abs(x).max()))
    fan_in = x.size / len(x) if x.ndim > 1 else 1
    return np.asarray(x + 0.5 * max(size, fan_in**-0.5) * direction)


def _mask_with_holes(x: Array, at: int) -> Array:
    """The first of each row stays, so that no row is wholly masked."""
    turned = _noise(x, at) > 0.6
    turned[..., 0] = False
    return np.where(turned, 1 - x, x)


def other_constants(task: Task, call: Call) -> Call:
    """Other values for the frozen tensors that hold just one. Any other may be a table, and stays."""
    frozen = [at for at in changeable(task, call) if at not in call.wrt and is_constant(call.arrays[at])]
    updated = [task.fn.captured[call.names[at]] in task.fn.updated_buffers for at in frozen]
    values = {at: _other_constant(call, at, is_updated) for at, is_updated in zip(frozen, updated)}
    return _changed(call, {at: x for at, x in values.items() if x is not None})


def _other_constant(call: Call, at: int, is_updated: bool) -> Array | None:
    """Flags and counts that a call updates belong together, and `later-state` moves them on together."""
    array, name = call.arrays[at], call.names[at]
    x = widen(array)
    if array.dtype.kind == "b" or "mask" in name:
        is_open = array.dtype.kind == "b" or x.flat[0] == 1
        return _mask_with_holes(x * 1.0, at) if is_open and x.size > 1 and not is_updated else None
    if not dtype_of(array).inexact:
        # Any other integer may be an index or a size.
        is_zero_point = "zero" in name and not (is_updated or x.any())
        return np.asarray(1 + (_noise(x, at) > 0)) if is_zero_point else None
    if x.size == 1:
        return np.asarray(x + 1) if x.item() in (0, 1) else None
    return spread(x, 7919 * at + x.size) if np.isfinite(x.flat[0]) else None


def spread(x: Array, salt: int) -> Array:
    """A constant, such as a weight of ones or a state of zeros, as training would leave it."""
    factors = 0.625 + 0.25 * pattern(x.shape, salt)
    return np.asarray(x * factors if x.any() else x + factors - 0.25)


def _of_trainable(base: Comparison, call: Call, change: Callable[[Array, int], Array | None]) -> Call:
    weights = {at: widen(base.call.arrays[at]) for at in changeable(base.task, call) if at in call.wrt}
    values = {at: change(x, at) for at, x in weights.items() if np.isfinite(x).all()}
    return _changed(call, {at: x for at, x in values.items() if x is not None})


def other_weights(base: Comparison, call: Call) -> Call:
    """`call`, with other values for every parameter that trains."""
    gradients = dict(zip(base.call.wrt, base.seen.gradients or ()))
    return _of_trainable(base, call, lambda x, at: _stepped(x, gradients.get(at), at))


def far_weights(base: Comparison, call: Call) -> Call:
    """`call`, with gains and biases of both signs, small slopes beyond 1, and large scalars doubled."""

    def far(x: Array, at: int) -> Array | None:
        if not is_constant(x) or sum(size > 1 for size in x.shape) > 1:
            return None
        if x.dtype.kind == "f" and 0 < x.flat[0] <= 0.5:
            return np.asarray(1 + np.abs(_noise(x, at)))
        if x.size > 1:
            return 2 * _noise(x, at) if x.flat[0] in (0, 1) else None
        return 2 * x if abs(x.item()) >= 1 else None if x.any() else x - 1.5

    return _of_trainable(base, call, far)


def zeroed_gains(base: Comparison, call: Call) -> Call:
    """`call`, with one zero in each gain, which starts near 1."""

    def holed(x: Array, _: int) -> Array | None:
        is_gain = x.size > 1 and (np.abs(x - 1) < 0.5).all()
        return x * (np.arange(x.size).reshape(x.shape) != 1) if is_gain else None

    return _of_trainable(base, call, holed)


def trained_call(base: Comparison) -> Call:
    return other_weights(base, other_constants(base.task, base.call))


def trained(example: Comparison) -> Comparison:
    return example.once(reduced).once(at_trained_values)


def at_trained_values(base: Comparison) -> Comparison:
    """It is `base` if the sides disagree on those, which is for `parameters` to say."""
    return if_sound(base, base.once(trained_call), "parameters")


def if_sound(base: Comparison, call: Call, variant: str) -> Comparison:
    """The comparison on the call that this variant makes of `base`, or else `base`."""
    task = base.task
    if call is base.call or variant in task.settings.skip or skip_reason(task, call):
        return base
    sample = Sample("values", call, None, variant, "", Policy(extreme=True))
    with suppress(Refusal):
        found = probing(task, call, Comparison, replace(task, on_variant=None), sample)
        if not has_no_value(found.arrays, found.evaluation.outputs) and found.once(is_sound):
            return found
    return base
