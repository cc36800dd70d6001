"""What the cases of the ops that move and select data share."""

import numpy as np

from harness import Case, Input, normal, values, with_value

# A half-precision sum over this many lookups of one place is far off, unless it is kept in float32.
MANY = 1024


def at(data, dtype="int64") -> Input:
    """These very indices."""
    return values(data, dtype)


def same_place(*shape, place=1) -> Input:
    return Input(lambda rng, _: np.full(shape, place), "int64")


def distinct_indices(*shape, high, axis=-1) -> Input:
    """Indices below `high` that do not repeat along `axis`."""

    def draw(rng, _):
        full = list(shape)
        full[axis] = high
        return rng.random(full).argsort(axis).take(range(shape[axis]), axis)

    return Input(draw, "int64")


def not_finite(*shape) -> Input:
    """The last axis starts with NaN and both infinities, which a move done by multiplying would spread."""
    return with_value(normal(*shape), np.array([np.nan, np.inf, -np.inf]), np.s_[..., :3])


def beyond_float(*shape) -> Input:
    """Odd integers close to the dtype's limit, which a trip through floating point would round."""
    return Input(lambda rng, dtype: np.iinfo(dtype.numpy).max - 2 * rng.integers(0, 50, shape))


def big_integers(*args, **kwargs) -> Case:
    return Case(*args, **kwargs).only("int64", "int32")
