"""The directions in which a matrix can move and stay symmetric or triangular."""

from dataclasses import dataclass

import numpy as np

from harness.model.dtypes import Array, as_array


@dataclass(frozen=True, eq=False)
class Structure:
    # The elements of the last two axes that move of their own accord. None for all.
    free: Array | None = None
    # 1 or -1 if each takes its mirror image along, as in a symmetric or a skew matrix.
    mirror: int = 0

    def kept(self, direction: Array) -> Array:
        return direction if self.free is None else self._mirrored(self._share() * direction)

    def folded(self, gradient: Array) -> Array:
        """The gradient to the free elements: the transpose of `kept`."""
        return gradient if self.free is None else as_array(self._share() * self._mirrored(gradient))

    def _share(self) -> Array:
        """The diagonal is its own mirror image."""
        assert self.free is not None
        return as_array(self.free * (1 - abs(self.mirror) * np.eye(len(self.free)) / 2))

    def _mirrored(self, x: Array) -> Array:
        return as_array(x + self.mirror * np.conj(x.swapaxes(-1, -2))) if self.mirror else x
