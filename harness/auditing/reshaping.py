"""Which inputs an op of the step may be run on while its failure is explained.

Many ATen ops are internal, trust their caller, and read out of bounds if shapes do not fit. Finding a
wrong kernel must not take the user's process down.
"""

from collections.abc import Callable

import numpy as np
import torch

from harness.auditing import bindings
from harness.auditing.schemas import Schema, flat
from harness.model.call import Call
from harness.model.dtypes import dtype_of


def assumption(schema: Schema, example: Call) -> Callable[[Call], bool] | None:
    """None for an op whose reference refuses whatever its kernel would."""
    given = schema.given(*example.bind(example.arrays))
    if torch.Tag.pointwise in schema.op.tags or bindings.bound(schema, bindings.arguments_of(schema, given)):
        return None
    # An integer tensor may be an index or a workspace, which fits only the tensors that it was made for.
    opaque = [at for at, each in enumerate(example.arrays) if each.dtype.kind in "iu"]
    named = {each for each in flat(list(given.values())) if type(each) is int and each > 1}
    before = [size for each in example.arrays for size in each.shape]

    def holds(call: Call) -> bool:
        pairs = list(zip(example.arrays, call.arrays, strict=True))
        if (call.args, call.kwargs) != (example.args, example.kwargs):
            return False
        if opaque:
            alike = all((old.shape, dtype_of(old)) == (new.shape, dtype_of(new)) for old, new in pairs)
            return alike and all(np.array_equal(*pairs[at]) for at in opaque)
        if any(old.ndim != new.ndim for old, new in pairs):
            return False
        changes = set(zip(before, (size for each in call.arrays for size in each.shape)))
        return len(changes) == len(set(before)) and all(old == new for old, new in changes if old in named)

    return holds
