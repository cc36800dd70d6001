"""`cases` for an op of the catalogue, which adds those that every op needs."""

import copy
import itertools

import numpy as np

import harness
from harness import Case, Input, Invalid
from harness.model.case import CaseSet
from harness.model.dtypes import FLOATS
from harness.model.op import Op
from harness.model.tree import map_leaves

from ._axes import along_every_axis

# Where an op has a pole, a kink, a jump or no value at zero: the tensor, and the ops.
_NOT_SMOOTH = {
    "x": "abs acosh angle binary_cross_entropy ceil copysign digamma dropout entr floor i0e leaky_relu "
    "lgamma log log10 log2 logit ndtri pow prelu reciprocal relu relu6 remainder rsqrt selu sgn sign sqrt",
    "beta": "snake",
    "other": "copysign div fmod remainder xlogy",
    "target": "binary_cross_entropy",
    "tensor2": "addcdiv",
    "var": "gaussian_nll_loss",
}
NOT_SMOOTH_AT_ZERO = {(name, tensor) for tensor, names in _NOT_SMOOTH.items() for name in names.split()}


def cases(op: Op, /, **named: Case) -> CaseSet:
    return harness.cases(op, **named, **along_every_axis(op.name), **_with_exact_zeros(op, named))


def moving_cases(op, /, **named):
    """The first three cases run in every dtype. The rest are about shapes, and run in the floating ones."""
    later = {name: case for name, case in list(named.items())[3:] if not isinstance(case, Invalid)}
    return cases(op, **named | {name: case.only(*case.dtypes or FLOATS) for name, case in later.items()})


def _with_exact_zeros(op: Op, named: dict[str, Case]) -> dict[str, Case]:
    """Early cases again, with a zero in each tensor, at which a formula with sign(x) or y / x is wrong."""
    if not op.differentiable or "exact_zeros" in named:
        return {}
    done = {tensor for name, tensor in NOT_SMOOTH_AT_ZERO if name == op.name}
    wanted, found = {"float32", "bfloat16"} if "float32" in op.dtypes else {"complex64"}, {}
    # Broadcasting would bring two zeros together.
    for _, case in sorted(named.items(), key=lambda item: item[0] != "same_shape"):
        dtypes = wanted.intersection(case.dtypes or op.dtypes)
        zeroed, changed = with_zeros(op, case, done)
        if dtypes and changed and not isinstance(case, Invalid):
            done |= changed
            found[f"exact_zero_in_{min(changed)}" if found else "exact_zeros"] = zeroed.only(*dtypes)
    return found


def with_zeros(op: Op, case: Case, left_out: set[str]) -> tuple[Case, set[str]]:
    """`case` with one zero in each tensor that takes a gradient, and the names of those."""
    changed, shifts = set(), itertools.count()

    def visit(leaf, path):
        name = path.partition("[")[0]
        if not (isinstance(leaf, Input) and leaf.differentiable and leaf.dtype is None) or name in left_out:
            return leaf
        changed.add(name)
        # In different places, as one zero would hide the gradient at another.
        shift = next(shifts)
        return leaf.map(lambda array: _one_zero(array, shift))

    zeroed, (args, kwargs) = copy.copy(case), op.arrange(case.args, case.kwargs)
    zeroed.args = tuple(map_leaves(visit, arg, name) for arg, name in zip(args, op.argument_names(len(args))))
    zeroed.kwargs = {name: map_leaves(visit, value, name) for name, value in kwargs.items()}
    return zeroed, changed


def _one_zero(array: np.ndarray, shift: int) -> np.ndarray:
    if array.size:
        array.flat[(array.size // 2 + shift) % array.size] = 0
    return array
