"""Softmax drops the reduced axis, so on a square tile the row statistics spread along columns."""

from .common import leaf, widen

SOURCE = "https://github.com/triton-lang/triton/issues/11406"
FIX = "The reductions keep their axis."


def reference(x, dim=0):
    return x.softmax(dim)


def make(faulty):
    def softmax(x, dim=0):
        tile = widen(x)
        weights = (tile - tile.detach().amax(dim, keepdim=not faulty)).exp()
        return (weights / weights.sum(dim, keepdim=not faulty)).to(x.dtype)

    return softmax


def example():
    return (leaf(8, 32),), {}


def trigger():
    return (leaf(4, 4),), {"dim": 1}
