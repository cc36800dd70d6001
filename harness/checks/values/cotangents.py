"""Cotangents negated, as large as loss scaling makes them, as small as a long mean does, and with zeros."""

from functools import partial

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.elements import identical
from harness.judge.observing import observe
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.oracles.rounding.noise import pattern
from harness.variants.controls import compare
from harness.variants.edits import with_cotangents
from harness.variants.judging import is_sound, reduced
from harness.variants.variant import Trial, Trials, variant

# Powers of two, which change no digit of a linear backward's result.
_FACTORS, _FACTORS_IN_FLOAT16 = (-1.0, 2.0**24, 2.0**-40), (-1.0, 2.0**6)
_POLICY = Policy(extreme=True, backward_may_refuse=False)


def _scaled(factor: float, base: Comparison, sample: Sample) -> Outcome:
    """Gradients that scale exactly are as right as the example's, and need no reference."""
    seen = observe(base.task, sample)
    found, expected = (
        [None if gradient is None else widen(gradient) * scale + 0.0 for gradient in gradients or ()]
        for gradients, scale in ((seen.gradients, 1.0), (base.seen.gradients, factor))
    )
    exact = identical(found, expected) and base.once(is_sound)
    return Outcome("passed") if exact else compare(base.task, sample)


# From the example's own values, whose ties a gradient of the other sign may split otherwise.
@variant("cotangents", _POLICY, start=reduced)
def cotangents(base: Comparison) -> Trials:
    """The cotangent is negated, and scaled by 2^24 and 2^-40 (in float16, by 2^6), as loss scaling does."""
    if base.seen.gradients is None:
        return
    dtypes = map(dtype_of, (*base.call.arrays, *base.seen.outputs))
    narrow = any(dtype.inexact and dtype.largest < 1e30 for dtype in dtypes)
    for factor in _FACTORS_IN_FLOAT16 if narrow or base.task.settings.precision == "float16" else _FACTORS:
        detail = "with the cotangent " + ("negated" if factor < 0 else f"scaled by {factor:.0e}")
        scaled = with_cotangents(base.sample, partial(np.multiply, factor)).cotangents
        yield Trial(base.call, detail, scaled, base, rerun=partial(_scaled, factor))


@variant("zero-cotangents", _POLICY)
def zero_cotangents(base: Comparison) -> Trials:
    """Part or all of the cotangent is zero, as behind a ReLU, a mask or an ignored label."""
    if base.seen.gradients is None:
        return
    zero, holed = (with_cotangents(base.sample, change).cotangents for change in (np.zeros_like, _with_zeros))
    if any(cotangent is not None and widen(cotangent).any() for cotangent in holed or ()):
        yield Trial(base.call, "with zeros in the cotangent", holed)
    yield Trial(base.call, "with a cotangent of zeros", zero, base, rerun=partial(_scaled, 0.0))


def _with_zeros(cotangent: Array) -> Array:
    """In the first row, and scattered over the rest."""
    if not cotangent.size:
        return cotangent
    holed = np.where(pattern(cotangent.shape, 0) > 0.4, 0, cotangent)
    holed[(0,) * max(holed.ndim - 1, holed.ndim > 0)] = 0
    return holed
