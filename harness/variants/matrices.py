"""Traits of the matrices in a tensor's last two axes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.model.dtypes import Array, as_array
from harness.variants.traits import Trait, is_constant


class OfSquares(Trait):
    """Both axes change together, and each triangle and the diagonal keep to their own values."""


def is_square(x: Array) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2]


def _adjoint(x: Array) -> Array:
    return as_array(np.conj(x.swapaxes(-1, -2)) if x.dtype.kind == "c" else x.swapaxes(-1, -2))


def _diagonal(x: Array) -> Array:
    return np.diagonal(x, 0, -2, -1)


@dataclass(frozen=True)
class Symmetric(OfSquares):
    skew: bool
    tolerance: float

    def holds(self, x: Array) -> bool:
        if not is_square(x) or not self.tolerance:
            return is_square(x) and np.array_equal(x, _adjoint(x))
        room = self.tolerance * np.abs(x[np.isfinite(x)]).max(initial=0)
        return bool(np.isclose(x, -_adjoint(x) if self.skew else _adjoint(x), 0, room).all())

    def restore(self, x: Array) -> Array:
        if not is_square(x):
            return x
        return np.where(np.tri(x.shape[-1], dtype=bool), x, -_adjoint(x) if self.skew else _adjoint(x))


@dataclass(frozen=True)
class Definite(OfSquares):
    def holds(self, x: Array) -> bool:
        try:
            return bool(np.isfinite(np.linalg.cholesky(x)).all())
        except np.linalg.LinAlgError:
            return False

    def restore(self, x: Array) -> Array:
        for _ in range(8 if is_square(x) else 0):
            # With room to spare, so that rounding leaves it definite.
            if self.holds(x - 0.01 * x * np.eye(x.shape[-1])):
                break
            x = (x + x * np.eye(x.shape[-1])) / 2
        return x


@dataclass(frozen=True)
class Triangle(OfSquares):
    """One value fills a side of the diagonal, as in a Cholesky factor or a causal mask."""

    upper: bool
    value: complex

    def holds(self, x: Array) -> bool:
        return is_square(x) and bool((side(x, self.upper) == self.value).all())


def side(x: Array, upper: bool) -> Array:
    below = np.tri(x.shape[-1], k=-1, dtype=bool)
    return x[..., below.T if upper else below]


@dataclass(frozen=True)
class Diagonal(OfSquares):
    """It holds one `value` or, with None, has no zero and stands out enough to keep the matrix regular."""

    value: complex | None
    positive: bool = False

    def holds(self, x: Array) -> bool:
        if not is_square(x):
            return False
        diagonal = _diagonal(x)
        if self.value is not None:
            return bool((diagonal == self.value).all())
        return bool((diagonal.real > 0 if self.positive else diagonal != 0).all())


@dataclass(frozen=True)
class Orthogonal(Trait):
    """The whole matrix or, in a pose of 3 or 4 rows and 4 columns, the rotation in its corner."""

    pose: tuple[int, ...] | None
    tolerance: float
    proper: bool = False

    def block(self, x: Array) -> Array:
        return x[..., :3, :3] if self.pose else x

    def holds(self, x: Array) -> bool:
        if not (x.shape[-2:] == self.pose if self.pose else is_square(x)):
            return False
        block = self.block(x)
        if (np.abs((np.abs(block[..., 0]) ** 2).sum(-1) - 1) > self.tolerance).any():
            return False
        orthogonal = (np.abs(_adjoint(block) @ block - np.eye(block.shape[-1])) <= self.tolerance).all()
        rigid = x.shape[-2:] != (4, 4) or not self.pose or (x[..., 3, :] == (0, 0, 0, 1)).all()
        return bool(orthogonal and rigid and (not self.proper or (np.linalg.det(block) > 0).all()))

    def restore(self, x: Array) -> Array:
        if not (x.shape[-2:] == self.pose if self.pose else is_square(x)):
            return x
        x = x.copy()
        nearest = np.linalg.qr(self.block(x))[0]
        if self.proper:
            nearest[..., 0] *= np.sign(np.linalg.det(nearest))[..., None]
        self.block(x)[...] = nearest
        return x


def matrix_traits(x: Array, tolerance: float) -> Iterator[Trait]:
    """`tolerance` is 0 for integers and booleans."""
    if x.ndim < 2 or min(x.shape[-2:]) < 2 or is_constant(x):
        return
    if tolerance and (orthogonal := _orthogonal(x, tolerance)):
        yield orthogonal
    # A few equal integers or booleans are chance.
    elif is_square(x) and (tolerance or x.size >= 16):
        # Most matrices show in a corner that they lack a property.
        corner = np.asarray(x[(slice(2),) * (x.ndim - 2) + (slice(16),) * 2].copy(order="C"))
        yield from _symmetries(x, corner, tolerance)
        yield from _triangles_and_diagonal(x, corner, tolerance)


def _orthogonal(x: Array, tolerance: float) -> Orthogonal | None:
    for pose in (None, (3, 4), (4, 4)):
        if (found := Orthogonal(pose, tolerance)).holds(x):
            proper = x.dtype.kind == "f" and bool((np.linalg.det(found.block(x)) > 0).all())
            return Orthogonal(pose, tolerance, proper)
    return None


def _symmetries(x: Array, corner: Array, tolerance: float) -> Iterator[Trait]:
    for skew in (False, True) if tolerance else (False,):
        if (symmetric := Symmetric(skew, tolerance)).holds(corner) and symmetric.holds(x):
            yield symmetric
            if tolerance and not skew and Definite().holds(x):
                yield Definite()


def _triangles_and_diagonal(x: Array, corner: Array, tolerance: float) -> Iterator[Trait]:
    sides = (Triangle(upper, side(corner, upper).flat[0].item()) for upper in (True, False))
    triangles = [t for t in sides if t.holds(corner) and t.holds(x) and (x.size > 4 or not t.value)]
    yield from triangles
    sizes = np.abs(corner * 1.0)
    stands_out = triangles or _diagonal(sizes).min() > 1.5 * sizes.mean()
    if not (stands_out or is_constant(_diagonal(corner))):
        return
    diagonal = _diagonal(x)
    if is_constant(diagonal) and (tolerance or triangles or diagonal.size > 7):
        yield Diagonal(diagonal.flat[0].item())
    elif tolerance and diagonal.all() and stands_out:
        yield Diagonal(None, bool((diagonal.real > 0).all()))
