"""Cotangents of the other sign, as large as loss scaling makes them, and as small as a long mean does."""

from functools import partial

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.elements import identical
from harness.judge.observing import observe
from harness.model.dtypes import dtype_of, widen
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.variants.controls import compare
from harness.variants.edits import with_cotangents
from harness.variants.judging import is_sound
from harness.variants.variant import Trial, Trials, variant

# Powers of two, which change no digit of a linear backward's result.
_FACTORS, _FACTORS_IN_FLOAT16 = (-1.0, 2.0**24, 2.0**-40), (-1.0, 2.0**6)


def _scaled(factor: float, base: Comparison, sample: Sample) -> Outcome:
    """Gradients that scale exactly are as right as the example's, and need no reference."""
    seen = observe(base.task, sample)
    found, expected = (
        [None if gradient is None else widen(gradient) * scale + 0.0 for gradient in gradients or ()]
        for gradients, scale in ((seen.gradients, 1.0), (base.seen.gradients, factor))
    )
    exact = identical(found, expected) and base.once(is_sound)
    return Outcome("passed") if exact else compare(base.task, sample)


@variant("cotangents", Policy(extreme=True, backward_may_refuse=False))
def cotangents(base: Comparison) -> Trials:
    if base.seen.gradients is None:
        return
    dtypes = map(dtype_of, (*base.call.arrays, *base.seen.outputs))
    narrow = any(dtype.inexact and dtype.largest < 1e30 for dtype in dtypes)
    for factor in _FACTORS_IN_FLOAT16 if narrow or base.task.settings.precision == "float16" else _FACTORS:
        detail = "with the cotangent " + ("negated" if factor < 0 else f"scaled by {factor:.0e}")
        scaled = with_cotangents(base.sample, partial(np.multiply, factor)).cotangents
        yield Trial(base.call, detail, scaled, base, rerun=partial(_scaled, factor))
