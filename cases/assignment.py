import itertools

import numpy as np
from numpy import s_

from harness import Case, Invalid, constant, normal
from harness.model.dtypes import FLOATS, INTEGERS
from harness.reference.assignment import set_value

from ._catalogue import cases
from ._moving import at, beyond_float, not_finite

SHAPES = [(7,), (5, 6), (4, 3, 5), (3, 4, 2, 5), (3, 2, 4, 2, 5), (3, 2, 2, 3, 2, 4)]


def slicing(shape, index):
    """set_value's arguments for `x[index]`. An axis after the first is left out if it is taken whole."""
    index = index if isinstance(index, tuple) else (index,)
    found = {"axes": [], "starts": [], "ends": [], "steps": []}
    for axis, (size, part) in enumerate(zip(shape, (part for part in index if part is not None))):
        if isinstance(part, int):
            found.setdefault("decrease_axes", []).append(axis)
            part = slice(part, part + 1 or size)
        if part != slice(None) or axis == 0:
            step = 1 if part.step is None else part.step
            first, stop = (-1, -size - 1) if step < 0 else (0, size)
            found["axes"].append(axis)
            found["starts"].append(first if part.start is None else part.start)
            found["ends"].append(stop if part.stop is None else part.stop)
            found["steps"].append(step)
    inserted = [position for position, part in enumerate(index) if part is None]
    return found | ({"none_axes": inserted} if inserted else {})


def assign(shape, index, value, kind=Case, draw=normal):
    """The case for `x[index] = value`, where a tuple stands for a value of that shape."""
    return kind(draw(*shape), draw(*value) if isinstance(value, tuple) else value, **slicing(shape, index))


def with_tensor_bounds(case, *names):
    as_tensors = {name: [at([bound]) for bound in case.kwargs[name]] for name in names}
    return Case(*case.args, **case.kwargs | as_tensors)


def crossed(shape, backwards, broadcast, dropped, inserted):
    rank = len(shape)
    index = [s_[:]] * rank
    index[0] = s_[:0:-1] if backwards else s_[1:]
    index[-1] = s_[::-2] if backwards else s_[1::2]
    if dropped:
        index[(rank - 1) // 2] = -2 if backwards else 1
    if inserted:
        index.insert(rank if rank % 2 else rank // 2, None)
    value = list(np.empty(shape)[tuple(index)].shape)
    if broadcast:
        # The last sliced axis stays whole wherever another is left to broadcast, so that its order shows.
        for axis in [axis for axis, size in enumerate(value) if size > 1][:-1][::2] or [0]:
            value[axis : axis + 1] = [1]
        value = value[1:] if rank % 2 == 0 and value[0] == 1 else value
    return assign(shape, tuple(index), tuple(value))


def every_crossing():
    features = ("reversed", "broadcast", "dropped", "inserted")
    return {
        "_".join([f"rank{len(shape)}", *itertools.compress(features, flags)]): crossed(shape, *flags)
        for shape in SHAPES
        for flags in itertools.product((False, True), repeat=len(features))
    }


set_value_cases = cases(
    set_value,
    reversed_and_broadcast=assign((4, 5, 6), s_[::-1, 1:4, 4::-2], (4, 1, 3)),
    dropped_and_inserted=assign((3, 4, 5), s_[1, None, ::2, ::-1], (1, 2, 5)),
    scalar=assign((4, 5), s_[1:3, ::-2], 3),
    **every_crossing(),
    inserted_after_step=assign((4,), s_[::2, None], (2, 1)),
    row_over_everything=assign((5, 4), s_[:], (1, 4)),
    column_over_reversed=assign((4, 4), s_[::-1, ::-1], (4, 1)),
    inserted_first=assign((4, 5), s_[None, 3:0:-2], (1, 2, 5)),
    inserted_twice=assign((4, 5), s_[None, ::-1, None, 1:3], (4, 1, 2)),
    every_axis_dropped=assign((3, 4, 5), s_[1, -1, 0], ()),
    two_axes_dropped=assign((3, 4, 5), s_[-1, ::-1, 2], (4,)),
    size_one_slice_kept=assign((3, 4), s_[::-1, 2:3], (3, 1)),
    leading_ones=assign((4, 5), s_[::-2], (1, 1, 2, 5)),
    leading_ones_broadcast=assign((4, 5), s_[2, ::-1], (1, 1, 1)),
    zero_dim_value=assign((4, 5), s_[::-1, 1::3], ()),
    fractional_scalar=assign((4, 5), s_[-1, ::2], -2.5).only(*FLOATS),
    negative_bounds=assign((6, 7), s_[-5:-1:2, -2:-6:-3], (2, 2)),
    bounds_out_of_range=assign((4, 5), s_[-100:100:3, 100:-100:-2], (2, 3)),
    step_beyond_axis=assign((4, 5), s_[1::9, ::-9], (1, 1)),
    unordered_axes=Case(
        normal(4, 3, 5), normal(2, 3, 3), axes=[2, 0], starts=[4, 1], ends=[1, 4], steps=[-1, 2]
    ),
    negative_axis=Case(normal(3, 5), normal(2), axes=[-1], starts=[3], ends=[0], steps=[-2]),
    tensor_bounds=with_tensor_bounds(assign((5, 6), s_[3:0:-1, 1:6:2], (3, 1)), "starts", "ends", "steps"),
    tensor_steps=with_tensor_bounds(assign((5, 6), s_[2, ::-2], (3,)), "steps"),
    empty_slice=assign((4, 5), s_[3:1], (1, 5)),
    empty_reversed_slice=assign((4, 5), s_[:, 1:3:-1], (4, 0)),
    empty_reversed_inserted=assign((4, 5), s_[1:3:-1, None], (0, 1, 5)),
    empty_slice_scalar=assign((4, 5), s_[7:9], 3),
    empty_x=assign((0, 5), s_[:, ::-2], (3,)),
    value_frozen=Case(normal(4, 5), constant(normal(3)), **slicing((4, 5), s_[1:3, ::-2])).only(*FLOATS),
    x_frozen=Case(constant(normal(4, 5)), normal(3), **slicing((4, 5), s_[1:3, ::-2])).only(*FLOATS),
    partial_block=assign((2, 1031), s_[:, :0:-1], (1030,)),
    long_broadcast=assign((1031, 3), s_[::-1, 1:], (2,)).only(*FLOATS),
    overwrites_nan=Case(not_finite(2, 5), normal(2), **slicing((2, 5), s_[:, 1::-1])).only(*FLOATS),
    big_integers=assign((3, 4), s_[::-2], (4,), draw=beyond_float).only(*INTEGERS),
    zero_step=assign((4,), s_[::0], (1,), Invalid),
    rank_seven=assign((2, 1, 1, 1, 1, 1, 2), s_[:1], (1,), Invalid),
    value_mismatch=assign((4, 5), s_[::2], (3, 5), Invalid),
    value_of_higher_rank=assign((4, 5), s_[::2], (2, 2, 5), Invalid),
    dropped_index_out_of_range=assign((4, 5), s_[4], (5,), Invalid),
    axis_out_of_range=Invalid(normal(4), normal(1), axes=[1], starts=[0], ends=[1], steps=[1]),
)
