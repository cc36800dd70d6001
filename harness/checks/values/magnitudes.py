"""Floating inputs scaled, shifted, and moved out of the range, length or symmetry that the example has."""

import itertools
import math
from functools import partial

import numpy as np

from harness.checks.values.inputs import Inputs, special_value_variant, value_variant
from harness.checks.values.options import with_options
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array, dtype_of, widen
from harness.model.finding import Policy
from harness.oracles.rounding.noise import pattern
from harness.variants import excuses, ops_seen
from harness.variants.matrices import Definite, Symmetric
from harness.variants.traits import InEveryRow, Levels, Normalised, Range, has, range_in
from harness.variants.validity import alike, outputs_on, refuses_harmlessly
from harness.variants.variant import EXTREME, RARE, Trial, Trials, always

_SMALL, _LARGE, _SHIFT = 1e-3, 300.0, 200.0
_GRID = 2048
# Above its largest number, and below its smallest.
_BEYOND_FLOAT16 = (2.0**17, 2.0**-27)


def size_of(x: Array) -> float:
    sizes = np.abs(x[np.isfinite(x)])
    # Masks such as -1e9 do not count.
    ordinary = sizes[sizes < 1e4] if (sizes < 1e4).any() else sizes
    return (float(np.sqrt(np.mean(ordinary**2))) if ordinary.size else 0.0) or 1.0


def made_small(x: Array) -> Array:
    return x * min(1.0, _SMALL / size_of(x))


def enlarged(factor: float, x: Array) -> Array:
    return x * max(1.0, min(factor, _LARGE / size_of(x)))


def _of_size(size: float, x: Array) -> Array:
    return x * 2.0 ** round(math.log2(size / size_of(x)))


@special_value_variant("small", RARE)
@with_options
def small(inputs: Inputs) -> Trials:
    """Values of about 0.001."""
    yield inputs.edited(inputs.varied, made_small, "{} scaled to about 0.001")


@value_variant("scaled", EXTREME)
def scaled(inputs: Inputs) -> Trials:
    """Inputs 5 and 30 times as large, also those without a gradient that the example does not constrain."""
    yield inputs.edited(inputs.varied, partial(enlarged, 5), "{} scaled by 5")
    yield inputs.edited(inputs.varied[:1], partial(enlarged, 30), "{} scaled by 30")
    frozen = [at for at in inputs.frozen if not inputs.contract.traits[at]]
    yield inputs.edited(frozen, partial(enlarged, 30), "{} scaled by 30")


@value_variant("large", RARE)
@with_options
def large(inputs: Inputs) -> Trials:
    """Values of a few hundred."""
    for group in inputs.groups():
        yield inputs.edited(group, partial(enlarged, _LARGE), "{} scaled to a few hundred")
    if len(inputs.varied) > 1 and inputs.call.arrays[inputs.varied[0]].dtype == np.float16:
        yield inputs.edited(inputs.varied[:2], partial(enlarged, 100), "two inputs scaled by 100")


@special_value_variant("range", RARE)
def beyond_float16(inputs: Inputs) -> Trials:
    """bfloat16 values outside float16's range, which a kernel loses if it passes through float16."""
    groups = inputs.groups(lambda at: dtype_of(inputs.call.arrays[at]).name == "bfloat16")
    for group, size in itertools.product(groups, _BEYOND_FLOAT16):
        yield inputs.edited(group, partial(_of_size, size), f"{{}} scaled to about {size:.0e}")


@value_variant("shifted", Policy(extreme=True, rare=True, tests_rounding=True))
def shifted(inputs: Inputs) -> Trials:
    """Values moved by 200."""

    def suits(at: int) -> bool:
        # A shift would make a log-decay a plain zero, and a structured tensor nearly singular.
        traits = inputs.contract.traits[at]
        return all(isinstance(trait, Range) for trait in traits) and range_in(traits).high > 0

    for group, shift in itertools.product(inputs.groups(suits), (_SHIFT, -_SHIFT)):
        yield inputs.edited(group, partial(np.add, shift), f"{{}} shifted by {shift:g}")


@special_value_variant("tails", Policy(rare=True, tests_rounding=True), excuses=[excuses.SATURATED])
def tails(inputs: Inputs) -> Trials:
    """A pointwise function's inputs are near -20 or 20 (40 in float64), or near 0. Needs a reference.

    Where e^-|x| is lost beside 1. Every element goes there, or the larger results would hide the rest.
    """
    for at in inputs.varied[:1] if inputs.task.oracle.independent else ():
        if all(isinstance(trait, Range) for trait in inputs.contract.traits[at]) and inputs.is_pointwise(at):
            far, tiny = (40.0, 1e-14) if inputs.call.arrays[at].dtype == np.float64 else (20.0, 1e-6)
            for centre in (-far, far):
                yield inputs.edited([at], partial(_near, centre), f"{{}} near {centre:g}")
            if inputs.call.roundoff <= FLOAT32_ROUNDOFF:
                yield inputs.edited([at], partial(_of_size, tiny), f"{{}} scaled to about {tiny:g}")


def _near(centre: float, x: Array) -> Array:
    return np.asarray(centre + pattern(x.shape, 0))


@special_value_variant("thresholds", EXTREME)
def thresholds(inputs: Inputs) -> Trials:
    """Inputs at and on both sides of each number at which a pointwise function changes its formula; then a
    dense grid, which finds a narrow band."""
    for at in inputs.varied[:1]:
        if inputs.is_pointwise(at) and (numbers := ops_seen.thresholds(inputs.task, inputs.base.sample)[:4]):
            words = f"{{}} at and around {', '.join(f'{n:g}' for n in numbers)}"
            limits = range_in(inputs.contract.traits[at])
            yield inputs.edited([at], partial(_around, numbers, limits), words, inputs.few)
        if inputs.is_pointwise(at) and inputs.task.treatment.looks_inside and not inputs.contract.traits[at]:
            x = inputs.call.arrays[at]
            longer = inputs.with_long_rows(at, _GRID * x.shape[0] // x.size, axis=0)
            yield inputs.edited([at], _on_a_grid, "{} on a dense grid", longer)


def _on_a_grid(x: Array) -> Array:
    """Finest near zero, and out to about 50 times the values' size."""
    steps = np.linspace(-3.9, 3.9, x.size) + pattern((x.size,), 0) / x.size
    return np.asarray(2 * size_of(x) * np.sinh(steps[np.argsort(pattern((x.size,), 1))]).reshape(x.shape))


def _around(numbers: list[float], limits: Range, x: Array) -> Array:
    points = np.resize(np.outer([1, 0.9, 1.1, -1, -0.9, -1.1, 0.5, 2], numbers), x.shape)
    return np.where((limits.low < points) & (points < limits.high), points, x)


@value_variant("unnormalised", excuses=[excuses.UNIT_LENGTH])
def unnormalised(inputs: Inputs) -> Trials:
    """Rows of unit length are doubled, if the reference normalises them itself."""
    for at in [*inputs.varied, *inputs.frozen] if inputs.task.oracle.independent else ():
        if has(inputs.contract.traits[at], Normalised):
            call = inputs.contract.without(at, Normalised, Range).edited(inputs.call, [at], lambda x: 2 * x)
            if alike(outputs_on(inputs.task, call), inputs.base.evaluation.outputs, 1e-4):
                yield Trial(call, f"with {inputs.call.names[at]} doubled")


@value_variant("asymmetric")
def asymmetric(inputs: Inputs) -> Trials:
    """A symmetric matrix is made asymmetric, if both forwards tell it from its transpose and agree."""
    frozen = inputs.frozen if inputs.task.has_own_backward else []
    for at in [*inputs.call.wrt, *frozen] if inputs.task.oracle.independent else ():
        if has(inputs.contract.traits[at], Symmetric):
            loose = inputs.contract.without(at, Symmetric, Definite, Levels, InEveryRow)
            calls = [
                loose.edited(inputs.call, [at], partial(_one_side_shrunk, upper)) for upper in (True, False)
            ]
            first, second = (outputs_on(inputs.task, call) for call in calls)
            outputs = itertools.combinations([first, second, inputs.base.evaluation.outputs], 2)
            if first and second and not any(alike(a, b, 1e-6) for a, b in outputs):
                detail = f"with {inputs.call.names[at]} not symmetric"
                yield Trial(calls[0] if inputs.passes("asymmetric", calls[0]) else None, detail)


def _one_side_shrunk(upper: bool, x: Array) -> Array:
    below = np.tri(x.shape[-1], k=-1, dtype=bool)
    return np.where(below.T if upper else below, 0.75 * x, x)


@value_variant("outside", EXTREME, is_outside=always)
def outside(inputs: Inputs) -> Trials:
    """Points at which an image is sampled lie beyond its edges."""
    call, contract = inputs.call, inputs.contract
    for at in inputs.floating if refuses_harmlessly(inputs.task) and inputs.task.oracle.independent else ():
        images = [array for other, array in enumerate(call.arrays) if other != at and array.ndim > 2]
        plain = all(isinstance(trait, Range) for trait in contract.traits[at])
        if plain and any(_are_points_in(image, widen(call.arrays[at])) for image in images):
            spread = contract.without(at, Range).edited(call, [at], _spread_out)
            yield Trial(spread, f"with {call.names[at]} spread past its range")


def _are_points_in(image: Array, x: Array) -> bool:
    """Whether rows of 2 or 3 fill the image's sides, as pixels or as shares between -1 and 1."""
    if x.ndim < 2 or x.shape[-1] not in (2, 3) or x.dtype.kind != "f" or x.size < 16:
        return False
    in_pixels = x.min() >= 0 and max(2, min(image.shape[-2:]) / 2) < x.max() <= max(image.shape)
    return bool(in_pixels or (image.ndim > 3 and -1 <= x.min() < -0.5 and 0.5 < x.max() <= 1))


def _spread_out(x: Array) -> Array:
    centre = (x.max() + x.min()) / 2
    return np.asarray(centre + 1.4 * (x - centre))
