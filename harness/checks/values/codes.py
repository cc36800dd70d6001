"""Quantised data over the whole range of its 8 bits, which an example rarely reaches."""

import numpy as np

from harness.checks.values.inputs import Inputs, value_variant
from harness.checks.values.options import with_options
from harness.model.dtypes import Array
from harness.oracles.rounding.noise import pattern
from harness.variants.arguments import unpinned
from harness.variants.grouping import names_of
from harness.variants.training import changeable
from harness.variants.variant import EXTREME, Trial, Trials, always

# Codes that span less may be narrower than their dtype, as 4 bits kept in a byte are.
_SPAN = 96


@value_variant("codes", EXTREME, is_outside=always)
@with_options
def codes(inputs: Inputs) -> Trials:
    """8-bit integers that span much of their range take all of it, and then only its ends."""
    task, call, traits = inputs.task, inputs.call, inputs.contract.traits
    given = {at: call.arrays[at] for at in (*unpinned(call), *changeable(task, call)) if not traits[at]}
    bytes_ = [at for at, x in given.items() if x.dtype.kind in "iu" and x.itemsize == 1 and x.size > 7]
    wide = [at for at in bytes_ if int(given[at].max()) - int(given[at].min()) >= _SPAN]
    for draw, words in ((_whole_range, "every code"), (_ends, "the extreme codes")) if wide else ():
        arrays = [draw(x, at).astype(x.dtype) if at in wide else x for at, x in enumerate(call.arrays)]
        yield Trial(call.with_arrays(arrays), f"with {words} in {names_of(call, wide)}")


def _whole_range(x: Array, salt: int) -> Array:
    # A step that is odd visits every byte, and soon every half of one.
    return np.asarray(np.iinfo(x.dtype).min + (np.arange(x.size).reshape(x.shape) * 137 + salt) % 256)


def _ends(x: Array, salt: int) -> Array:
    return np.where(pattern(x.shape, 7919 * salt) > -0.5, np.iinfo(x.dtype).max, np.iinfo(x.dtype).min)
