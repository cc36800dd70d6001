"""Cotangents of the other sign, as large as loss scaling makes them, and as small as a long mean does."""

from functools import partial

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.elements import identical
from harness.model.dtypes import dtype_of, widen
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.variants import judging
from harness.variants.edits import with_cotangents

# Powers of two, which change no digit of a linear backward's result.
_FACTORS, _FACTORS_IN_FLOAT16 = (-1.0, 2.0**24, 2.0**-40), (-1.0, 2.0**6)


def ask(base: Comparison, tally: judging.Tally, policy: Policy) -> None:
    if base.seen.gradients is None:
        return
    dtypes = map(dtype_of, (*base.call.arrays, *base.seen.outputs))
    narrow = base.task.settings.precision == "float16" or any(
        dtype.inexact and dtype.largest < 1e30 for dtype in dtypes
    )
    for factor in _FACTORS_IN_FLOAT16 if narrow else _FACTORS:
        detail = "with the cotangent " + ("negated" if factor < 0 else f"scaled by {factor:.0e}")
        sample = Sample("values", base.call, base.seen.cotangents, "cotangents", detail, policy)
        tally.ask(with_cotangents(sample, partial(np.multiply, factor)), partial(_scaled, base, factor))


def _scaled(base: Comparison, factor: float, sample: Sample) -> Outcome:
    """Gradients that scale exactly are as right as the example's, and need no reference."""
    seen = judging.observe(base.task, sample)
    found, expected = (
        [None if each is None else widen(each) * scale + 0.0 for each in gradients or ()]
        for gradients, scale in ((seen.gradients, 1.0), (base.seen.gradients, factor))
    )
    if identical(found, expected) and base.once(judging.is_sound):
        return Outcome("passed")
    return judging.ask(base.task, sample)
