"""The rule for kinks and ties, applied to an expectation: sample the reference at nearby points."""

from collections.abc import Sequence

import numpy as np

from harness.judge import kinks
from harness.judge.bounds import FLOAT32_ROUNDOFF, magnitudes, mean, typical_size
from harness.judge.elements import remaining
from harness.judge.expectation import Expectation
from harness.judge.noise import Noise
from harness.model.dtypes import Array

# Nudge sizes in roundings. Kernels in the wide dtypes are allowed several roundings, so theirs are larger.
_HALF_NUDGES, _WIDE_NUDGES = (1.0, 3.0), (4.0, 16.0)
# How far a zero is moved, as a share of a typical element: enough to survive being added to one.
_ZERO_NUDGE = 2.0**-40
# Some samples stay closer still, inside any epsilon that guards a division by zero.
_CLOSEST_ZERO_NUDGE = 2.0**-80


def judge_nearby(
    expectation: Expectation,
    actual: dict[int, Array],
    excused: dict[int, Array],
    *,
    move_inputs: bool,
    holds_reference: bool = True,
) -> tuple[dict[int, Array], bool]:
    """The wrong elements of each tensor in `actual`, by index, and whether sampling left that undecided."""
    indices = list(actual)
    values = [expectation.values[index] for index in indices]
    are_gradients = indices[0] >= expectation.output_count
    free = _flat(
        [np.broadcast_to(excused.get(index, False), actual[index].shape) for index in indices], values
    )
    centre = _flat(values, values)
    measured = _flat([actual[index] for index in indices], values)
    error = np.where(
        (free != 0) | (measured == centre) | np.isnan(measured) & np.isnan(centre), 0, measured - centre
    )
    bound = _flat([expectation.bound(index) for index in indices], values)
    smooth = _flat([_smooth_change(expectation, index) for index in indices], values)

    def sample(seed: int, nudge: float, push: Array) -> Array | None:
        noise = Noise(1000 + seed, nudge, expectation.precision)
        arrays = list(expectation.arrays)
        if move_inputs:
            pushes = dict(zip(expectation.call.wrt, _split(push, values))) if are_gradients else {}
            zero = _CLOSEST_ZERO_NUDGE if seed % 8 == 7 else _ZERO_NUDGE
            arrays = [_nudged(array, noise, pushes.get(at, 0.0), zero) for at, array in enumerate(arrays)]
        cotangents = expectation.cotangents if are_gradients else None
        found = expectation.run(arrays, cotangents, noise) or expectation.run(arrays, cotangents)
        if found is None:
            return None
        change = _flat([found[index] for index in indices], values) - centre
        return np.where(np.isfinite(centre) & (free == 0), change, 0.0)

    half = expectation.precision.roundoff > FLOAT32_ROUNDOFF
    point = _point(expectation, values) if are_gradients else None
    nudges = _HALF_NUDGES if half else _WIDE_NUDGES
    verdict = kinks.judge(error, bound, smooth, sample, nudges, point, holds_reference)
    if verdict.wrong is None:
        return {}, False
    masks = [remaining(part != 0) for part in _split(verdict.wrong.astype(float), values)]
    return {index: mask for index, mask in zip(indices, masks) if mask is not None}, verdict.undecided


def _smooth_change(expectation: Expectation, index: int) -> Array:
    sizes = magnitudes(expectation.values[index])
    rounding = expectation.precision.roundoff * sizes + 2.0**-34 * mean(sizes)
    return np.asarray(4 * expectation.spread(index) + rounding) * expectation.dtypes[index].inexact


def _nudged(array: Array, noise: Noise, push: Array | float, zero_nudge: float) -> Array:
    if array.dtype.kind not in "fc":
        return array
    sizes = magnitudes(array)
    reach = np.where(sizes > 0, sizes * noise.precision.roundoff, zero_nudge * typical_size([array]))
    jitter = noise.draw(array.shape, array.dtype.kind == "c")
    return np.asarray(array + noise.scale * reach * np.where(push != 0, (2 * push + jitter) / 3, jitter))


def _point(expectation: Expectation, values: Sequence[Array]) -> Array:
    return _flat([np.real(expectation.arrays[index]) for index in expectation.call.wrt], values)


def _flat(parts: Sequence[Array], like: Sequence[Array]) -> Array:
    """One real vector. A complex tensor takes two places an element; what is real about it fills both."""
    pieces = []
    for part, template in zip(parts, like):
        flat = np.ravel(part)
        if template.dtype.kind == "c":
            pieces += [flat.real, flat.imag] if flat.dtype.kind == "c" else [flat, flat]
        else:
            pieces.append(flat)
    return np.concatenate(pieces, dtype=np.float64)


def _split(flat: Array, like: Sequence[Array]) -> list[Array]:
    parts, start = [], 0
    for template in like:
        part = flat[start : start + template.size]
        start += template.size
        if template.dtype.kind == "c":
            part = part + 1j * flat[start : start + template.size]
            start += template.size
        parts.append(part.reshape(template.shape))
    return parts
